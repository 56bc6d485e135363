"""Makes a generator that was written for one fixed seed give new values for each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_UNFILLED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
_POISON = 0xFF  # NaN in a float, and -1 in an integer


class Unseeded(TorchFunctionMode):
    """Draws come from torch's global generator, which the judge seeds, and not from the code's own.

    Passing the code another seed would not do: it may use its seed as a number, such as a mean.
    What it leaves unfilled, as a buffer for the output, is poisoned. That memory might otherwise
    hold an earlier call's answer, or the zeros that a faulty kernel counts on.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **{key: v for key, v in (kwargs or {}).items() if key != "generator"})
        if func in _UNFILLED and made.numel():
            made.untyped_storage().fill_(1 if made.dtype is torch.bool else _POISON)
        return made
