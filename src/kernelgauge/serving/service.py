"""Takes tasks from the store to one warm coordinator, and their results back."""

import json
import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kernelgauge.authoring.lookup import Lookup
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, KernelgaugeError, StorageError, UnavailableError
from kernelgauge.evaluating.config import BenchmarkConfig, for_one_request
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip, by_workload
from kernelgauge.evaluating.sizing import SharedSizing
from kernelgauge.formats import Solution, Trace
from kernelgauge.formats.reading import parse
from kernelgauge.serving import control
from kernelgauge.serving.bodies import Outcome, Receipt, Skipped, Submission, TrainersSubmission
from kernelgauge.serving.kernelgym import model_solution
from kernelgauge.serving.reuse import is_lasting, key_of
from kernelgauge.serving.store import TaskStore, Work

_log = logging.getLogger(__name__)
# More tasks are active than the judges can take, so that the next ones precompile meanwhile.
_TASKS_PER_DEVICE, _TASKS_PRECOMPILING = 4, 12
# A task may be what kills the server. After this many crashes it runs alone, and then it fails.
_SUSPECT_STARTS, _MOST_STARTS = 2, 4
_RETRY_S, _EXPIRING_S = 2, 5


class Service:
    def __init__(
        self,
        dataset: TraceSet,
        config: BenchmarkConfig,
        store: TaskStore,
        max_queue: int,
        keep_s: float | None = None,
        keep_bytes: int | None = None,
    ) -> None:
        self.dataset, self.store = dataset, store
        self._config = config.model_copy(update={"definitions": None, "solutions": None})
        self._coordinator = Coordinator(self._config, stay_warm=True)
        self._coordinator.hide(dataset.root, *store.files)
        self._lookup = Lookup(None, self._coordinator)
        self._max_queue, self._keep, self._machines = max_queue, (keep_s, keep_bytes), set[str]()
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._active: dict[int, Future[None]] = {}
        """By the number of the work. Cancelling one stops that."""
        self._is_alone = self._has_gpu = False
        self._reviving, self._devices = threading.Lock(), dict[str, bool]()
        self._sizing = SharedSizing(self._coordinator.derive)
        self.on_finish: Callable[[int], None] = lambda number: None
        """Called from another thread, with the number of work that has ended or lost a task."""

    def start(self) -> None:
        """Returns when the judges are ready."""
        for definition in self.dataset.definitions.values():
            self._config.resolve_eval_config(definition)  # a bad setting stops it now
        hellos = self._coordinator.start()
        self._machines = {hello.environment.model_dump_json() for hello in hellos}
        self._has_gpu = all(hello.architecture for hello in hellos)
        threading.Thread(target=self._schedule, daemon=True).start()

    def health(self) -> dict[str, bool]:
        """Whether each device is in service."""
        self._devices = self._coordinator.health() or dict.fromkeys(self._devices, False)
        return self._devices

    @property
    def finds_decoys(self) -> bool:
        """Whether it can tell whose kernels ran, and has no requirement of its own for that."""
        uses_cupti = self._has_gpu and self._config.clock in (None, "auto", "cupti")
        return uses_cupti and self._config.require_own_kernels is None

    def submit(self, submission: Submission, task_id: str = "", anew: bool = False) -> Receipt:
        """With `anew`, no earlier result answers it."""
        known = {name: getattr(submission, name) for name in type(submission).model_fields}
        solution = submission.solution.with_unique_name()
        if submission.problem:
            solution = solution.model_copy(update={"definition": submission.problem.name})
        stored = TrainersSubmission.model_validate(known | {"solution": solution})
        key = self._key(stored)  # raises for a definition or a setting that there is not
        task_id = self.store.add(stored, None if anew else key, self._max_queue, task_id)
        with self._changed:
            self._changed.notify_all()
        return Receipt(
            task_id=task_id,
            normalized_solution_name=solution.name,
            warnings=submission.warnings(),
            applied=submission.additions(),
        )

    def cancel(self, task_id: str) -> None:
        with self._changed:
            number, is_wanted = self.store.cancel(task_id)
            if number in self._active and not is_wanted:
                self._active[number].cancel()
        self.on_finish(number)

    def close(self) -> None:
        """What is unfinished stays in the store for the next start."""
        self._stopping.set()
        with self._changed:
            self._changed.notify_all()
        self._coordinator.close()
        self._lookup.close()

    def _task_set(self, submission: Submission) -> TraceSet:
        """Its definition and workloads, as far as they are known without running a reference."""
        if submission.problem:
            return submission.problem.as_dataset()
        name, stored = submission.solution.definition, self.dataset
        if name not in stored.definitions:
            remedy = "GET /definitions lists them" if stored.definitions else "send a problem too"
            raise InputError(f"Definition not found: {name}; {remedy}")
        chosen = _chosen(stored.workloads.get(name, []), submission)
        return TraceSet(stored.root, {name: stored.definitions[name]}, {}, {name: chosen})

    def _key(self, submission: Submission) -> str:
        config = for_one_request(self._config, submission.settings)
        return key_of(submission, self._task_set(submission), config, self._machines)

    def _schedule(self) -> None:
        with self._changed:
            while not self._stopping.is_set():
                try:
                    if any(self._keep):
                        self.store.expire(*self._keep)
                    work = self.store.oldest_pending() if self._has_room() else None
                    is_suspect = work is not None and work.starts >= _SUSPECT_STARTS
                    if work is None or (is_suspect and self._active):
                        self._changed.wait(_EXPIRING_S if any(self._keep) else None)
                        continue
                    self.store.begin(work.number)
                except StorageError as error:
                    _log.error("%s", error)
                    self._changed.wait(_RETRY_S)
                    continue
                self._active[work.number], self._is_alone = Future(), is_suspect
                threading.Thread(target=self._work_on, args=[work], daemon=True).start()

    def _has_room(self) -> bool:
        most = _TASKS_PRECOMPILING + _TASKS_PER_DEVICE * sum(self.health().values())
        return len(self._active) < (1 if self._is_alone else most)

    def _work_on(self, work: Work) -> None:
        wanted = self._active[work.number]
        try:
            key, outcome = self._evaluate(work, wanted)
        except KernelgaugeError as error:
            key, outcome = None, Outcome(error=str(error))
        except Exception as error:  # noqa: BLE001 - logged, and the other tasks go on
            _log.error("a task failed: %s", traceback.format_exc())
            key, outcome = None, Outcome(error=f"the server failed: {error!r}")
        while not (self._stopping.is_set() or wanted.cancelled()):
            try:
                self.store.finish(work.number, key, outcome)
            except StorageError as error:
                _log.error("%s", error)
                self._stopping.wait(_RETRY_S)
            else:
                self.on_finish(work.number)
                break
        with self._changed:
            if self._active.get(work.number) is wanted:  # an expired number is used again
                del self._active[work.number]
            self._is_alone = False
            self._changed.notify_all()

    def _evaluate(self, work: Work, wanted: Future[None]) -> tuple[str | None, Outcome]:
        if work.starts >= _MOST_STARTS:
            raise InputError(
                f"the server died {work.starts} times while it ran this task; check whether the "
                "solution ends other processes or exhausts the host's memory"
            )
        submission = parse(TrainersSubmission, work.submission, "the stored task")
        key, solution = self._key(submission), submission.solution
        results = self._results(submission, solution, wanted)
        skip = next((result for result in results if isinstance(result, Skip)), None)
        if skip and submission.backend and control.can_build(submission.backend, self._has_gpu):
            controls = self._results(submission, model_solution(control.SOURCE), wanted)
            # Only a skip that comes again after a sound control is the candidate's doing.
            results = self._results(submission, solution, wanted)
            results = [
                control.verdict_for(result, solution, each) if isinstance(result, Skip) else result
                for result, each in zip(results, controls, strict=False)
            ]
        may_reuse = (
            not skip and is_lasting(results, self._machines) and key == self._key(submission)
        )
        return key if may_reuse else None, _outcome(results)

    def _results(
        self, submission: Submission, solution: Solution, wanted: Future[None]
    ) -> list[Trace | Skip]:
        """In the order of the workloads. With no device in service, the task waits for one."""
        config = for_one_request(self._config, submission.settings)
        while not (self._stopping.is_set() or wanted.cancelled()):
            results: list[Trace | Skip] = []
            try:
                task_set = self._dataset_for(submission, solution, config.timeout_seconds)
                self._coordinator.run(
                    task_set, results.append, compile_anyway=True, config=config, wanted=wanted
                )
                return by_workload(results, task_set)
            except UnavailableError as error:
                with self._reviving:  # so that the tasks try again in turn
                    if not self._stopping.wait(_RETRY_S):
                        _log.error("a task waits for a device: %s", error)
        raise UnavailableError("the server is stopping")

    def _dataset_for(self, submission: Submission, solution: Solution, limit_s: float) -> TraceSet:
        problem, name = submission.problem, solution.definition
        reference, within = problem.as_reference() if problem else None, self._task_set(submission)
        task_set = self._lookup.dataset_for(
            [solution], reference, submission.sizes, limit_s, within
        )
        if problem:
            task_set.workloads = {n: _chosen(t, submission) for n, t in task_set.workloads.items()}
        if not any(task_set.workloads.values()):
            known = "the problem's" if problem else f"GET /definitions/{name}/workloads"
            raise InputError(
                f"No workloads found for definition: {name}; check workload_uuids against {known}"
            )
        for definition in task_set.definitions.values():
            self._sizing.size(definition, limit_s)
        return task_set


def _chosen(workloads: Sequence[Trace], submission: Submission) -> list[Trace]:
    uuids = set(submission.workload_uuids or ())
    return [trace for trace in workloads if not uuids or trace.workload.uuid in uuids]


def _outcome(results: Sequence[Trace | Skip]) -> Outcome:
    traces = [json.loads(trace.model_dump_json()) for trace in results if isinstance(trace, Trace)]
    skipped = [
        Skipped(workload=s.workload, reason=s.reason) for s in results if isinstance(s, Skip)
    ]
    error = None
    if skipped:
        error = f"{len(skipped)} of {len(results)} workloads got no verdict: {skipped[0].reason}"
    return Outcome(traces=traces or None, error=error, skipped=skipped)
