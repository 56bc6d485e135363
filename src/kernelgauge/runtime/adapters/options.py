"""Reads a library's call by name, and finds any option that may change what it computes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

Arguments = dict[str, Any]
Neutral = Mapping[str, tuple[object, ...]]
"""For each option, the values that ask for nothing more than a definition computes."""


def is_among(value: object, values: tuple[object, ...]) -> bool:
    """A tensor is never compared: that would wait for the GPU."""
    if isinstance(value, int | float | str):
        return value in values
    return any(value is other for other in values)


def reader(
    function: Callable[..., Any], understood: Collection[str], neutral: Neutral
) -> Callable[..., Arguments | str]:
    """A function from a call to its `understood` arguments, or to why it is left to the library.

    An option that is in neither table passes only if it repeats the library's default.
    """
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    # A release may change a default, and then a call that names no option has one.
    implied = {n: v for n, v in defaults.items() if n in neutral and not is_among(v, neutral[n])}

    def read(*args: Any, **kwargs: Any) -> Arguments | str:
        given = dict(zip(names, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            return "more positional arguments than it names"
        found = {}
        for name, value in (implied | given).items():
            if name in understood:
                if value is not None:
                    found[name] = value
            elif name in neutral:
                if not is_among(value, neutral[name]):
                    return f"the option {name}"
            elif name not in defaults or not is_among(value, (defaults[name],)):
                return f"the unknown option {name}"
        return found

    return read
