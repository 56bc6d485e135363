"""An add, then PyTorch's own rms_norm."""

import torch


def run(hidden_states: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(hidden_states + residual, weight.shape, weight, eps=1e-5)
