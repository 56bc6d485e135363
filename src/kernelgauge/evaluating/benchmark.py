"""Benchmark: the coordinator, which plans a run and alone writes the dataset."""

import dataclasses
import logging
import secrets
import weakref
from collections.abc import Callable

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.local import LocalExecutor
from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.plan import Skip, select, unfinished
from kernelgauge.formats import Trace

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Watcher:
    """How a front end follows a run."""

    planned: Callable[[int, int], None] = lambda owed, resumed: None
    finished: Callable[[Trace | Skip], None] = lambda result: None


class Benchmark:
    """Evaluates a dataset's solutions. Its processes stay warm between runs, until `close`."""

    def __init__(self, trace_set: TraceSet, config: BenchmarkConfig | None = None) -> None:
        self._trace_set, self._config = trace_set, config or BenchmarkConfig()
        self._executor: LocalExecutor | None = None
        self._stop: Callable[[], object] = lambda: None

    def get_trace_set(self) -> TraceSet:
        return self._trace_set

    def run_all(self, dump_traces: bool = True, resume: bool = False) -> TraceSet:
        """Return the dataset with only this run's results. Each is stored as it finishes."""
        dataset, traces = self._trace_set, dict[str, list[Trace]]()

        def finished(result: Trace | Skip) -> None:
            if isinstance(result, Trace):
                traces.setdefault(result.definition, []).append(result)
            else:
                subject = f"{result.solution} on workload {result.workload.uuid}"
                _log.warning("skipped %s: %s", subject, result.reason)

        run_watched(self, Watcher(finished=finished), dump_traces, resume)
        return TraceSet(
            dataset.root,
            dataset.definitions.copy(),
            dataset.solutions.copy(),
            dataset.workloads.copy(),
            traces,
        )

    def close(self) -> None:
        """End all of its processes. A later run starts new ones."""
        self._stop()
        self._executor = None

    def __enter__(self) -> "Benchmark":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> LocalExecutor:
        if self._executor is None:
            self._executor = LocalExecutor()
            self._stop = weakref.finalize(self, self._executor.close)
        return self._executor


def run_watched(benchmark: Benchmark, watcher: Watcher, save: bool, resume: bool) -> None:
    dataset, config = benchmark._trace_set, benchmark._config
    planned = select(dataset, config, secrets.randbits(32) if config.seed is None else config.seed)
    skips = [item for item in planned if isinstance(item, Skip)]
    jobs = [item for item in planned if isinstance(item, Job)]
    try:
        if jobs:
            hellos = benchmark._open().start(config.devices, jobs)
            if resume:
                hardware = {hello.environment.hardware for hello in hellos}
                jobs = unfinished(jobs, dataset, hardware, config.seed)
        watcher.planned(len(jobs) + len(skips), len(planned) - len(jobs) - len(skips))
        for skip in skips:
            watcher.finished(skip)
        for result in benchmark._open().run(jobs) if jobs else ():
            try:
                if save and isinstance(result, Trace):
                    dataset.add_traces([result])
            finally:  # a result that can't be stored is at least shown
                watcher.finished(result)
    except BaseException:
        benchmark.close()
        raise


def uses_gpus(benchmark: Benchmark) -> bool:
    """Starts the judges, whose devices say."""
    hellos = benchmark._open().start(benchmark._config.devices, [])
    return all("cuda" in hello.environment.libs for hello in hellos)
