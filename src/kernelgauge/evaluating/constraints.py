"""A definition's constraints on its axes, for sizes that no workload has."""

import ast
from collections.abc import Collection, Mapping

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import sizes_of
from kernelgauge.formats.expressions import syntax_of, value_of


def consistent_axes(
    definition: Definition, axes: dict[str, int], changed: Collection[str]
) -> dict[str, int]:
    """Follow constraints such as `len_indptr == batch_size + 1`; raise if any is left broken."""
    for constraint in definition.constraints:
        match syntax_of(constraint):
            case ast.Compare(left=ast.Name(id=name), ops=[ast.Eq()], comparators=[other]):
                size = _value(ast.unparse(other), sizes_of(definition, axes))
                if name not in changed and name in axes and isinstance(size, int):
                    axes = axes | {name: size}
    if broken := broken_constraint(definition, axes):
        raise InputError(f'breaks "{broken}"')
    return axes


def broken_constraint(
    definition: Definition, axes: Mapping[str, int], scalars: Mapping[str, float] | None = None
) -> str | None:
    """The first that these sizes and scalars break. Those that read a tensor are passed over."""
    sizes = {**(scalars or {}), **sizes_of(definition, axes)}
    return next((each for each in definition.constraints if _value(each, sizes) is False), None)


def _value(expression: str, sizes: Mapping[str, float]) -> object:
    """None for one that is not about axes alone."""
    try:
        return value_of(expression, sizes)
    except InputError:
        return None
