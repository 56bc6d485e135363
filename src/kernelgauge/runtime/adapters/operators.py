"""Which of a dataset's definitions an adapter's call is.

A name such as `rmsnorm_h4096` tells neither the dtype nor the epsilon. A definition of that name
counts only if both agree, and otherwise the call goes by a longer name that spells them out.
"""

import ast
from collections.abc import Mapping
from typing import Any

from kernelgauge.formats import Definition
from kernelgauge.runtime.adapters.left_alone import LeftAlone
from kernelgauge.runtime.adapters.templates import Template, templates_of

Operator = tuple[Any, ...]
"""The family, the adapter's name, the torch dtype, and then the family's sizes."""

_LARGEST_EPSILON = 0.1


def caller_of(key: str | Operator) -> str | None:
    """The adapter's name; None for a call by a definition's name."""
    return str(key[1]) if isinstance(key, tuple) else None


def dtype_of(operator: Operator) -> str:
    return str(operator[2]).removeprefix("torch.")


def names_of(operator: Operator) -> tuple[str, str]:
    """The usual name, and the longer one."""
    template = templates_of(operator)[0]
    eps = "" if template.eps is None else f"_eps{template.eps!r}"
    return template.name, f"{template.name}_{dtype_of(operator)}{eps}"


def find_definition(
    definitions: Mapping[str, Definition], operator: Operator
) -> tuple[str, Template] | None:
    for template in templates_of(operator):
        for name in names_of(operator):
            if name in definitions and _fits(definitions[name], template, dtype_of(operator)):
                return name, template
    return None


def name_among(definitions: Mapping[str, Definition], key: str | Operator) -> str:
    """The definition's name, or the one that tracing would give it."""
    if not isinstance(key, tuple):
        return str(key)
    if isinstance(key, LeftAlone):
        return key.name
    if found := find_definition(definitions, key):
        return found[0]
    short, long = names_of(key)
    free = [name for name in (short, long) if name not in definitions]
    return free[0] if free else f"{long} (another operator has this name)"


def _fits(definition: Definition, template: Template, dtype: str) -> bool:
    if _signature(definition) != _signature(template.definition(definition.name, dtype)):
        return False
    nodes = ast.walk(ast.parse(definition.reference))
    floats = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, float)}
    small = {n for n in floats if 0 < n < _LARGEST_EPSILON}
    return template.eps is None or (small <= {template.eps} and template.eps in floats | {0})


def _signature(definition: Definition) -> list[object]:
    sizes, specs = definition.const_axes, (definition.inputs | definition.outputs).values()
    shapes = [None if s.shape is None else [sizes.get(axis) for axis in s.shape] for s in specs]
    return [[*definition.inputs], shapes, [(spec.dtype, spec.in_place) for spec in specs]]


def library_solution(definition: str, caller: str) -> str:
    """The name under which tracing stores the call that an adapter patches."""
    return f"{definition}_library_{caller}"
