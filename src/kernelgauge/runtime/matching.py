"""Finds the tested row for a call. Pure: it sees only what a call shows of its arguments."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.runtime.table import Mode, Row, Scalar, rounded, scalars_of, sizes_of

Shown = tuple[Any, tuple[int, ...]] | Scalar
"""A tensor's dtype and shape, or a scalar."""


@dataclass(frozen=True)
class Call:
    axes: dict[str, int]
    scalars: dict[str, Scalar]
    with_destinations: bool


def read_call(definition: Definition, shown: Sequence[Shown]) -> Call | str:
    """The call, or how it differs from every call of this definition."""
    inputs = len(definition.inputs)
    if len(shown) not in (inputs, inputs + len(definition.outputs)):
        return "another number of arguments"
    shapes = [value[1] if isinstance(value, tuple) else None for value in shown]
    try:
        axes = definition.get_axes_values(shapes[:inputs])
        wanted = definition.get_input_shapes(axes)
        wanted += [shape or [] for shape in definition.get_output_shapes(axes)]
    except InputError:
        return "another shape"
    scalars = {}
    specs = (definition.inputs | definition.outputs).items()
    for (name, spec), value, shape in zip(specs, shown, wanted, strict=False):
        if not isinstance(value, tuple) and shape is None:
            scalars[name] = rounded(value, spec.dtype)
        elif not isinstance(value, tuple) or shape is None or list(value[1]) != shape:
            return "another shape"
        elif value[0] is not torch_dtype(spec.dtype):
            return "another dtype"
    return Call(axes, scalars, len(shown) > inputs)


class Rows:
    """One definition's rows for one hardware and caller."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._rows = definition, list[Row]()
        self._by_size: dict[frozenset[tuple[str, int]], list[Row]] = {}

    def add(self, row: Row) -> None:
        self._rows.append(row)
        sizes = frozenset(sizes_of(self._definition, row.workload).items())
        self._by_size.setdefault(sizes, []).append(row)

    def tested(self, call: Call) -> Row | None:
        same_size = self._by_size.get(frozenset(call.axes.items()), ())
        return next((row for row in same_size if self._has_scalars(row, call)), None)

    def nearest(self, call: Call) -> Row | None:
        """By the ratios of the sizes. Where the nearest has no winner, the call has none."""

        def distance(row: Row) -> float:
            sizes = row.workload.axes
            return sum(abs(math.log((n + 1) / (sizes[a] + 1))) for a, n in call.axes.items())

        fitting = [row for row in self._rows if self._has_scalars(row, call)]
        return min(fitting, key=distance, default=None)

    def best(self, mode: Mode) -> Row | None:
        """A row of the solution that wins the most."""
        won = {pick.solution: row for row in self._rows if (pick := row.pick(mode))}
        wins = Counter(pick.solution for row in self._rows if (pick := row.pick(mode)))
        return won[wins.most_common(1)[0][0]] if wins else None

    def _has_scalars(self, row: Row, call: Call) -> bool:
        return scalars_of(self._definition, row.workload).items() <= call.scalars.items()
