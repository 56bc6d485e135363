"""`torch.nn.functional.linear` and `rms_norm`."""

import functools
import pkgutil
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from kernelgauge.runtime.adapters.base import (
    Function,
    Patch,
    is_plain_tensor,
    try_cached,
    try_dispatch_rows,
    why_not_plain,
)
from kernelgauge.runtime.adapters.left_alone import leave
from kernelgauge.runtime.switch import MISS, UNCACHED, switch, without_adapters
from kernelgauge.torch_internals import script_like

_SEQUENCES = (tuple, list)


class _PatchedFunction:
    """Replaces a torch function, and compares and hashes equal to it.

    Tensor subclasses look functions up in tables made before the patch, and would not find a plain
    wrapper there. Those that compare by `is` see this object, so it is passed to them.
    """

    __call__: Function

    def __init__(self, original: Function) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        script_like(original, self)

    def _fall_back(self, *args: Any, **kwargs: Any) -> Any:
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


class _Linear(_PatchedFunction):
    def __call__(self, input: Any, weight: Any, bias: Any = None, *more: Any, **rest: Any) -> Any:
        if switch.off:
            result = MISS
        elif bias is not None or more or rest:
            result = leave("gemm", "torch", "an unknown option" if bias is None else "a bias")
        elif (result := try_cached("gemm", input, weight)) is UNCACHED:
            result = _try_dispatch_gemm(input, weight)
        return self._fall_back(input, weight, bias, *more, **rest) if result is MISS else result


def _try_dispatch_gemm(x: Any, weight: Any) -> Any:
    if not is_plain_tensor(weight):
        return leave("gemm", "torch", why_not_plain(weight))
    if weight.ndim != 2:
        return leave("gemm", "torch", "another shape")
    height, width = weight.shape
    operator = ("gemm", "torch", weight.dtype, height, width)
    return try_dispatch_rows("gemm", operator, width, x, weight)


class _RMSNorm(_PatchedFunction):
    def __call__(
        self,
        input: Any,
        normalized_shape: Any,
        weight: Any = None,
        eps: Any = None,
        *more: Any,
        **rest: Any,
    ) -> Any:
        if more or rest:
            result = leave("rmsnorm", "torch", "an unknown option")
        elif not isinstance(normalized_shape, _SEQUENCES) or len(normalized_shape) != 1:
            result = leave("rmsnorm", "torch", "another shape")
        else:
            result = try_dispatch_rmsnorm("torch", input, weight, eps, normalized_shape[0])
        if result is MISS:
            return self._fall_back(input, normalized_shape, weight, eps, *more, **rest)
        return result


def try_dispatch_rmsnorm(caller: str, x: Any, weight: Any, eps: Any, width: Any = None) -> Any:
    """A default `eps` is not dispatched: torch's releases differ on its value."""
    cache_key = ("rmsnorm", caller, eps, width)
    if isinstance(eps, float) and (result := try_cached(cache_key, x, weight)) is not UNCACHED:
        return result
    if not is_plain_tensor(weight):
        return leave("rmsnorm", caller, "no weight" if weight is None else why_not_plain(weight))
    if not isinstance(eps, float):
        return leave("rmsnorm", caller, "no eps")
    if weight.ndim != 1 or (width is not None and width != weight.shape[0]):
        return leave("rmsnorm", caller, "another shape")
    width = width if type(width) is int else weight.shape[0]
    operator = ("rmsnorm", caller, weight.dtype, width, eps)
    return try_dispatch_rows(cache_key, operator, width, x, weight)


PATCHES = [
    Patch("torch", "nn.functional.linear", "gemm_", _Linear),
    Patch("torch", "nn.functional.rms_norm", "rmsnorm_", _RMSNorm),
]
