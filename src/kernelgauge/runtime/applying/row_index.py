"""Finds the row for a call: the tested one, or what stands in for it."""

import math
from collections import Counter

from kernelgauge.formats import Definition
from kernelgauge.runtime.arguments import Call
from kernelgauge.runtime.choosing.rows import Mode, Row
from kernelgauge.runtime.config import MissPolicy
from kernelgauge.runtime.sizes_and_scalars import scalars_of, var_axes_of


class RowIndex:
    """One definition's rows for one hardware and caller."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._rows = definition, list[Row]()
        self._by_size: dict[frozenset[tuple[str, int]], list[Row]] = {}

    def add(self, row: Row) -> None:
        self._rows.append(row)
        sizes = frozenset(var_axes_of(self._definition, row.workload).items())
        self._by_size.setdefault(sizes, []).append(row)

    def tested(self, call: Call) -> Row | None:
        same_size = self._by_size.get(frozenset(call.axes.items()), ())
        return next((row for row in same_size if self._has_scalars(row, call)), None)

    def stand_in(self, call: Call, mode: Mode, policy: MissPolicy) -> Row | None:
        """For an untested size. The scalars must still be tested ones."""
        if policy == "fallback_only":
            return None
        rows = [row for row in self._rows if self._has_scalars(row, call)]
        return _nearest(rows, call) if policy == "use_nearest" else _most_winning(rows, mode)

    def _has_scalars(self, row: Row, call: Call) -> bool:
        return scalars_of(self._definition, row.workload).items() <= call.scalars.items()


def _nearest(rows: list[Row], call: Call) -> Row | None:
    """By the ratios of the sizes. Where the nearest has no winner, the call has none."""

    def distance(row: Row) -> float:
        sizes = row.workload.axes
        return sum(abs(math.log((n + 1) / (sizes[axis] + 1))) for axis, n in call.axes.items())

    return min(rows, key=distance, default=None)


def _most_winning(rows: list[Row], mode: Mode) -> Row | None:
    """A row of the solution that wins the most."""
    won = [(pick.solution, row) for row in rows if (pick := row.pick(mode))]
    wins = Counter(solution for solution, _ in won)
    return dict(won)[wins.most_common(1)[0][0]] if won else None
