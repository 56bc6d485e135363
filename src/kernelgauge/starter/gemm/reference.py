import torch


def run(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    return (A.float() @ B.float().T).to(A.dtype)
