"""The executor: keeps a cluster's workers at work, and moves a lost one's jobs to the others."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import Derive, Derived, Hello, Job, Report
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.processes.children import Lost
from kernelgauge.evaluating.scheduler import MOST_LOSSES, Building, JobBatch, ReadyWorker, Scheduler
from kernelgauge.evaluating.worker import Cluster, Worker
from kernelgauge.formats import Trace

_log = logging.getLogger(__name__)
_LOOK_S = 2
_GIVEN_UP = (
    f"a judge's worker was lost {MOST_LOSSES} times while working on it; "
    "check whether it ends other processes or exhausts the host's memory"
)


class Executor:
    """Stays warm until `close`. Many threads may `run` at once; the oldest run goes first."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._scheduler = cluster, Scheduler()
        self._changed, self._look = threading.Condition(), threading.Event()
        self._health: dict[str, bool] = {}
        self._starting, self._budget_bytes = 0, 0
        self._problem: Exception | None = None
        """Why the last worker left."""
        self._failure: Exception | None = None
        """Why no run can go on."""

    def start(self, packages: Sequence[str] = ()) -> None:
        """Returns when the workers are ready, or some are and the others take too long."""
        self._recruit()
        self.preload(packages)  # while the judges start
        scheduler, patience_s = self._scheduler, self._cluster.patience_s
        with self._changed:
            self._changed.wait_for(lambda: self._failure or scheduler.workers or not self._starting)
            self._changed.wait_for(lambda: self._failure or not self._starting, patience_s)
            if self._failure or not scheduler.workers or (self._problem and patience_s is None):
                raise self._failure or self._no_worker()
        self._spawn(self._watch)

    def hellos(self) -> list[Hello]:
        """Waits while a lost worker is being replaced and there is no other."""
        return [worker.hello for worker in self._workers()]

    def health(self) -> dict[str, bool]:
        with self._changed:
            return dict(self._health)

    def preload(self, packages: Sequence[str]) -> None:
        for package in packages:
            self._cluster.preload(package)

    def run(
        self, jobs: Sequence[Job], stay_warm: bool, wanted: Future[None] | None = None
    ) -> Iterator[Trace | Skip]:
        """Yields each job's result once, as it finishes. Cancelling `wanted` raises CancelledError,
        and drops the jobs that no worker has yet.
        """
        with self._changed:
            if self._failure:
                raise self._failure
            run = self._scheduler.add_run(jobs, self._budget_bytes, stay_warm)
            self._advance()
        if wanted:
            wanted.add_done_callback(lambda _: run.results.put(CancelledError()))
        try:
            for _ in jobs:
                result = run.results.get()
                if isinstance(result, Exception):
                    raise result
                yield result
        finally:
            with self._changed:
                self._scheduler.runs.remove(run)

    def derive(self, order: Derive, limit_s: float) -> Derived:
        return self._workers()[0].handle.derive(order, limit_s)

    def close(self) -> None:
        self._fail(UnavailableError("the judges were shut down; run it again"))
        self._cluster.close()

    def _workers(self) -> list[ReadyWorker]:
        with self._changed:
            self._changed.wait_for(lambda: self._scheduler.workers or self._failure)
            if self._failure:
                raise self._failure
            return list(self._scheduler.workers)

    def _watch(self) -> None:
        staffed = time.monotonic()
        while not self._failure:
            self._look.wait(_LOOK_S)
            self._look.clear()
            with self._changed:  # read first: a worker that is lost after this is replaced later
                is_deserted = not (self._scheduler.workers or self._starting)
            if self._failure or self._recruit() or not is_deserted:
                staffed = time.monotonic()
            elif time.monotonic() - staffed >= (self._cluster.patience_s or 0):
                raise self._no_worker()

    def _no_worker(self) -> Exception:
        return self._problem or UnavailableError("no device was found; check the devices named")

    def _recruit(self) -> bool:
        workers = self._cluster.new_workers()
        with self._changed:
            self._starting += len(workers)
            self._health |= {handle.name: False for handle in workers}
        for handle in workers:
            self._spawn(self._enlist, handle)
        return bool(workers)

    def _enlist(self, handle: Worker) -> None:
        try:
            hello = handle.hello()
        except UnavailableError as error:
            with self._changed:
                self._starting -= 1
                self._note(handle, error, is_news=self._cluster.patience_s is not None)
            return
        with self._changed:
            self._starting -= 1
            self._health[handle.name] = True
            self._scheduler.workers.append(ReadyWorker(handle, hello))
            self._budget_bytes = min(
                worker.hello.budget_bytes for worker in self._scheduler.workers
            )
            self._advance()

    def _advance(self) -> None:
        for work in () if self._failure else self._scheduler.assign():
            self._spawn(self._do, work)
        self._changed.notify_all()

    def _do(self, work: Building | JobBatch) -> None:
        try:
            if isinstance(work, Building):
                self._build(work)
            else:
                self._judge(work)
        except Exception as error:  # its run's own; the others may try again
            work.run.results.put(error)
            raise UnavailableError(f"the judges stopped on {error!r}; run it again") from error

    def _build(self, building: Building) -> None:
        handle, outcome, is_begun = building.worker.handle, None, False
        try:
            handle.ping()
            is_begun = True
            outcome = handle.compile(building.order)
        except Lost as error:
            self._lose(building.worker, error)
        with self._changed:
            building.run.losses[building.key] += is_begun and outcome is None
            self._scheduler.built(building, outcome)
            self._advance()

    def _judge(self, batch: JobBatch) -> None:
        handle, run, undone, is_begun = batch.worker.handle, batch.run, [*batch.assignments], False
        report = Report()
        try:
            handle.ping()  # a loss that came before the work is not held against it
            is_begun = True
            for preparation in batch.preparations:
                report = handle.evaluate(preparation)  # the job itself reports any fault
                _log_stages("preparing", preparation.job, report)
            while undone:
                undone[0].is_continued = len(undone) > 1
                given_up = Report(skipped=_GIVEN_UP) if run.gives_up_on(undone[0].job) else None
                report = given_up or handle.evaluate(undone[0])
                if report.is_parked:
                    if "waiting for the device" in report.seconds:  # otherwise it was only polled
                        _log_stages(f"{undone[0].job.solution.name}, parked", undone[0].job, report)
                    break
                run.results.put(_result(undone.pop(0).job, report))
                if report.has_hung:  # smallest first, so that one more hang skips all the rest
                    undone.sort(key=lambda assignment: assignment.job.size_bytes)
        except UnavailableError as error:
            self._lose(batch.worker, error)
        with self._changed:
            if is_begun and undone and not report.is_parked:
                run.losses[undone[0].job.solution_hash] += 1
            batch.worker.compiling = report.compiling
            self._scheduler.judged(batch, [each.job for each in undone], report.is_parked)
            self._advance()

    def _lose(self, worker: ReadyWorker, error: Exception) -> None:
        with self._changed:
            if worker in self._scheduler.workers:
                self._scheduler.remove(worker)
                self._note(worker.handle, error, is_news=True)

    def _note(self, handle: Worker, error: Exception, is_news: bool) -> None:
        self._problem = error
        self._health[handle.name] = any(
            s.handle.name == handle.name for s in self._scheduler.workers
        )
        if is_news and not self._failure:
            _log.warning("%s is out of service: %s", handle.name, error)
        self._look.set()
        self._changed.notify_all()

    def _spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # noqa: BLE001 - raised again in each run
                self._fail(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._health = dict.fromkeys(self._health, False)
            for run in self._scheduler.runs:
                run.results.put(self._failure)
            self._look.set()
            self._changed.notify_all()


def _log_stages(subject: str, job: Job, report: Report) -> None:
    stages = ", ".join(f"{stage} {1e3 * spent:.1f} ms" for stage, spent in report.seconds.items())
    _log.debug("%s on %s took: %s", subject, job.workload.uuid, stages)


def _result(job: Job, report: Report) -> Trace | Skip:
    name, workload, solution = job.definition.name, job.workload, job.solution.name
    _log_stages(solution, job, report)
    if report.replaced:
        _log.debug("%s got a new process after the last solution: %s", solution, report.replaced)
    if report.evaluation is None:
        return Skip(name, workload, solution, report.skipped or "")
    return Trace(
        definition=name, workload=workload, solution=solution, evaluation=report.evaluation
    )
