"""`torch.nn.functional.linear` and `rms_norm`."""

import functools
import pkgutil
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from kernelgauge.runtime.adapters.base import Function, Patch, try_dispatch_rows, why_not_dense
from kernelgauge.runtime.adapters.left_alone import leave
from kernelgauge.runtime.switch import MISS, switch, without_adapters
from kernelgauge.torch_internals import script_like


class _PatchedFunction:
    """Replaces a torch function, and compares and hashes equal to it.

    Tensor subclasses look functions up in tables made before the patch, and would not find a plain
    wrapper there. Those that compare by `is` see this object, so it is passed to them.
    """

    def __init__(self, original: Function, dispatch: Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._dispatch = original, dispatch
        script_like(original, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = MISS if switch.off else self._dispatch(*args, **kwargs)
        if result is not MISS:
            return result
        values = (*args, *kwargs.values())
        if has_torch_function(values) and not torch.compiler.is_compiling():
            # The subclass or mode may call this again, and the call has been counted.
            return without_adapters(lambda: handle_torch_function(self, values, *args, **kwargs))
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._original is (other._original if isinstance(other, _PatchedFunction) else other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"torch.nn.functional:{self._original.__name__}",)


def _linear(
    input: Any = None, weight: Any = None, bias: Any = None, *more: Any, **rest: Any
) -> Any:
    if more or rest:
        return leave("gemm", "torch", "an unknown option")
    if reason := "a bias" if bias is not None else why_not_dense(input, weight):
        return leave("gemm", "torch", reason)
    if weight.dim() != 2:
        return leave("gemm", "torch", "another shape")
    height, width = weight.shape
    return try_dispatch_rows(("gemm", "torch", input.dtype, height, width), width, input, weight)


def _rms_norm(
    input: Any = None,
    normalized_shape: Any = None,
    weight: Any = None,
    eps: Any = None,
    *more: Any,
    **rest: Any,
) -> Any:
    if more or rest:
        return leave("rmsnorm", "torch", "an unknown option")
    if reason := "no weight" if weight is None else why_not_dense(weight):
        return leave("rmsnorm", "torch", reason)
    if not isinstance(normalized_shape, (tuple, list)) or (*normalized_shape,) != weight.shape:
        return leave("rmsnorm", "torch", "another shape")
    return try_dispatch_rmsnorm("torch", input, weight, eps)


def try_dispatch_rmsnorm(caller: str, x: Any, weight: Any, eps: Any) -> Any:
    """A default `eps` is not dispatched: torch's releases differ on its value."""
    if reason := why_not_dense(x, weight) if isinstance(eps, float) else "no eps":
        return leave("rmsnorm", caller, reason)
    if weight.dim() != 1:
        return leave("rmsnorm", caller, "another shape")
    width = weight.shape[0]
    return try_dispatch_rows(("rmsnorm", caller, x.dtype, width, eps), width, x, weight)


PATCHES = [
    Patch("torch", "nn.functional.linear", "gemm_", lambda f: _PatchedFunction(f, _linear)),
    Patch("torch", "nn.functional.rms_norm", "rmsnorm_", lambda f: _PatchedFunction(f, _rms_norm)),
]
