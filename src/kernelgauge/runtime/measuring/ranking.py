"""Which modules are worth a kernel: their time, their distance from the limit, and the rest."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernelgauge.runtime.measuring.log import Call, Log, Work, typical_times

_MUCH_OF_ITS_OWN = 0.25
_DOMINANT = 0.8
_BUSY_GPU, _BUSY_CPU = 0.8, 0.5
"""Below this share of a step in the device's operators, the host is the limit."""


class Tree:
    """One step's calls. A *region* is a call that one kernel should replace: the outermost that is
    small and can be replaced, unless it is little more than one of its children.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.times_ms = [call.own_ms for call in calls]
        """With the modules that each calls."""
        self._heights = [0 for _ in calls]
        self._children = [Counter[tuple[str, str]]() for _ in calls]
        fanouts = Counter(call.parent for call in calls)
        for index, call in reversed([*enumerate(calls)]):
            if (parent := call.parent) is not None:
                # A module that only passes its call on to one other adds no level.
                levels = 0 if fanouts[index] == 1 and not call.own_ms else 1
                self.times_ms[parent] += self.times_ms[index]
                self._heights[parent] = max(self._heights[parent], self._heights[index] + levels)
                self._children[parent][call.target, call.size] += self.times_ms[index]  # type: ignore[assignment]

    def is_small(self, index: int) -> bool:
        """It calls only modules that call none, or does much of its work itself."""
        call, is_inner = self.calls[index], self.calls[index].parent is not None
        does_much = call.own_ms >= _MUCH_OF_ITS_OWN * self.times_ms[index]
        return self.times_ms[index] > 0 and (self._heights[index] <= is_inner or does_much)

    def is_region(self, index: int) -> bool:
        call, largest = self.calls[index], max(self._children[index].values(), default=0)
        is_whole = self.is_small(index) and largest < _DOMINANT * self.times_ms[index]
        can_be_replaced = call.is_captured and not call.obstacle
        return is_whole and can_be_replaced and not self.is_within_region(index)

    def is_within_region(self, index: int) -> bool:
        parent = self.calls[index].parent
        return parent is not None and (self.is_within_region(parent) or self.is_region(parent))


@dataclass
class Row:
    """All of a program's calls of one class at one size, as regions or within them."""

    target: str
    size: str
    within: str | None
    """The class of the region that they are part of."""
    calls: int = 0
    time_ms: float = 0
    limit_ms: float | None = 0
    bound: str | None = None

    @property
    def gain_ms(self) -> float | None:
        return None if self.limit_ms is None else max(0, self.time_ms - self.limit_ms)


@dataclass
class Ranking:
    rows: list[Row] = field(default_factory=list)
    """Regions come first, by what there is to gain."""
    device_ms: float = 0
    uncaptured_ms: dict[str, float] = field(default_factory=dict)
    """By the reason."""
    steps: int = 0
    unprofiled_steps: int = 0

    def top(self, count: int) -> list[str]:
        gains: dict[str, float] = {}
        for row in (row for row in self.rows if row.within is None):
            gains[row.target] = gains.get(row.target, 0) + _worth_ms(row)
        return sorted(gains, key=lambda target: -gains[target])[:count]


def _worth_ms(row: Row) -> float:
    return row.time_ms if row.gain_ms is None else row.gain_ms


Limit = Callable[[Work], tuple[float, str] | None]
"""The least time for some work, and what bounds it."""


def rank(log: Log, limit: Limit) -> Ranking:
    ranking, rows = Ranking(), dict[tuple[str, str, str | None], Row]()
    for profile in log.profiles.values():
        if not profile.calls:
            ranking.unprofiled_steps += profile.count
            continue
        ranking.steps += profile.count
        tree, regions = Tree(profile.calls), dict[int | None, str]()
        for index, call in enumerate(profile.calls):
            within, time_ms = regions.get(call.parent), tree.times_ms[index]
            if within or tree.is_region(index):
                regions[index] = within or call.target
            if index not in regions:
                reason = _reason(call)
                lost_ms = ranking.uncaptured_ms.get(reason, 0) + profile.count * call.own_ms
                ranking.uncaptured_ms[reason] = lost_ms
            elif time_ms and not (within and profile.is_compiled):
                key = call.target, call.size, within
                row = rows.setdefault(key, Row(*key))
                _add(
                    row,
                    profile.count,
                    call.compiled_ms or time_ms,
                    limit(call.work) if call.work else None,
                )
    ranking.uncaptured_ms = dict(
        sorted(
            ((r, ms) for r, ms in ranking.uncaptured_ms.items() if ms), key=lambda item: -item[1]
        )
    )
    ranking.rows = sorted(rows.values(), key=lambda row: (bool(row.within), -_worth_ms(row)))
    captured_ms = sum(row.time_ms for row in ranking.rows if row.within is None)
    ranking.device_ms = captured_ms + sum(ranking.uncaptured_ms.values())
    return ranking


def _reason(call: Call) -> str:
    name = call.target.rpartition(":")[2]
    return (
        f"{name} {call.obstacle}" if call.obstacle else f"{name}, between the modules that it calls"
    )


def _add(row: Row, calls: int, time_ms: float, limit: tuple[float, str] | None) -> None:
    row.calls += calls
    row.time_ms += calls * time_ms
    if limit is None or row.limit_ms is None:
        row.limit_ms = row.bound = None
    else:
        row.limit_ms, row.bound = row.limit_ms + calls * limit[0], limit[1]


def wall_ms(log: Log) -> float | None:
    """All steps' time as the program ran them, once warm. None if compiling hides it."""
    times = typical_times(log.steps)
    compiled = {step.kind for step in log.steps if step.is_compiled}
    if any(times[kind][0] == 1 for kind in times.keys() & compiled):
        return None
    rest = (s.time_ms for s in log.steps if s.kind not in times and not s.is_compiled)
    return sum(count * time_ms for count, time_ms in times.values()) + sum(rest)


def is_host_bound(device_ms: float, whole_ms: float, on_gpu: bool) -> bool:
    return device_ms < (_BUSY_GPU if on_gpu else _BUSY_CPU) * whole_ms
