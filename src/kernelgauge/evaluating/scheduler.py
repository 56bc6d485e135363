"""Decides what each worker does next, for any number of runs at once. No threads, no clock.

A solution is built on one host, and its batches go to the workers there. Another host builds it
only when it would stand idle. A GPU that waits for builds makes their reference data meanwhile.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue

from kernelgauge.evaluating.job_queue import JobQueue
from kernelgauge.evaluating.messages import Assignment, Compile, Compiled, Hello, Job
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.precompiling.orders import needs_building, order_for
from kernelgauge.evaluating.worker import Worker
from kernelgauge.formats import Trace

MOST_LOSSES = 3
BuildTarget = tuple[str, str | None]
"""A host and a GPU architecture: all that one build serves."""


@dataclass(eq=False)
class ReadyWorker:
    """A worker that is ready."""

    handle: Worker
    hello: Hello
    is_busy: bool = False
    compiling: Collection[str] = ()
    """Its last report's `compiling`: the keys of the parked jobs that are not ready to resume."""

    @property
    def build_target(self) -> BuildTarget:
        return self.handle.host, self.hello.architecture


class Run:
    def __init__(
        self, jobs: Sequence[Job], queue: JobQueue, stay_warm: bool, is_alone: bool
    ) -> None:
        self.queue, self.stay_warm = queue, stay_warm
        self.results: SimpleQueue[Trace | Skip | Exception] = SimpleQueue()
        self.losses: Counter[str] = Counter()
        """By solution hash, the workers that were lost while they worked on it."""
        self.once_parked: set[str] = set()
        """The keys of the jobs that have been parked at least once."""
        self.builds: dict[str, dict[BuildTarget, Compiled | None]] = {}
        """By solution hash. None while the build is under way."""
        self.jobs: dict[str, list[Job]] = {}
        """By solution hash."""
        for job in jobs:
            self.jobs.setdefault(job.solution_hash, []).append(job)
        self._has_one_job = is_alone and len(jobs) == 1
        self._compiled: dict[bool, set[str]] = {}

    def to_build(self, worker: ReadyWorker) -> set[str]:
        """The hashes of the solutions that need a build before this worker can take them."""
        on_gpu = worker.hello.architecture is not None
        if on_gpu not in self._compiled:
            self._compiled[on_gpu] = {
                key
                for key, jobs in self.jobs.items()
                if needs_building(jobs[0], on_gpu, self._has_one_job)
            }
        return self._compiled[on_gpu]

    def outcome(self, worker: ReadyWorker, job: Job) -> Compiled | None:
        return self.builds.get(job.solution_hash, {}).get(worker.build_target)

    def is_ready(self, worker: ReadyWorker, job: Job) -> bool:
        return (
            job.solution_hash not in self.to_build(worker)
            or self.outcome(worker, job) is not None
            or self.gives_up_on(job)
        )

    def gives_up_on(self, job: Job) -> bool:
        return self.losses[job.solution_hash] >= MOST_LOSSES


@dataclass(frozen=True)
class Building:
    worker: ReadyWorker
    run: Run
    key: str
    order: Compile


@dataclass(frozen=True)
class JobBatch:
    worker: ReadyWorker
    run: Run
    assignments: list[Assignment]
    preparations: Sequence[Assignment] = ()
    """They come first, and have no results."""

    @property
    def jobs(self) -> list[Job]:
        return [assignment.job for assignment in self.assignments]


class Scheduler:
    def __init__(self) -> None:
        self.workers: list[ReadyWorker] = []
        self.runs: list[Run] = []
        """The oldest goes first."""
        self._building: Counter[str] = Counter()

    def add_run(self, jobs: Sequence[Job], budget_bytes: int, stay_warm: bool) -> Run:
        idle = sum(not worker.is_busy for worker in self.workers)
        queue = JobQueue(jobs, max(1, idle), budget_bytes, stay_warm)
        run = Run(jobs, queue, stay_warm, is_alone=not self.runs)
        self.runs.append(run)
        return run

    def assign(self) -> list[Building | JobBatch]:
        """All that can start now. Each is in hand until it is passed to `built` or `judged`."""
        return [
            *self._first_builds(),
            *self._batches(self._next_ready),
            *self._second_builds(),
            *self._preparations(),
            *self._batches(_next_compiling),
        ]

    def built(self, building: Building, outcome: Compiled | None) -> None:
        """With no outcome, the build is owed again."""
        self._building[building.worker.handle.host] -= 1
        targets = building.run.builds[building.key]
        if outcome is None or not any(
            worker.build_target == building.worker.build_target for worker in self.workers
        ):
            targets.pop(building.worker.build_target, None)
        else:
            targets[building.worker.build_target] = outcome

    def judged(self, batch: JobBatch, undone: Sequence[Job], is_parked: bool = False) -> None:
        batch.worker.is_busy = False
        if is_parked and undone:
            batch.run.once_parked.add(undone[0].key)
        can_resume = is_parked and batch.worker in self.workers
        batch.run.queue.give_back(undone, batch.worker if can_resume else None)

    def remove(self, worker: ReadyWorker) -> None:
        self.workers = [other for other in self.workers if other is not worker]
        for run in self.runs:
            run.queue.unpark(worker)
        if not any(other.build_target == worker.build_target for other in self.workers):
            for targets in (targets for run in self.runs for targets in run.builds.values()):
                targets.pop(worker.build_target, None)

    def _first_builds(self) -> Iterator[Building]:
        """Hosts take turns, the least loaded first."""
        one_each = {
            worker.build_target: worker
            for worker in sorted(self.workers, key=lambda s: not s.is_busy)
        }
        workers = [worker for worker in one_each.values() if self._can_build(worker)]
        for run in self.runs:
            for job in run.queue.waiting() if any(map(run.to_build, workers)) else ():
                if run.builds.get(job.solution_hash):
                    continue
                if able := [worker for worker in workers if not run.is_ready(worker, job)]:
                    yield self._build(min(able, key=self._load), run, job)
                    workers = [worker for worker in workers if self._can_build(worker)]

    def _batches(
        self, choose: Callable[[ReadyWorker, Run], list[Assignment]]
    ) -> Iterator[JobBatch]:
        for worker in self.workers:
            # Compilers would slow down a kernel that is timed on the CPU.
            if worker.is_busy or (
                not worker.hello.architecture and self._building[worker.handle.host]
            ):
                continue
            for run in self.runs:
                if assignments := self._with_run_state(worker, run, choose(worker, run)):
                    worker.is_busy = True
                    yield JobBatch(
                        worker, run, assignments, _sandbox_preparations(run, assignments)
                    )
                    break

    def _preparations(self) -> Iterator[JobBatch]:
        """One workload at a time, so that a finished build need not wait long."""
        for worker in self.workers:
            if worker.is_busy or not worker.hello.architecture or self._has_one_solution():
                continue
            room = worker.hello.budget_bytes - sum(run.queue.held_bytes() for run in self.runs)
            for run in self.runs:
                if job := run.queue.next_to_prepare(room):
                    worker.is_busy = True
                    yield JobBatch(worker, run, [], [_preparation(job)])
                    break

    def _second_builds(self) -> Iterator[Building]:
        for worker in self.workers:
            if worker.is_busy or self._building[worker.handle.host] or not self._can_build(worker):
                continue
            elsewhere = (
                (run, job)
                for run in self.runs
                if run.builds
                for job in reversed(run.queue.waiting())
                if not run.is_ready(worker, job)
                and Compiled() in run.builds.get(job.solution_hash, {}).values()
            )
            if found := next(elsewhere, None):
                yield self._build(worker, *found)

    def _next_ready(self, worker: ReadyWorker, run: Run) -> list[Assignment]:
        """A parked solution's other batches wait for what it compiles."""
        if due := run.queue.next_parked(worker, lambda job: job.key not in worker.compiling):
            return due
        parked = {job.solution_hash for each in self.runs for job in each.queue.parked()}
        return run.queue.next_batch(
            worker, lambda job: job.solution_hash not in parked and run.is_ready(worker, job)
        )

    def _with_run_state(
        self, worker: ReadyWorker, run: Run, batch: list[Assignment]
    ) -> list[Assignment]:
        if batch:
            left = sum(other.queue.count_waiting() for other in self.runs)
            for assignment in batch:
                assignment.compiled = run.outcome(worker, assignment.job)
                assignment.was_parked = assignment.job.key in run.once_parked
                assignment.batches_ahead = -(-left // len(self.workers))
            batch[-1].expect_more = run.stay_warm and left < len(self.workers)
        return batch

    def _has_one_solution(self) -> bool:
        return sum(len(run.jobs) for run in self.runs) == 1

    def _can_build(self, worker: ReadyWorker) -> bool:
        host = worker.handle.host
        return self._building[host] < worker.handle.build_slots and not any(
            other.is_busy and other.build_target == (host, None) for other in self.workers
        )

    def _load(self, worker: ReadyWorker) -> tuple[float, bool]:
        return self._building[worker.handle.host] / worker.handle.build_slots, worker.is_busy

    def _build(self, worker: ReadyWorker, run: Run, job: Job) -> Building:
        self._building[worker.handle.host] += 1
        run.builds.setdefault(job.solution_hash, {})[worker.build_target] = None
        order = order_for(run.jobs[job.solution_hash], worker.hello)
        order.is_urgent = self._has_one_solution()
        return Building(worker, run, job.solution_hash, order)


def _next_compiling(worker: ReadyWorker, run: Run) -> list[Assignment]:
    """An idle judge gets a parked job anyway, since only its reports say when one is ready."""
    return run.queue.next_parked(worker, lambda job: True)


def _preparation(job: Job) -> Assignment:
    return Assignment(job=job, only_prepares=True, keep_reference=True)


def _sandbox_preparations(run: Run, batch: Sequence[Assignment]) -> list[Assignment]:
    """No reference is timed while a confined process lives, so a batch's come before it starts.

    The smallest goes first, so that one that hangs spares the others.
    """
    first = batch[0]
    will_run = first.compiled in (None, Compiled()) and not run.gives_up_on(first.job)
    if not (first.job.sandbox and will_run and len(batch) > 1):
        return []
    return [_preparation(each.job) for each in sorted(batch, key=lambda each: each.job.size_bytes)]
