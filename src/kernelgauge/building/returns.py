"""Reads what a call returned as one value for each output."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgauge.formats import Definition
from kernelgauge.formats.arguments import arranger


class ReturnError(TypeError):
    """A value-returning call did not return one value per output."""


def returned_values(
    result: Any, names: Sequence[str], optional: Collection[str] = (), by_name: bool = True
) -> list[Any]:
    """One value per output, or None for an optional one that is left out.

    No method of the result runs, so no work can hide in one.
    """
    if not names:  # it works in place, and may well return its argument
        return []
    if issubclass(type(result), tuple):
        values = list(tuple.__iter__(result))
    elif issubclass(type(result), list):
        values = list(list.__iter__(result))
    elif issubclass(type(result), dict):
        named = {key: value for key, value in dict.items(result) if type(key) is str}
        if not by_name or any(name not in named and name not in optional for name in names):
            raise ReturnError(f"returned a dict; return {', '.join(names)} in that order")
        return [named.get(name) for name in names]
    else:
        values = [] if result is None else [result]
    if optional and all(name in optional for name in names[len(values) :]):
        values += [None] * (len(names) - len(values))
    if len(values) != len(names):
        found = {0: "nothing", 1: "1 value"}.get(len(values), f"{len(values)} values")
        wanted = ", ".join(f'"{name}"' for name in names)
        raise ReturnError(f"returned {found}; return {wanted}")
    return values


@dataclass(frozen=True)
class _Output:
    place: int


def returning_outputs(function: Callable[..., Any], definition: Definition) -> Callable[..., Any]:
    """A function that returns the outputs in a row, where this one may nest them as the
    definition's `result` does.
    """
    if (expression := definition.result) is None:
        return function
    row = [*map(_Output, range(len(definition.outputs)))]
    forms = [arranger(expression, [*definition.outputs])(row), row, *(row if len(row) == 1 else ())]

    @functools.wraps(function, assigned=())  # a model's function carries its weights
    def call(*values: Any) -> Any:
        result = function(*values)
        if result is None or len(values) > len(definition.inputs):  # it fills destinations
            return result
        for each in forms:
            if _matches(each, result, found := dict[int, Any]()):
                return [found[output.place] for output in row]
        wanted = expression.replace(", )", ")").replace(", ]", "]")
        raise ReturnError(f"returned {_outline(result)}; return {wanted}, as the reference does")

    return call


def _matches(form: Any, value: Any, found: dict[int, Any]) -> bool:
    """Puts the outputs into `found`. Tuples and lists stand for each other."""
    parts = _parts_of(value)
    if isinstance(form, _Output):
        found[form.place] = value
        return parts is None
    if (wanted := _parts_of(form)) is None:
        return type(value) is type(form) and value == form
    return (
        parts is not None
        and isinstance(form, dict) == issubclass(type(value), dict)
        and parts.keys() == wanted.keys()
        and all(_matches(wanted[key], parts[key], found) for key in wanted)
    )


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items, by key or by place. None of its methods runs, nor any of a key's."""
    if issubclass(type(value), dict):
        return {k if type(k) in (str, int) else None: item for k, item in dict.items(value)}
    if issubclass(type(value), tuple):
        return dict(enumerate(tuple.__iter__(value)))
    return dict(enumerate(list.__iter__(value))) if issubclass(type(value), list) else None


def _outline(value: Any, depth: int = 4) -> str:
    parts = _parts_of(value) if depth else None
    if parts is None:
        return "None" if value is None else type(value).__name__
    shown = {key: _outline(item, depth - 1) for key, item in [*parts.items()][:16]}
    if issubclass(type(value), dict):
        return f"{{{', '.join(f'{key!r}: {text}' for key, text in shown.items())}}}"
    return f"({', '.join(shown.values())})"
