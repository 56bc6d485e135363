"""PyTorch's own rms_norm."""

import torch


def run(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(hidden_states, weight.shape, weight, eps=1e-5)
