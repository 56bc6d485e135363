"""Puts a call's keywords into the order of its definition's arguments. Pure, and no torch."""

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


def repeated(definition: Definition, call: Spelling) -> str | None:
    """A keyword for an argument that was given by position."""
    taken = {*_names(definition, call)[: call.positional]} - {*call.parameters[call.positional :]}
    return next((key for key in call.keys if key in taken), None)


def in_order(definition: Definition, call: Spelling) -> tuple[tuple[str, ...], bool]:
    """The keywords that continue the positional arguments, and whether another is left over."""
    names, ordered = _names(definition, call), list[str]()
    for name in names[call.positional :]:
        if name not in call.given:
            break
        ordered.append(name)
    harmless = {*ordered, *(key for key in call.settings if key not in names)}
    return tuple(ordered), not harmless.issuperset(call.given)
