"""PyTorch's scaled product on a GPU that has FP8 tensor cores, and a plain one elsewhere."""

import torch

_HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def run(
    A: torch.Tensor, A_scale: torch.Tensor, B: torch.Tensor, B_scale: torch.Tensor
) -> torch.Tensor:
    if _HAS_FP8:
        return torch._scaled_mm(A, B.T, A_scale[:, None], B_scale[None], out_dtype=torch.bfloat16)
    return ((A.float() * A_scale[:, None]) @ B.float().T * B_scale).bfloat16()
