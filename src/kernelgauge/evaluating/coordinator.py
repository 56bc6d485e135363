"""The coordinator, which plans a run and alone writes the dataset. Every front end uses it."""

import secrets
import weakref
from collections.abc import Callable

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.local import LocalExecutor
from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.plan import Skip, select, unfinished
from kernelgauge.formats import Definition, Trace


class Coordinator:
    """Its processes last until `close`. With `stay_warm`, so do a seed and its expected outputs."""

    def __init__(self, config: BenchmarkConfig, stay_warm: bool = False) -> None:
        self._config, self._stay_warm = config, stay_warm
        self._seed = secrets.randbits(32)
        self._executor: LocalExecutor | None = None
        self._stop: Callable[[], object] = lambda: None

    def run(
        self,
        dataset: TraceSet,
        finished: Callable[[Trace | Skip], None],
        planned: Callable[[int, int], None] = lambda owed, resumed: None,
        save: bool = False,
        resume: bool = False,
        compile_anyway: bool = False,
    ) -> None:
        config = self._config
        self._seed = self._seed if self._stay_warm else secrets.randbits(32)
        selected = select(dataset, config, self._seed if config.seed is None else config.seed)
        skips = [item for item in selected if isinstance(item, Skip)]
        jobs = [item for item in selected if isinstance(item, Job)]
        for job in jobs:
            job.compile_anyway = compile_anyway
        try:
            if jobs:
                hellos = self._open().start(config.devices, jobs)
                if resume:
                    hardware = {hello.environment.hardware for hello in hellos}
                    jobs = unfinished(jobs, dataset, hardware, config.seed)
            planned(len(jobs) + len(skips), len(selected) - len(jobs) - len(skips))
            for skip in skips:
                finished(skip)
            for result in self._open().run(jobs, self._stay_warm) if jobs else ():
                try:
                    if save and isinstance(result, Trace):
                        dataset.add_traces([result])
                finally:  # a result that can't be stored is at least shown
                    finished(result)
        except BaseException:
            self.close()
            raise

    def uses_gpus(self) -> bool:
        return all(hello.architecture for hello in self._open().start(self._config.devices, []))

    def derive(self, name: str, source: str) -> Definition:
        """The definition that a file with `run` and `get_inputs` stands for."""
        self._open().start(self._config.devices, [])
        return self._open().derive(name, source, self._config.timeout_seconds)

    def close(self) -> None:
        """End all of its processes. A later run starts new ones."""
        self._stop()
        self._executor = None

    def _open(self) -> LocalExecutor:
        if self._executor is None:
            self._executor = LocalExecutor()
            self._stop = weakref.finalize(self, self._executor.close)
        return self._executor
