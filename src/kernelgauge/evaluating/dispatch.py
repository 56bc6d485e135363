"""Hands jobs to judges in an order that reuses both references and candidate processes.

Workloads are grouped so that a group's expected outputs fit in a judge's memory together. Each
solution then goes through the whole group in one process: that is a stint.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.schedule import case_bytes
from kernelgauge.formats.definition import call_bytes

_GUARDS_BYTES = 1 << 18  # enough for the bands of a frame with many tensors


@dataclass
class _Group:
    stints: list[list[Job]]
    bytes: int
    judge: int | None = None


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
        self._judges, self._budget, self._stay_warm = judges, budget_bytes, stay_warm
        self._changed = threading.Condition()

    def next_stint(self, judge: int, is_ready: Callable[[Job], bool]) -> list[Job]:
        """From the judge's own group, else a new one, else the longest; empty at the end.

        Waits while all that is left is still being compiled.
        """
        with self._changed:
            while any(group.stints for group in self._groups):
                self._groups = [group for group in self._groups if group.stints]
                own = [group for group in self._groups if group.judge == judge]
                new = [group for group in self._groups if group.judge is None]
                # A new group would push the cases of one that has stints left out of memory.
                crowded = sum(group.bytes for group in own)
                new = [group for group in new if not own or crowded + group.bytes <= self._budget]
                others = [] if own or new else sorted(self._groups, key=lambda g: -len(g.stints))
                for group in own + new + others:
                    for stint in group.stints:
                        if is_ready(stint[0]):
                            group.judge = judge if group.judge is None else group.judge
                            return self._hand_out(group, stint)
                self._changed.wait()
            return []

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._groups = []
            self._changed.notify_all()

    def _hand_out(self, group: _Group, stint: list[Job]) -> list[Job]:
        group.stints.remove(stint)
        self._changed.notify_all()
        left = sum(len(other.stints) for other in self._groups)
        hints = {
            "keep_case": bool(group.stints) or self._stay_warm,
            "stints_ahead": -(-left // self._judges),
        }
        jobs = [job.model_copy(update=hints) for job in stint]
        jobs[-1].expect_more = self._stay_warm and not left
        return jobs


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
