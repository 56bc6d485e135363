"""Wrong: takes the mean over the start of each row only, so all its values look plausible."""

import torch


def run(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = hidden_states.float()
    first_block = x[:, :256]  # as when a kernel's loop over blocks is forgotten
    scale = torch.rsqrt(first_block.square().mean(-1, keepdim=True) + 1e-5)
    return (x * scale * weight.float()).to(hidden_states.dtype)
