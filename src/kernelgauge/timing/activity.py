"""Assigns the GPU's activity records to the calls that launched them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgauge.timing.instruments import BEGIN, END, GATE

_LAUNCH_JITTER_NS = 3000


class Activity(NamedTuple):
    """A kernel, copy or fill. `launch` rises with each launch that the process makes."""

    launch: int
    start_ns: int
    end_ns: int
    name: str


@dataclass
class Window:
    """What was launched between one call's markers, and how much after them."""

    begin: Activity
    end: Activity | None = None
    work: list[Activity] = field(default_factory=list)
    launched_after: int = 0

    def device_ns(self) -> int | None:
        """The span of the work over all streams, or None if there was none."""
        if not self.work:
            return None
        # Work that does not wait for the caller's stream runs while the gate is still closed.
        # It counts in full, but the wait between it and the rest does not.
        opened_ns = self.begin.start_ns
        early_ns = sum(a.end_ns - a.start_ns for a in self.work if a.end_ns <= opened_ns)
        rest = [a for a in self.work if a.end_ns > opened_ns]
        span_ns = max(a.end_ns for a in rest) - min(a.start_ns for a in rest) if rest else 0
        return max(1, early_ns + span_ns)

    def outlasts_stream(self) -> bool:
        """Whether work ended after the caller's stream had moved on."""
        return self.end is not None and any(a.end_ns > self.end.end_ns for a in self.work)

    def kernels(self) -> dict[str, tuple[int, int]]:
        """Launches and nanoseconds by name, in order of launch."""
        totals: dict[str, tuple[int, int]] = {}
        for activity in self.work:
            launches, total_ns = totals.get(activity.name, (0, 0))
            totals[activity.name] = (launches + 1, total_ns + activity.end_ns - activity.start_ns)
        return totals


def in_gpu_time(activities: Sequence[Activity], elapsed_ns: int) -> Sequence[Activity]:
    """Rescale the records, given the time on the GPU's own timer from the first gate to the last.

    CUPTI converts its times to a host clock of someone's choosing: once torch.profiler has run,
    they are CPU cycles.
    """
    starts = [activity.start_ns for activity in activities if activity.name == GATE]
    if len(starts) < 2:
        return []
    origin, recorded = min(starts), max(starts) - min(starts)
    if abs(recorded - elapsed_ns) <= _LAUNCH_JITTER_NS:
        return activities

    def scaled(instant: int) -> int:
        return (instant - origin) * elapsed_ns // recorded

    return [
        Activity(launch, scaled(start), scaled(end), name)
        for launch, start, end, name in activities
    ]


def windows(activities: Iterable[Activity]) -> list[Window]:
    """One window per call whose markers were both recorded.

    A call's launches come in the order: gate, preparation, begin, work, end, copies aside.
    """
    found: list[Window] = []
    current = None
    for activity in sorted(activities):
        if activity.name == GATE:
            current = None
        elif activity.name == BEGIN:
            found.append(current := Window(activity))
        elif current is None:
            continue
        elif activity.name == END:
            current.end = activity
        elif current.end is None:
            current.work.append(activity)
        else:
            current.launched_after += 1
    return [window for window in found if window.end is not None]
