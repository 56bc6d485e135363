"""`torch.compile` of a reference. The baseline's solution imports this, in its own process."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.formats.record import Precision
from kernelgauge.torch_internals import compile_every_shape, map_tensors

_NARROW = {"fp16": torch.float16, "bf16": torch.bfloat16}


def compiled(
    function: Callable[..., Any], precision: Precision | None, widens: bool
) -> Callable[..., Any]:
    """With `widens`, what autocast leaves in 16 bits goes back to float32."""
    compile_every_shape()
    if precision:
        torch.set_float32_matmul_precision("high")
    narrow = _NARROW.get(precision or "")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, narrow):
            result = function(*args, **kwargs)
        return map_tensors(lambda t: t.float() if widens and t.dtype == narrow else t, result)

    made = torch.compile(under_autocast if narrow else function, dynamic=False)
    return functools.wraps(function)(lambda *args, **kwargs: made(*args, **kwargs))
