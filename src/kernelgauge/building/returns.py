"""Reads what a call returned as one value for each output."""

from collections.abc import Collection, Sequence
from typing import Any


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
