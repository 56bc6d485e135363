"""The coordinator, which plans a run and alone writes the dataset. Every front end uses it."""

import functools
import secrets
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.baseline import Baselines
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.executor import Executor
from kernelgauge.evaluating.extras import requiring
from kernelgauge.evaluating.messages import Derive, Derived, Hello, Job, Sandbox
from kernelgauge.evaluating.plan import Skip, select, unfinished
from kernelgauge.evaluating.precompiling.orders import loads_native_code, slow_imports
from kernelgauge.evaluating.sandbox import offered
from kernelgauge.evaluating.worker import Cluster, LocalCluster
from kernelgauge.formats import Solution, Trace


class Coordinator:
    """Its processes last until `close`. With `stay_warm`, so do a seed and its expected outputs.

    Results don't name that seed, unless the configuration does. Threads may `run` at once.
    """

    def __init__(
        self, config: BenchmarkConfig, stay_warm: bool = False, shares_processes: bool = False
    ) -> None:
        """With `shares_processes`, a solution's process may go on to a later run's solution."""
        if config.ray_address and config.executor != "ray":
            raise InputError("a Ray address is for the executor ray; add --executor ray")
        if config.sandbox and config.executor == "local":  # a cluster's nodes say so in their turn
            offered()
        self._config, self._stay_warm, self._hidden = config, stay_warm, frozenset[Path]()
        self._seed = secrets.randbits(32)
        self._session = secrets.token_hex(8) if shares_processes else None
        self._executor: Executor | None = None
        self._baselines = Baselines()
        self._opening = threading.Lock()
        self._stop: Callable[[], object] = lambda: None

    def run(
        self,
        dataset: TraceSet,
        finished: Callable[[Trace | Skip], None],
        planned: Callable[[int, int], None] = lambda owed, resumed: None,
        save: bool = False,
        resume: bool = False,
        compile_anyway: bool = False,
        config: BenchmarkConfig | None = None,
        wanted: Future[None] | None = None,
    ) -> None:
        """`config` has this run's settings, if not the coordinator's. Its devices don't count.

        Cancelling `wanted` makes it return early.
        """
        config = config or self._config
        seed = self._seed if self._stay_warm else secrets.randbits(32)
        seed = seed if config.seed is None else config.seed
        selected = select(dataset, config, seed, self.derive, self._start_for)
        skips = [item for item in selected if isinstance(item, Skip)]
        jobs = [item for item in selected if isinstance(item, Job)]
        solutions = {job.solution_hash: job.solution for job in jobs}.values()
        self.hide(dataset.root)
        for job in jobs:
            job.compile_anyway, job.session = compile_anyway, self._session
            if config.sandbox:
                job.sandbox = self._sandbox_of(job, config)
        using = self._using(solutions) if jobs else nullcontext()
        with using as executor, suppress(CancelledError):
            if executor and resume:
                hardware = {hello.environment.hardware for hello in executor.hellos()}
                jobs = unfinished(jobs, dataset, hardware, config.seed)
            planned(len(jobs) + len(skips), len(selected) - len(jobs) - len(skips))
            for skip in skips:
                finished(skip)
            if executor is None:
                return
            run = functools.partial(executor.run, stay_warm=self._stay_warm, wanted=wanted)
            add_baseline = self._baselines.measure(jobs, run)
            for result in run(jobs):
                add_baseline(result)
                if self._stay_warm and config.seed is None:
                    _withhold_seed(result)
                try:
                    if save and isinstance(result, Trace):
                        dataset.add_traces([result])
                finally:  # a result that can't be stored is at least shown
                    finished(result)

    def hide(self, *places: Path | None) -> None:
        """From solutions in the sandbox, as each run's dataset is."""
        self._hidden |= {place.absolute() for place in places if place}

    def start(self) -> list[Hello]:
        """Have the judges ready before the first run."""
        with self._using() as executor:
            hellos = executor.hellos()
            if self._stay_warm and any(hello.architecture for hello in hellos):
                executor.preload(["triton"])
            return hellos

    def health(self) -> dict[str, bool]:
        """Whether each device, by name, is in service."""
        executor = self._executor
        return executor.health() if executor else {}

    def uses_gpus(self) -> bool:
        return all(hello.architecture for hello in self.start())

    def derive(self, order: Derive, limit_s: float | None = None) -> Derived:
        """The definitions and workloads that a file with `run` and `get_inputs` stands for."""
        with self._using() as executor:
            derived = executor.derive(order, limit_s or self._config.timeout_seconds)
        if not (derived.definitions or derived.faults):
            raise InputError(derived.problem)
        return derived

    def close(self) -> None:
        """End all of its processes. A later run starts new ones."""
        stop, self._executor = self._stop, None
        stop()

    def _start_for(self, solutions: Collection[Solution]) -> None:
        with self._using(solutions):
            pass

    @contextmanager
    def _using(self, solutions: Collection[Solution] = ()) -> Iterator[Executor]:
        """Started if need be. Work that is cut short leaves it in no known state, so it ends."""
        executor = None
        packages = slow_imports(solutions)
        try:
            with self._opening:
                if (executor := self._executor) is None:
                    executor = self._executor = Executor(self._cluster(solutions))
                    self._stop = weakref.finalize(self, executor.close)
                    executor.start(packages)
                else:
                    executor.preload(packages)
            yield executor
        except BaseException:
            with self._opening:
                if executor is self._executor:
                    self.close()
            raise

    def _sandbox_of(self, job: Job, config: BenchmarkConfig) -> Sandbox:
        return Sandbox(
            solution_hash=job.solution_hash,
            hidden=sorted(self._hidden),
            memory_bytes=round(config.sandbox_memory_gb * 1e9),
            disk_bytes=round(config.sandbox_disk_gb * 1e9),
            processes=config.sandbox_processes,
        )

    def _cluster(self, solutions: Collection[Solution]) -> Cluster:
        if self._config.executor == "local":
            spares = 0 if self._config.sandbox else sum(map(loads_native_code, solutions))
            return LocalCluster(self._config.devices, spares if spares > 1 else 0)
        with requiring("ray", "the executor ray"):
            from kernelgauge.evaluating.cluster.workers import RayCluster
        return RayCluster(self._config.ray_address, self._config.devices)


def _withhold_seed(result: Trace | Skip) -> None:
    """With it, a later solution could work out its inputs ahead of the timed calls."""
    if isinstance(result, Trace) and result.evaluation and result.evaluation.kernelgauge:
        result.evaluation.kernelgauge.seed = None
