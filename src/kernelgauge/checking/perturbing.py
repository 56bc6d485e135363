"""Modes that run a reference in float64, or as another right kernel might have computed it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelgauge.checking.dataflow import (
    EXACT,
    PRODUCTS,
    THRESHOLDS,
    UNFILLED,
    Dataflow,
    are_counts,
    is_wide_float,
    kink_in,
    narrows,
    quantises,
    tensors_in,
)
from kernelgauge.checking.default_rule import typical_rms

_PRODUCTS_WITH_BIAS = ("addmm", "baddbmm", "addmv")  # the bias is the first argument
_NARROWER = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class Nudging(Dataflow):
    """Moves computed values by `step`, up or down, just before they are rounded or compared."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self._step = step

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        decides = quantises(name, kwargs) or name in THRESHOLDS
        place = next((at for at, a in enumerate(args) if decides and self.is_computed(a)), None)
        if (kink := kink_in(name, args)) is not None and self.is_computed(args[kink]):
            return self._across_kink(name, func, args, kwargs, kink)
        if place is None:
            return func(*args, **kwargs)
        moved = values = args[place].double()
        if not torch.equal(values, values.round()):  # else it has been rounded already
            moved = values + self._step * (values.abs() + typical_rms(values[None]))
        if name == "_to_copy":  # a nudged 128 must not wrap round to -128
            dtype = kwargs["dtype"]
            bounds = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            moved = moved.clamp(float(bounds.min), float(bounds.max))
        if name in THRESHOLDS:
            other = args[1 - place] if len(args) > 1 else 0
            # A score equals its own maximum in any kernel, and the zero of a ReLU is zero.
            if self.is_computed(other) or (not torch.is_tensor(other) and other == 0):
                moved = moved.where(values != other, values)
        result = func(*args, **kwargs)
        settings = {key: value for key, value in kwargs.items() if key != "out"}
        operands = [*args[:place], moved, *args[place + 1 :]]
        return result.copy_(getattr(torch.ops.aten, name)(*operands, **settings))

    def _across_kink(
        self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], place: int
    ) -> Any:
        """Only values near a threshold are to change, so the nudge is as small as their error."""
        values = args[place]
        moved = values + self._step * typical_rms(values[None])
        operands = [*args[:place], moved, *args[place + 1 :]]
        nudged = getattr(torch.ops.aten, name)(*operands)
        result = func(*args, **kwargs)
        if name == "relu":  # its gradient follows its result
            nudged = nudged.where((nudged == 0) != (result == 0), result)
        return result.copy_(nudged)


class NudgingCasts(Dataflow):
    """Scales computed values by `1 + step` as they are rounded to 16 bits."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self._step = step

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if narrows(name, args, kwargs) and self.is_computed(args[0]):
            args = [args[0] * (1 + self._step), *args[1:]]
        return func(*args, **kwargs)


class TakingRunnersUp(Dataflow):
    """Where a top-k's last computed score is within `step` of the next, takes the next."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self._step = step

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        has_indices = name in ("argmax", "argmin") or (
            name in ("topk", "max", "min") and isinstance(result, tuple)
        )
        if not (has_indices and self.is_computed(args[0]) and args[0].dim()):
            return result
        if name != "topk" and are_counts(args[0]):  # the first of equal scores must win
            return result
        names = (parameter.name for parameter in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        dim = given.get("dim", -1 if name == "topk" else None)
        scores, dim = (args[0].flatten(), 0) if dim is None else (args[0], dim)
        values, indices = result if isinstance(result, tuple) else (None, result)
        if not 0 < given.get("k", 1) < scores.shape[dim]:
            return result
        shape = [*scores.shape]
        shape[dim] = given.get("k", 1)
        merits = scores.double() * (1 if given.get("largest", "min" not in name) else -1)
        chosen = self._with_runners_up(merits, indices.reshape(shape), dim)
        if values is not None:
            values.copy_(scores.gather(dim, chosen).view(values.shape))
        indices.copy_(chosen.view(indices.shape))
        return result

    def _with_runners_up(
        self, merits: torch.Tensor, chosen: torch.Tensor, dim: int
    ) -> torch.Tensor:
        last, place = merits.gather(dim, chosen).min(dim, keepdim=True)
        best_left, runner_up = merits.scatter(dim, chosen, -torch.inf).max(dim, keepdim=True)
        is_near = last - best_left <= self._step * (last.abs() + typical_rms(merits[None]))
        return chosen.scatter(dim, place, runner_up.where(is_near, chosen.gather(dim, place)))


class AddingNoise(Dataflow):
    """Gives the inputs and every computed value a random relative error of up to `size`."""

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()
        self._size, self._seed = size, seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self._peaks: list[torch.Tensor] = []

    @property
    def peak(self) -> float:
        """The largest value that a float16 kernel would hold in 16 bits, masks aside."""
        return max(map(float, self._peaks), default=0.0)

    def start_from(self, arguments: Mapping[str, Any]) -> None:
        super().start_from(arguments)
        for tensor in filter(is_wide_float, arguments.values()):
            self._disturb(tensor)

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name in UNFILLED or not self.depends(args):
            return result
        made = [tensor for tensor in tensors_in(result) if is_wide_float(tensor)]
        held = [tensor for tensor in made if tensor.dtype is torch.float16]
        if name in PRODUCTS:  # tensor cores take their operands in 16 bits
            held = [*made, *filter(is_wide_float, args)]
            # Negative values overflow too. But a bias may be an attention mask of -65504, and
            # counting that would leave every hard input without a verdict.
            unmasked = args[1:] if name in _PRODUCTS_WITH_BIAS else held
            held += [-t.amin() for t in filter(is_wide_float, unmasked) if t.numel()]
        self._peaks += [tensor.amax().nan_to_num(0, 0) for tensor in held if tensor.numel()]
        for tensor in () if name in EXACT else made:
            self._disturb(tensor)
        return result

    def _disturb(self, tensor: torch.Tensor) -> None:
        if tensor.layout is not torch.strided or 0 in tensor.stride():
            return
        if tensor.device not in self._generators:
            self._generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self._seed)
        factors = torch.empty_like(tensor, dtype=torch.float32)
        factors.uniform_(1 - self._size, 1 + self._size, generator=self._generators[tensor.device])
        tensor.mul_(factors)


class _KeepFloat64(TorchFunctionMode):
    """Overrides the reference's own casts, which would undo the wider inputs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS:
            return args[0].double()
        if func is torch.Tensor.view:  # its dtype reinterprets bits
            return func(*args, **kwargs)
        return func(*map(_wider, args), **{key: _wider(value) for key, value in kwargs.items()})


def _wider(argument: Any) -> Any:
    narrow = isinstance(argument, torch.dtype) and argument in _NARROWER
    return torch.float64 if narrow else argument


def run_in_float64(
    reference: Callable[..., Any], arguments: Sequence[Any]
) -> tuple[list[Any], Any]:
    """The copies of the arguments that it ran on, and what it returned."""
    copies = [
        argument.to(_wider(argument.dtype), copy=True) if torch.is_tensor(argument) else argument
        for argument in arguments
    ]
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _KeepFloat64():
            return copies, reference(*copies)
    finally:
        torch.set_default_dtype(default)
