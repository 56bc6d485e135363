"""Why tensors of the tested shapes and dtypes may still get no kernel."""

from collections.abc import Sequence

import torch

from kernelgauge.runtime.torch_modes import has_tangents, is_autocast, is_transformed

ALIGNMENT = 16
"""Of every tensor's address. Kernels were checked on aligned ones, and vector loads need it."""


def passing_refusal(tensors: Sequence[torch.Tensor]) -> str | None:
    """What a guard does not see, so the same tensors may pass the next time."""
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if wanted or has_tangents():
        return "needs gradients"
    if is_transformed():
        return "under a torch transform or mode"
    if any(t.layout is not torch.strided or t.is_nested or t.is_meta for t in tensors):
        return "not a dense tensor"
    if any(tensor.data_ptr() % ALIGNMENT for tensor in tensors):
        return "not aligned"
    return None


def lasting_refusal(tensors: Sequence[torch.Tensor]) -> str | None:
    """What a guard sees, so the fast path can remember it."""
    if len({tensor.device for tensor in tensors}) != 1:
        return "not on one device"
    if not all(tensor.is_contiguous() and not tensor.is_neg() for tensor in tensors):
        return "not contiguous"
    return "under autocast" if is_autocast(tensors[0].device) else None
