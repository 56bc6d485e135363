"""Packed FP4 (e2m1): two values in a byte, the even one in its low half."""

import torch

_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN = 8


def unpack(data: torch.Tensor) -> torch.Tensor:
    """From bytes to float32, with the last axis twice as long."""
    values = torch.tensor([*_SIZES, *(-size for size in _SIZES)], device=data.device)
    return values[torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).int()]


def pack(values: torch.Tensor) -> torch.Tensor:
    """The nearest FP4 values as bytes, with the last axis half as long."""
    sizes = torch.tensor(_SIZES, device=values.device)
    codes = torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) / 2) + _SIGN * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
