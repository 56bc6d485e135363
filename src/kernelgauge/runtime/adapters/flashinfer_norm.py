"""FlashInfer's fused add RMSNorm, which updates two of its arguments."""

import functools
import inspect
from typing import Any

from kernelgauge.runtime.adapters.offers import FLOATS, Function, Patch, is_dense, offer
from kernelgauge.runtime.switch import MISS


def _add_norm(original: Function) -> Function:
    default_eps = inspect.signature(original).parameters["eps"].default

    def fused(
        input: Any = None,
        residual: Any = None,
        weight: Any = None,
        eps: Any = default_eps,
        enable_pdl: Any = None,
        *more: Any,
        **rest: Any,
    ) -> Any:
        args = (input, residual, weight)
        if more or rest or not (all(is_dense(t) for t in args) and isinstance(eps, float)):
            return MISS
        if input.dim() != 2 or input.dtype not in FLOATS:
            return MISS
        result = offer(("fused_add_rmsnorm", "flashinfer", input.dtype, input.shape[1], eps), args)
        if result is not MISS and result is not None:  # the public definition only returns the norm
            residual.add_(input)
            input.copy_(result)
        return result

    @functools.wraps(original)
    def fused_add_rmsnorm(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if fused(*args, **kwargs) is MISS else None

    return fused_add_rmsnorm


PATCHES = [
    Patch("flashinfer", f"{home}fused_add_rmsnorm", "fused_add_rmsnorm_", _add_norm)
    for home in ("", "norm.")
]
