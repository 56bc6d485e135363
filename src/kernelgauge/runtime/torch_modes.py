"""What torch is doing around a call, where that would be lost on a kernel or a tracer."""

import torch
from torch.autograd import forward_ad


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Something is watching or rewriting torch's operators, and would not see a kernel."""
    watched = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    return bool(watched or torch._C._are_functorch_transforms_active())


def is_autocast(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
