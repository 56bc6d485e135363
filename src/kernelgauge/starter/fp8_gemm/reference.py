import torch


def run(
    A: torch.Tensor, A_scale: torch.Tensor, B: torch.Tensor, B_scale: torch.Tensor
) -> torch.Tensor:
    return ((A.float() @ B.float().T) * A_scale[:, None] * B_scale).bfloat16()
