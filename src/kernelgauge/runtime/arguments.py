"""Matches a call's arguments and keywords to its definition, without reading a tensor's values."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.runtime.adapters.base import is_plain_tensor
from kernelgauge.runtime.sizes_and_scalars import Scalar, rounded
from kernelgauge.runtime.switch import Args

ArgSpec = tuple[torch.dtype, tuple[int, ...]] | Scalar
"""A tensor's dtype and shape, or a scalar."""


@dataclass(frozen=True)
class Call:
    """A call that fits its definition."""

    axes: dict[str, int]
    scalars: dict[str, Scalar]
    with_destinations: bool


def is_plain(value: object) -> bool:
    return type(value) in (bool, int, float) or is_plain_tensor(value)


def normalized(args: Args) -> Args:
    """The same call with Python's numbers for numpy's, and an alias for a tensor's second use,
    which no guard lets pass. If that changes nothing, it is the same tuple.
    """
    values, seen = list(args), set[int]()
    for index, value in enumerate(args):
        if isinstance(value, numpy.bool_ | numpy.integer | numpy.floating):
            values[index] = float(value) if isinstance(value, numpy.floating) else value.item()
        elif is_plain_tensor(value) and id(value) in seen:
            values[index] = value.detach()
        seen.add(id(value))
    return args if all(map(operator.is_, values, args)) else tuple(values)


def arg_specs_of(args: Args) -> list[ArgSpec]:
    return [(v.dtype, tuple(v.shape)) if isinstance(v, torch.Tensor) else v for v in args]


def read_call(definition: Definition, arg_specs: Sequence[ArgSpec]) -> Call | str:
    """The call, or how it differs from every call of this definition."""
    inputs = len(definition.inputs)
    if len(arg_specs) not in (inputs, inputs + len(definition.outputs)):
        return "another number of arguments"
    shapes = [value[1] if isinstance(value, tuple) else None for value in arg_specs]
    try:
        axes = definition.get_axes_values(shapes[:inputs])
        wanted = definition.get_input_shapes(axes)
        wanted += [shape or [] for shape in definition.get_output_shapes(axes)]
    except InputError:
        return "another shape"
    scalars = {}
    specs = (definition.inputs | definition.outputs).items()
    for (name, spec), value, shape in zip(specs, arg_specs, wanted, strict=False):
        if not isinstance(value, tuple) and shape is None:
            scalars[name] = rounded(value, spec.dtype)
        elif not isinstance(value, tuple) or shape is None or list(value[1]) != shape:
            return "another shape"
        elif value[0] is not torch_dtype(spec.dtype):
            return "another dtype"
    return Call(axes, scalars, len(arg_specs) > inputs)


class CallForm(NamedTuple):
    """How a call names its arguments."""

    positional: int
    keys: tuple[str, ...]
    given: tuple[str, ...]
    """The keys whose value is not None."""
    settings: tuple[str, ...]
    """The keys that a resolver may have read in order to name the definition."""
    parameters: tuple[str, ...]
    """The decorated function's names for its arguments."""


class KeywordOrder(NamedTuple):
    keys: tuple[str, ...]
    """The keywords that continue the positional arguments."""
    has_unknown: bool
    """Another keyword is left over, which a kernel would ignore."""
    repeated: str | None
    """A keyword for an argument that was given by position."""


def order_keywords(definition: Definition, call: CallForm) -> KeywordOrder:
    names = _names(definition, call)
    keys = tuple(itertools.takewhile(call.given.__contains__, names[call.positional :]))
    harmless = {*keys, *(key for key in call.settings if key not in names)}
    taken = {*names[: call.positional]} - {*call.parameters[call.positional :]}
    repeated = next((key for key in call.keys if key in taken), None)
    return KeywordOrder(keys, not harmless.issuperset(call.given), repeated)


def _names(definition: Definition, call: CallForm) -> list[str]:
    """The definition's or the function's names, whichever match more of the call's keywords.

    A destination's name must begin with `out`, or an input such as `residual` would be overwritten.
    """
    defined = [*definition.inputs, *definition.outputs]
    theirs = [
        name if index < len(definition.inputs) or name.startswith("out") else usual
        for index, (name, usual) in enumerate(zip(call.parameters, defined, strict=False))
    ]
    if any(name in defined and name != usual for name, usual in zip(theirs, defined, strict=False)):
        return defined
    theirs += defined[len(theirs) :]
    return max(defined, theirs, key=lambda names: len({*names} & {*call.keys}))
