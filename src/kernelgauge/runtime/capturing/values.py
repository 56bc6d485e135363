"""Checks on plain values, on classes and on a container's keys, as Python expressions."""

from typing import Any

import torch

from kernelgauge.runtime.capturing.code_guards import name_of
from kernelgauge.runtime.capturing.objects import CONTAINERS, is_atom, literal


def plain_check(source: str, value: Any, variable: str) -> str | None:
    """None unless it is a number, a string or the like. The check may set `variable`."""
    if value is None or value is ... or isinstance(value, bool | torch.dtype):
        return f"{source} is {'...' if value is ... else value}"
    if not is_atom(value):
        return None
    kind = f"type({variable} := {source}) is {type(value).__name__}"
    return f"{kind} and {variable} == {literal(value)}"


def class_check(source: str, kind: type) -> str:
    if kind in CONTAINERS:
        return f"{source} is {kind.__name__}"
    return f"name_of({source}) == {name_of(kind)!r}"


def keys_check(variable: str, container: Any) -> str:
    """A dict's order counts, since a loop over it follows that."""
    if isinstance(container, dict) and container and all(map(is_atom, container)):
        return f"[*{variable}] == [{', '.join(map(literal, container))}]"
    return f"len({variable}) == {len(container)}"
