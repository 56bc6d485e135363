"""Puts a call's keywords into the order of its definition's arguments."""

import itertools
from typing import NamedTuple

from kernelgauge.formats import Definition


class Spelling(NamedTuple):
    """How a call names its arguments."""

    positional: int
    keys: tuple[str, ...]
    given: tuple[str, ...]
    """The keys whose value is not None."""
    settings: tuple[str, ...]
    """The keys that a resolver may have read in order to name the definition."""
    parameters: tuple[str, ...]
    """The decorated function's names for its arguments."""


class Order(NamedTuple):
    keys: tuple[str, ...]
    """The keywords that continue the positional arguments."""
    has_unknown: bool
    """Another keyword is left over, which a kernel would ignore."""
    repeated: str | None
    """A keyword for an argument that was given by position."""


def order_keywords(definition: Definition, call: Spelling) -> Order:
    names = _names(definition, call)
    keys = tuple(itertools.takewhile(call.given.__contains__, names[call.positional :]))
    harmless = {*keys, *(key for key in call.settings if key not in names)}
    taken = {*names[: call.positional]} - {*call.parameters[call.positional :]}
    repeated = next((key for key in call.keys if key in taken), None)
    return Order(keys, not harmless.issuperset(call.given), repeated)


def _names(definition: Definition, call: Spelling) -> list[str]:
    """A function's own name for a destination must say so: a `residual` would be overwritten."""
    own = [*definition.inputs, *definition.outputs]
    theirs = [
        name if place < len(definition.inputs) or name.startswith("out") else usual
        for place, (name, usual) in enumerate(zip(call.parameters, own, strict=False))
    ]
    if any(name in own and name != usual for name, usual in zip(theirs, own, strict=False)):
        return own
    return max(own, theirs + own[len(theirs) :], key=lambda names: len({*names} & {*call.keys}))
