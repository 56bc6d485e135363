"""Hands jobs to judges in an order that reuses both references and candidate processes.

Workloads are grouped so that a group's expected outputs fit in a judge's memory together. Each
solution then goes through the whole group in one process: that is a stint.
"""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.schedule import case_bytes
from kernelgauge.formats.definition import call_bytes

_GUARDS_BYTES = 1 << 18  # enough for the bands of a frame with many tensors


@dataclass
class _Group:
    stints: deque[list[Job]]
    judge: int | None = None


class Dispatcher:
    def __init__(self, jobs: Sequence[Job], judges: int, budget_bytes: int) -> None:
        by_definition: dict[str, dict[object, list[Job]]] = {}
        for job in jobs:
            by_definition.setdefault(job.definition.name, {}).setdefault(job.case_key, []).append(
                job
            )
        stints = len({(job.definition.name, job.solution.name) for job in jobs})
        shares = -(-judges // max(1, stints))  # with few solutions, judges share the workloads
        self._groups = [
            _Group(_stints(cases))
            for by_case in by_definition.values()
            for cases in _grouped(list(by_case.values()), shares, budget_bytes)
        ]
        self._judges = judges
        self._lock = threading.Lock()

    def next_stint(self, judge: int) -> list[Job]:
        """From the judge's own group, else a new one, else the longest; empty at the end."""
        with self._lock:
            self._groups = [group for group in self._groups if group.stints]
            if not self._groups:
                return []
            own = next((group for group in self._groups if group.judge == judge), None)
            group = own or next((group for group in self._groups if group.judge is None), None)
            if group is None:
                group = max(self._groups, key=lambda group: len(group.stints))
            else:
                group.judge = judge
            stint = group.stints.popleft()
            left = sum(len(other.stints) for other in self._groups)
            hints = {"keep_case": bool(group.stints), "stints_ahead": -(-left // self._judges)}
            return [job.model_copy(update=hints) for job in stint]

    def cancel(self) -> None:
        with self._lock:
            self._groups = []


def _grouped(cases: list[list[Job]], shares: int, budget_bytes: int) -> list[list[list[Job]]]:
    groups: list[list[list[Job]]] = [[]]
    most, held = -(-len(cases) // shares), 0
    for jobs in cases:
        frame_bytes = call_bytes(jobs[0].definition, jobs[0].workload.axes) + _GUARDS_BYTES
        size = case_bytes(frame_bytes, budget_bytes) if len(jobs) > 1 else 0
        if groups[-1] and (held + size > budget_bytes or len(groups[-1]) == most):
            groups.append([])
            held = 0
        groups[-1].append(jobs)
        held += size
    return groups


def _stints(cases: list[list[Job]]) -> deque[list[Job]]:
    by_solution: dict[str, list[Job]] = {}
    for jobs in cases:
        for job in jobs:
            by_solution.setdefault(job.solution.name, []).append(job)
    return deque(by_solution.values())
