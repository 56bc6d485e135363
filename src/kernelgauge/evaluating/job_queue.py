"""One run's jobs that wait for a judge.

Workloads are grouped so that a group's reference data fits in a judge's memory together. One
solution's jobs for one group are a batch, and run in one process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernelgauge.evaluating.messages import Assignment, Job
from kernelgauge.evaluating.schedule import reference_bytes

_GUARDS_BYTES = 1 << 18  # enough for the bands of a buffer with many tensors


@dataclass(eq=False)
class _Group:
    batches: list[list[Job]]
    bytes: int
    judge: object = None
    is_parked: bool = False
    """Its one batch has begun, and only its judge can go on with it."""
    prepared: list[int] = field(default_factory=list)
    """The bytes of each workload whose reference data was made before any batch was ready."""


class JobQueue:
    def __init__(
        self, jobs: Sequence[Job], judges: int, budget_bytes: int, stay_warm: bool = False
    ) -> None:
        by_definition: dict[str, dict[object, list[Job]]] = {}
        for job in jobs:
            by_definition.setdefault(job.definition.name, {}).setdefault(
                job.reference_key, []
            ).append(job)
        batches = len({(job.definition.name, job.solution.name) for job in jobs})
        shares = -(-judges // max(1, batches))  # with few solutions, judges share the workloads
        self._groups = [
            _Group(_batches(workloads), sum(_held_bytes(jobs, budget_bytes) for jobs in workloads))
            for by_workload in by_definition.values()
            for workloads in _grouped(list(by_workload.values()), shares, budget_bytes)
        ]
        self._budget, self._stay_warm = budget_bytes, stay_warm

    def next_batch(self, judge: object, is_ready: Callable[[Job], bool]) -> list[Assignment]:
        """From the judge's own group, else a new one, else the longest; empty if none is ready."""
        self._groups = [group for group in self._groups if group.batches]
        free = [group for group in self._groups if not group.is_parked]
        assigned = [group for group in free if group.judge == judge]
        # A new group would evict the reference data of one that still has batches.
        room = self._budget - sum(group.bytes for group in assigned)
        new = [g for g in free if g.judge is None and (not assigned or g.bytes <= room)]
        others = [group for group in free if group.judge not in (None, judge)]
        for group in assigned + new + sorted(others, key=lambda group: -len(group.batches)):
            for place, batch in enumerate(group.batches):
                if is_ready(batch[0]):
                    del group.batches[place]
                    group.judge = judge if group.judge is None else group.judge
                    keep = bool(group.batches) or self._stay_warm
                    return [Assignment(job=job, keep_reference=keep) for job in batch]
        return []

    def next_parked(self, judge: object, is_due: Callable[[Job], bool]) -> list[Assignment]:
        for group in self._groups:
            if group.is_parked and group.judge == judge and is_due(group.batches[0][0]):
                self._groups.remove(group)
                keep = self._stay_warm or any(other.judge == judge for other in self._groups)
                return [Assignment(job=job, keep_reference=keep) for job in group.batches[0]]
        return []

    def parked(self) -> list[Job]:
        return [group.batches[0][0] for group in self._groups if group.is_parked]

    def unpark(self, judge: object) -> None:
        """It is lost, so others must begin its batches again."""
        for group in self._groups:
            if group.is_parked and group.judge == judge:
                group.judge, group.is_parked = None, False

    def next_to_prepare(self, room_bytes: int) -> Job | None:
        """The first whose reference data has not been asked for, and fits."""
        for group in self._groups:
            if group.judge is None and len(group.prepared) < len(group.batches[0]):
                job = group.batches[0][len(group.prepared)]
                if (size := _reference_bytes(job, self._budget)) <= room_bytes:
                    group.prepared.append(size)
                    return job
        return None

    def held_bytes(self) -> int:
        """The reference data that judges keep for the batches that wait."""
        waiting = (group for group in self._groups if group.batches)
        return sum(sum(g.prepared) if g.judge is None else g.bytes for g in waiting)

    def waiting(self) -> list[Job]:
        """The first job of each batch that has not been handed out."""
        return [batch[0] for group in self._groups for batch in group.batches]

    def count_waiting(self) -> int:
        return sum(len(group.batches) for group in self._groups)

    def give_back(self, jobs: Sequence[Job], parked_by: object = None) -> None:
        """The rest of a batch that its judge could not finish."""
        if jobs:
            self._groups.insert(0, _Group([list(jobs)], 0, parked_by, parked_by is not None))


def _grouped(workloads: list[list[Job]], shares: int, budget_bytes: int) -> list[list[list[Job]]]:
    groups: list[list[list[Job]]] = [[]]
    most, held = -(-len(workloads) // shares), 0
    for jobs in workloads:
        size = _held_bytes(jobs, budget_bytes)
        if groups[-1] and (held + size > budget_bytes or len(groups[-1]) == most):
            groups.append([])
            held = 0
        groups[-1].append(jobs)
        held += size
    return groups


def _held_bytes(jobs: list[Job], budget_bytes: int) -> int:
    """What a workload's reference data takes while it waits for its other solutions, or in the
    sandbox for its batch.
    """
    return _reference_bytes(jobs[0], budget_bytes) if len(jobs) > 1 or jobs[0].sandbox else 0


def _reference_bytes(job: Job, budget_bytes: int) -> int:
    return reference_bytes(job.size_bytes + _GUARDS_BYTES, budget_bytes)


def _batches(workloads: list[list[Job]]) -> list[list[Job]]:
    by_solution: dict[str, list[Job]] = {}
    for jobs in workloads:
        for job in jobs:
            by_solution.setdefault(job.solution.name, []).append(job)
    return list(by_solution.values())
