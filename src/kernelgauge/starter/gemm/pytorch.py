"""The library's matrix product: cuBLAS on a GPU."""

import torch


def run(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(A, B)
