"""Captures each new kind of call that a process makes, and counts the calls of each kind."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgauge.formats import RandomInput
from kernelgauge.formats.definition import definition_hash
from kernelgauge.runtime.capturing.capture import Capture, capture
from kernelgauge.runtime.capturing.matching import compile_cases
from kernelgauge.runtime.capturing.objects import Uncapturable, arguments_of
from kernelgauge.runtime.capturing.size_one import at_size_one
from kernelgauge.runtime.switch import Args
from kernelgauge.torch_internals import is_capturing, is_transformed

_MOST_CAPTURES = 1024
_MOST_AT_ONE_SIZE = 8
"""For one module. More mean that an argument is new in each call, as a position is."""
_MOST_FAILURES = 8
_MOST_SAMPLED = 1 << 20
_LARGEST_SPREAD = 1e4
_USUAL_SPREAD = 0.1


@dataclass
class Calls:
    """Those of one capture at one size."""

    axes: dict[str, int]
    values: dict[str, Any]
    """The first call's inputs that are to be stored, or else how to draw ones like them."""
    count: int = 0
    unstored: int = 0

    def take(self) -> int:
        """How many there have been since the last time."""
        count, self.unstored = self.unstored, 0
        return count


@dataclass
class Kind:
    capture: Capture
    sizes: dict[Hashable, Calls | None] = field(default_factory=dict)
    """None where the replay has failed."""
    stored_as: str = ""
    at_size_one: list[tuple[Capture, dict[str, int]]] = field(default_factory=list)


class Target:
    """The calls of one module class or function."""

    def __init__(
        self, name: str, stored: Callable[[dict[str, Any]], list[str]], is_named: bool = False
    ) -> None:
        """`stored` names the inputs whose values are kept. `is_named` makes `name` the
        definition's, as for a function that `apply` decorates.
        """
        self.name, self._stored, self.is_named = name, stored, is_named
        self._replayed: dict[Hashable, dict[str, Any]] = {}
        """The values of each definition's first call at a size, whichever layer has made it."""
        self.kinds: list[Kind] = []
        self.failures = Counter[str]()
        """Calls that were not captured, by the reason."""
        self._match: Callable[..., Any] = lambda args, kwargs: None
        self._tries = Counter[Hashable]()
        self._failed: dict[Hashable, str] = {}

    def observe(
        self, function: Callable[..., Any], args: Args, kwargs: Mapping[str, Any]
    ) -> tuple[Capture, Calls] | str:
        """Count the call before it is made. Returns its capture, or why it has none."""
        arguments = arguments_of(args, kwargs)
        try:
            if is_transformed():
                raise Uncapturable("runs under a transform or mode of torch")
            index = self._match(args, kwargs)
            kind = self._add(function, arguments) if index is None else self.kinds[index]
            calls = self._calls(kind, arguments, is_replayed=index is None)
        except Uncapturable as reason:
            self.failures[str(reason)] += 1
            return str(reason)
        calls.count += 1
        calls.unstored += 1
        return kind.capture, calls

    def _add(self, function: Callable[..., Any], arguments: dict[Any, Any]) -> Kind:
        _require_values()
        shapes = tuple(
            v.shape for v in arguments.values() if torch.is_tensor(v) and not v.is_nested
        )
        module = arguments.get(0) if isinstance(arguments.get(0), torch.nn.Module) else None
        place = id(module), shapes
        if place in self._failed:
            raise Uncapturable(self._failed[place])
        if not self.kinds and len(self._failed) >= _MOST_FAILURES:
            raise Uncapturable(self.failures.most_common(1)[0][0])
        self._tries[place] += 1
        try:
            if self._tries[place] > _MOST_AT_ONE_SIZE or len(self.kinds) >= _MOST_CAPTURES:
                raise Uncapturable("has too many kinds of call, as when a number is new in each")
            orders = {path: o for kind in self.kinds for path, o in kind.capture.orders.items()}
            name = self.name if self.is_named else None
            made = capture(self.name, function, arguments, name, orders)
            kinds = [*self.kinds, Kind(made)]
            cases = [(k.capture.binding.checks, [f"return {at}"]) for at, k in enumerate(kinds)]
            match = compile_cases(cases, "None")
            keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
            if match([v for k, v in arguments.items() if k not in keywords], keywords) is None:
                raise Uncapturable("has a state that can't be recognised in another call")
        except Uncapturable as reason:
            self._failed[place] = str(reason)
            raise
        if not self.is_named:
            kinds[-1].at_size_one += at_size_one(self.name, function, arguments, made)
        self.kinds, self._match = kinds, match
        return kinds[-1]

    def _calls(self, kind: Kind, arguments: dict[Any, Any], is_replayed: bool) -> Calls:
        """The reference is replayed at each new size, so every workload has been."""
        definition, replay = kind.capture.definition, kind.capture.replay
        values = replay.inputs_in(arguments)
        size = tuple(getattr(value, "shape", value) for value in values)
        if size not in kind.sizes:
            if (key := (definition_hash(definition), size)) not in self._replayed:
                _require_values()
                kind.sizes[size] = None
                if not is_replayed:
                    replay.check(definition, arguments)
                inputs = dict(zip(definition.inputs, values, strict=True))
                stored = self._stored(inputs)
                self._replayed[key] = {n: _kept(v, n in stored) for n, v in inputs.items()}
            axes = definition.get_axes_values_from_inputs(values)
            kind.sizes[size] = Calls(axes, self._replayed[key])
        if (calls := kind.sizes[size]) is None:
            raise Uncapturable("differs from its reference at some sizes")
        return calls


def _require_values() -> None:
    if is_capturing():
        raise Uncapturable("is first called within a CUDA graph's capture; warm it up before")


def _kept(value: Any, is_stored: bool) -> Any:
    """Standard normal weights would overflow most layers, and half of a variance be negative."""
    if not torch.is_tensor(value):
        return value
    value = value.detach()
    if not is_stored:
        if not (value.is_floating_point() and value.itemsize > 1 and value.numel()):
            return RandomInput()
        sample = value.reshape(-1)[:_MOST_SAMPLED].float()
        spread, mean = map(float, torch.std_mean(sample, correction=0))
        if math.isfinite(spread) and max(spread, abs(mean)) < _LARGEST_SPREAD:  # else it is a mask
            spread = spread or _USUAL_SPREAD * (abs(mean) or 1)
            spread = min(spread, mean / 8) if bool(sample.min() > 0) else spread
            offset = mean if abs(mean) > spread / 4 else 0
            return RandomInput(scale=float(f"{spread:.2g}"), offset=float(f"{offset:.2g}"))
    return value.to("cpu", copy=True, memory_format=torch.contiguous_format)
