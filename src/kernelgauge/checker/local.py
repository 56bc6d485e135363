"""Evaluates kernels on this machine. The command `check` and `Checker` both go through here."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.references import Reference
from kernelgauge.authoring.sizes import Sizes
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip, by_workload
from kernelgauge.formats import Solution, Trace

_CLOSING_S = 0.1


class LocalEvaluator:
    """Its processes last until `close`. Threads may `evaluate` at once."""

    def __init__(
        self, config: BenchmarkConfig, stay_warm: bool, dataset: Path | None = None
    ) -> None:
        self._coordinator = Coordinator(config, stay_warm, shares_processes=stay_warm)
        self.lookup = Lookup(dataset, self._coordinator)
        self._running, self._changed, self._is_closed = 0, threading.Condition(), False

    def evaluate(
        self,
        solutions: Sequence[Solution],
        reference: Reference | None,
        sizes: Sizes,
        config: BenchmarkConfig,
        finished: Callable[[Trace | Skip], None] = lambda result: None,
        planned: Callable[[int, int], None] = lambda owed, resumed: None,
    ) -> list[Trace | Skip]:
        """Each solution on each case, in their order. With no reference, on its definition."""
        results: list[Trace | Skip] = []

        def keep(result: Trace | Skip) -> None:
            results.append(result)
            finished(result)

        with self._with_current_imports():
            dataset = self.lookup.dataset_for(solutions, reference, sizes, config.timeout_seconds)
            self._coordinator.run(dataset, keep, planned, compile_anyway=True, config=config)
        names = {name: [s.name for s in listed] for name, listed in dataset.solutions.items()}
        results.sort(key=lambda result: names[result.definition].index(result.solution or ""))
        return by_workload(results, dataset)

    def close(self) -> None:
        """Evaluations that are under way fail."""
        with self._changed:
            self._is_closed = True
            self._coordinator.close()
            while self._running:  # one that had not yet reached the coordinator starts it again
                self._changed.wait(_CLOSING_S)
                self._coordinator.close()
        self.lookup.close()

    @contextmanager
    def _with_current_imports(self) -> Iterator[None]:
        """A judge keeps the modules that references import, so an edit of one takes a new judge."""
        with self._changed:
            while self.lookup.has_stale_imports():
                if self._running:
                    self._changed.wait()
                else:
                    self._coordinator.close()
                    self.lookup.forget_references()
            if self._is_closed:
                raise UnavailableError("the judges were shut down; run it again")
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
