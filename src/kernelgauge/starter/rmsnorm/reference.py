import torch


def run(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = hidden_states.float()
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    return (x * scale * weight.float()).to(hidden_states.dtype)
