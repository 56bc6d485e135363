"""Runs a reference in float64, to learn how far its usual result is from the truth."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_NARROWER = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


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
