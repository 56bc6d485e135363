"""Checks on the state of torch that a model asks for, such as whether autograd is on."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelgauge.runtime.capturing.names import member

_MODES = [
    *("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"),
    *("are_deterministic_algorithms_enabled", "get_float32_matmul_precision"),
]
_OWN_MODES = ["compiler.is_compiling", "jit.is_tracing"]
"""A library computes the same on both sides of these."""
_GROUP = ["distributed.is_initialized", "distributed.get_rank", "distributed.get_world_size"]


def mode_checks(function: Any, own: bool) -> Iterator[str]:
    """For a call that uses this function, in the program's `own` code or in a library's."""
    asked = [name for name in _MODES + _OWN_MODES * own if function is member(torch, name)]
    if any(function is member(torch, name) for name in _GROUP):
        asked = _GROUP if torch.distributed.is_initialized() else _GROUP[:1]
    return (f"torch.{name}() == {member(torch, name)()!r}" for name in asked)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None if autocast is off for this kind of device."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast_check(device: torch.device) -> str:
    is_on = f"torch.is_autocast_enabled({device.type!r})"
    if (dtype := autocast_dtype(device)) is None:
        return f"not {is_on}"
    return f"{is_on} and torch.get_autocast_dtype({device.type!r}) is {dtype}"
