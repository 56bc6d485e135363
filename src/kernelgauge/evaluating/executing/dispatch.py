"""Hands jobs to judges in an order that reuses both references and candidate processes.

Workloads are grouped so that a group's expected outputs fit in a judge's memory together. Each
solution then goes through the whole group in one process: that is a stint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelgauge.evaluating.judging.schedule import case_bytes
from kernelgauge.evaluating.messages import Job
from kernelgauge.formats.definition import call_bytes

_GUARDS_BYTES = 1 << 18  # enough for the bands of a frame with many tensors


@dataclass
class _Group:
    stints: list[list[Job]]
    bytes: int
    judge: object = None


class Dispatcher:
    def __init__(
        self, jobs: Sequence[Job], judges: int, budget_bytes: int, stay_warm: bool = False
    ) -> None:
        by_definition: dict[str, dict[object, list[Job]]] = {}
        for job in jobs:
            by_definition.setdefault(job.definition.name, {}).setdefault(job.case_key, []).append(
                job
            )
        stints = len({(job.definition.name, job.solution.name) for job in jobs})
        shares = -(-judges // max(1, stints))  # with few solutions, judges share the workloads
        self._groups = [
            _Group(_stints(cases), sum(_held_bytes(jobs, budget_bytes) for jobs in cases))
            for by_case in by_definition.values()
            for cases in _grouped(list(by_case.values()), shares, budget_bytes)
        ]
        self._budget, self._stay_warm = budget_bytes, stay_warm

    def next_stint(self, judge: object, is_ready: Callable[[Job], bool]) -> list[Job]:
        """From the judge's own group, else a new one, else the longest; empty if none is ready."""
        self._groups = [group for group in self._groups if group.stints]
        own = [group for group in self._groups if group.judge == judge]
        # A new group would push the cases of one that has stints left out of memory.
        room = self._budget - sum(group.bytes for group in own)
        new = [g for g in self._groups if g.judge is None and (not own or g.bytes <= room)]
        others = [group for group in self._groups if group.judge not in (None, judge)]
        for group in own + new + sorted(others, key=lambda group: -len(group.stints)):
            for place, stint in enumerate(group.stints):
                if is_ready(stint[0]):
                    del group.stints[place]
                    group.judge = judge if group.judge is None else group.judge
                    keep = bool(group.stints) or self._stay_warm
                    return [job.model_copy(update={"keep_case": keep}) for job in stint]
        return []

    def waiting(self) -> list[Job]:
        """The first job of each stint that has not been handed out."""
        return [stint[0] for group in self._groups for stint in group.stints]

    def count_waiting(self) -> int:
        return sum(len(group.stints) for group in self._groups)

    def give_back(self, jobs: Sequence[Job]) -> None:
        """The rest of a stint that its judge could not finish."""
        if jobs:
            self._groups.insert(0, _Group([list(jobs)], 0))


def _grouped(cases: list[list[Job]], shares: int, budget_bytes: int) -> list[list[list[Job]]]:
    groups: list[list[list[Job]]] = [[]]
    most, held = -(-len(cases) // shares), 0
    for jobs in cases:
        size = _held_bytes(jobs, budget_bytes)
        if groups[-1] and (held + size > budget_bytes or len(groups[-1]) == most):
            groups.append([])
            held = 0
        groups[-1].append(jobs)
        held += size
    return groups


def _held_bytes(jobs: list[Job], budget_bytes: int) -> int:
    """What one workload's case takes while it waits for its other solutions."""
    frame_bytes = call_bytes(jobs[0].definition, jobs[0].workload.axes) + _GUARDS_BYTES
    return case_bytes(frame_bytes, budget_bytes) if len(jobs) > 1 else 0


def _stints(cases: list[list[Job]]) -> list[list[Job]]:
    by_solution: dict[str, list[Job]] = {}
    for jobs in cases:
        for job in jobs:
            by_solution.setdefault(job.solution.name, []).append(job)
    return list(by_solution.values())
