"""Which of a dataset's definitions an adapter's call is.

A name such as `rmsnorm_h4096` tells neither the dtype nor the epsilon. A definition of that name
counts only if both agree, and otherwise the call goes by a longer name that spells them out.
"""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from kernelgauge.formats import Definition
from kernelgauge.runtime.adapters import attention_forms, dense_forms
from kernelgauge.runtime.adapters.forms import Form

Operator = tuple[Any, ...]
"""The family, the adapter's name, the torch dtype, and then the family's own sizes."""

_DENSE: dict[str, Callable[..., list[Form]]] = {
    "gemm": dense_forms.gemm,
    "rmsnorm": dense_forms.rmsnorm,
    "fused_add_rmsnorm": dense_forms.fused_add_rmsnorm,
    "gated_silu": dense_forms.gated_silu,
}
_LARGEST_EPSILON = 0.1


def dtype_of(operator: Operator) -> str:
    return str(operator[2]).removeprefix("torch.")


def forms_of(operator: Operator) -> list[Form]:
    family, caller, _, *sizes = operator
    if family in _DENSE:
        return _DENSE[family](caller, *sizes)
    make = attention_forms.mla if family.startswith("mla") else attention_forms.gqa
    return make(family, *sizes)


def names_of(operator: Operator) -> tuple[str, str]:
    form = forms_of(operator)[0]
    eps = "" if form.eps is None else f"_eps{form.eps!r}"
    return form.name, f"{form.name}_{dtype_of(operator)}{eps}"


def find(definitions: Mapping[str, Definition], operator: Operator) -> tuple[str, Form] | None:
    for form in forms_of(operator):
        for name in names_of(operator):
            if name in definitions and _fits(definitions[name], form, dtype_of(operator)):
                return name, form
    return None


def name_among(definitions: Mapping[str, Definition], operator: Operator) -> str:
    """The definition's name, or the one that tracing would give it."""
    if found := find(definitions, operator):
        return found[0]
    short, long = names_of(operator)
    free = [name for name in (short, long) if name not in definitions]
    return free[0] if free else f"{long} (another operator has this name)"


def _fits(definition: Definition, form: Form, dtype: str) -> bool:
    if _signature(definition) != _signature(form.definition(definition.name, dtype)):
        return False
    nodes = ast.walk(ast.parse(definition.reference))
    floats = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, float)}
    small = {n for n in floats if 0 < n < _LARGEST_EPSILON}
    return form.eps is None or (small <= {form.eps} and form.eps in floats | {0})


def _signature(definition: Definition) -> list[object]:
    sizes, specs = definition.const_axes, (definition.inputs | definition.outputs).values()
    shapes = [None if s.shape is None else [sizes.get(axis) for axis in s.shape] for s in specs]
    return [[*definition.inputs], shapes, [(spec.dtype, spec.in_place) for spec in specs]]
