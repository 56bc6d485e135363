"""A definition's tensors are contiguous, and a model's need not be, as under `channels_last`.

So a definition has each tensor's axes in the order in which they lie in memory, and its reference
permutes them. Nothing is copied for a kernel, and the reference is timed in the model's layout.
"""

from collections.abc import Sequence
from typing import Any

import torch

Order = tuple[int, ...]
"""A tensor's axes, from the outermost in memory. Empty if that is their own order."""


def order_of(value: torch.Tensor, earlier: Order = ()) -> Order:
    """With an axis of size 1, several orders fit. That of an `earlier` call is then kept."""
    if earlier and len(earlier) == value.dim() and value.permute(earlier).is_contiguous():
        return earlier
    if value.is_contiguous() or 0 in value.stride():
        return ()
    order = sorted(range(value.dim()), key=lambda axis: -value.stride()[axis])
    long = [axis for axis in order if value.shape[axis] > 1]
    return () if long == sorted(long) else (*order,)


def inverse(order: Order) -> Order:
    return (*map(order.index, range(len(order))),)


def in_memory(values: Sequence[Any], orders: Sequence[Order]) -> list[Any]:
    return [v.permute(order) if order else v for v, order in zip(values, orders, strict=True)]


def permuting(source: str, order: Order) -> str:
    return f"{source}.permute{order}" if order else source
