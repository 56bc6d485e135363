"""Finds that one captured definition is a special case of another, as decoding is of a prompt.

A size of 1 is never a symbol, since code branches on it. So such a call is captured by itself, and
belongs to the general definition if that has the same reference once the sizes are put in.
"""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.expressions import names_in_arithmetic, value_of

_UNLIKELY_SIZES = (5040, 55440, 7560, 9240, 27720, 15120, 20160, 25200)


def axes_in(general: Definition, special: Definition, axes: Mapping[str, int]) -> dict[str, int]:
    """The general definition's axes for a call of the special one."""
    return general.get_axes_values(special.get_input_shapes(axes))


def includes(general: Definition, special: Definition, calls: Iterable[Mapping[str, int]]) -> bool:
    """For these calls' sizes, and for one at which no two axes agree by chance."""
    if _signature(general) != _signature(special):
        return False
    calls = [*calls]
    try:
        for axes in calls:
            sizes = axes_in(general, special, axes)
            if not all(value_of(constraint, sizes) for constraint in general.constraints):
                return False
        return all(
            _at_size(general, axes_in(general, special, axes)) == _at_size(special, axes)
            for axes in [*calls[:1], dict(zip(special.var_axes, _UNLIKELY_SIZES, strict=False))]
        )
    except InputError:
        return False


def _signature(definition: Definition) -> list[Any]:
    specs = (definition.inputs | definition.outputs).items()
    return [definition.op_type, *((n, s.dtype, s.in_place, s.requires_grad) for n, s in specs)]


def _at_size(definition: Definition, axes: Mapping[str, int]) -> list[Any]:
    run = _Folding(axes).visit(ast.parse(definition.reference).body[-1])
    return [definition.get_input_shapes(axes), definition.get_output_shapes(axes), ast.dump(run)]


class _Folding(ast.NodeTransformer):
    """Replaces all arithmetic on the axes by its value."""

    def __init__(self, axes: Mapping[str, int]) -> None:
        self._axes = axes

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in self._axes:
            return None
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Name):
            try:
                if names_in_arithmetic(source := ast.unparse(node)) <= self._axes.keys():
                    return ast.Constant(value_of(source, self._axes))
            except InputError:  # it computes on tensors
                pass
        return self.generic_visit(node)
