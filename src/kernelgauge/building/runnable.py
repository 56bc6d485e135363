"""A built solution, callable in either style whichever it was written in.

It gets its arguments in the form that the definition asks for, as a reference does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgauge.building.returns import ReturnError, returned_values, returning_outputs
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.guards import POISONS
from kernelgauge.checking.layout import bytes_of, copy_with_strides
from kernelgauge.errors import BuildError
from kernelgauge.formats import Definition
from kernelgauge.formats.arguments import arranger
from kernelgauge.formats.definition import conventions, optional_outputs, uses_autograd
from kernelgauge.formats.dtypes import torch_dtype

TAKES_INPUTS = "kernelgauge_takes_inputs"
"""Marks a function of ours that takes the plain inputs, whatever the definition's arguments."""

_Function = Callable[..., Any]


class Runnable:
    """Arguments are positional: the inputs, and for destination passing the outputs after them."""

    def __init__(
        self, function: Callable[..., Any], definition: Definition, takes_destinations: bool | None
    ) -> None:
        self._function, self._definition = function, definition
        self._takes_destinations = takes_destinations
        self._inputs, self._outputs = len(definition.inputs), tuple(definition.outputs)
        self._optional = optional_outputs(definition)

    def __call__(self, *args: Any) -> Any:
        """Call in the style that the number of arguments implies."""
        if len(args) > self._inputs:
            self.call_destination_passing(*args)
            return None
        return self.call_value_returning(*args)

    def call_value_returning(self, *args: Any) -> Any:
        """Return the one output, or a tuple of several."""
        self._check_count(args, [*self._definition.inputs])
        _, takes_destinations = entry_function(self, args)
        if takes_destinations:
            values = self._new_outputs(args)
            self._function(*args, *values)
        else:
            values = returned_values(self._function(*args), self._outputs, self._optional)
        return values[0] if len(values) == 1 else tuple(values) or None

    def call_destination_passing(self, *args: Any) -> None:
        self._check_count(args, [*self._definition.inputs, *self._outputs])
        inputs, destinations = args[: self._inputs], args[self._inputs :]
        _, takes_destinations = entry_function(self, inputs, destinations)
        if takes_destinations:
            if conventions(self._definition).zeroes_destinations:
                for destination in destinations:
                    destination.zero_()
            self._function(*args)
            return
        values = returned_values(self._function(*inputs), self._outputs, self._optional)
        for name, destination, value in zip(self._outputs, destinations, values, strict=True):
            if value is None and name in self._optional:
                continue
            if not torch.is_tensor(value):
                value = torch.tensor(value, dtype=destination.dtype)
            if (value.shape, value.dtype) != (destination.shape, destination.dtype):
                raise ReturnError(
                    f'returned {value.dtype} {list(value.shape)} for "{name}", whose '
                    f"destination is {destination.dtype} {list(destination.shape)}"
                )
            destination.copy_(value)

    def _check_count(self, args: Sequence[Any], names: list[str]) -> None:
        if len(args) != len(names):
            raise TypeError(f"got {len(args)} arguments; pass {', '.join(names)}")

    def _new_outputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        definition = self._definition
        shapes = definition.get_output_shapes(definition.get_axes_values_from_inputs(inputs))
        device = next((value.device for value in inputs if torch.is_tensor(value)), None)
        new = torch.zeros if conventions(definition).zeroes_destinations else torch.empty
        return [
            new(shape or (), dtype=torch_dtype(spec.dtype), device=device)
            for shape, spec in zip(shapes, definition.outputs.values(), strict=True)
        ]

    def _find_style(
        self, inputs: Sequence[Any], like: Sequence[torch.Tensor] | None
    ) -> bool | None:
        """Try the function on copies. Destinations go first: a function that wants them and
        gets none may write its result over its last input. None if empty outputs leave it open.
        """
        destinations = self._new_outputs(inputs) if like is None else map(torch.empty_like, like)
        typed = [destination.contiguous() for destination in destinations]
        data = [bytes_of(tensor).fill_(POISONS[1]) for tensor in typed]
        try:
            result = self._function(*_copies(inputs), *typed)
        except Exception as with_destinations:  # noqa: BLE001 - the solution's own
            try:
                self._function(*_copies(inputs))
            except Exception as without:
                raise BuildError(
                    f"fails without destinations ({describe(without)}) and with them "
                    f"({describe(with_destinations)}); set spec.destination_passing_style"
                ) from without
            return False
        if result is not None and not any(map(len, data)):
            return None
        return result is None or any(bool((block != POISONS[1]).any()) for block in data)


def entry_function(
    runnable: Runnable,
    inputs: Sequence[Any],
    destinations: Sequence[torch.Tensor] | None = None,
    fill_inputs: Callable[[], None] = lambda: None,
) -> tuple[Callable[..., Any], bool]:
    """The solution's function, unwrapped, and whether it takes destinations.

    Where only a call can tell, the first use makes one, on copies of the filled inputs.
    """
    if runnable._takes_destinations is None:
        fill_inputs()
        runnable._takes_destinations = runnable._find_style(inputs, destinations)
    return runnable._function, runnable._takes_destinations is not False


def _copies(inputs: Sequence[Any]) -> list[Any]:
    return [copy_with_strides(value) if torch.is_tensor(value) else value for value in inputs]


def taking_inputs(function: _Function, definition: Definition) -> _Function:
    """A function of the inputs and any destinations. Most are that already, and stay unwrapped."""
    if hasattr(function, TAKES_INPUTS):
        return function
    if definition.arguments is not None:
        function = _with_arguments(function, definition)
    function = returning_outputs(function, definition)
    if definition.returns:
        function = _with_updates(function, definition, definition.returns)
    return _with_gradients(function, definition) if uses_autograd(definition) else function


def _with_arguments(function: _Function, definition: Definition) -> _Function:
    names = [*definition.inputs]
    parts = [arranger(text, names) for text in (definition.arguments or {}).values()]
    return lambda *values: function(*[part(values) for part in parts], *values[len(names) :])


def _with_updates(function: _Function, definition: Definition, names: list[str]) -> _Function:
    """An in-place input's new values may be returned, and are then copied in, within the call."""
    places = {name: place for place, name in enumerate(definition.inputs)}

    def call(*values: Any) -> Any:
        result = function(*values)
        returned = result if isinstance(result, tuple | list) else [result]
        if result is None or len(returned) != len(names):
            return result
        for name, new in zip(names, returned, strict=True):
            if name in places and new is not (old := values[places[name]]):
                if not torch.is_tensor(new) or (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise ReturnError(f'"{name}" must be returned as {old.dtype} {[*old.shape]}')
                old.copy_(new)
        return [new for name, new in zip(names, returned, strict=True) if name not in places]

    return call


def _with_gradients(function: _Function, definition: Definition) -> _Function:
    """Each call gets new leaves. On the same ones, `.grad` would add up from call to call."""
    specs = [*definition.inputs.values(), *definition.outputs.values()]

    def call(*values: Any) -> Any:
        leaves = [
            value.detach().requires_grad_(spec.requires_grad) if torch.is_tensor(value) else value
            for value, spec in zip(values, specs, strict=False)
        ]
        with torch.enable_grad():
            return function(*leaves)

    return call
