"""Tiles on the FP8 tensor cores, scaled once at the end."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M"])
def fp8_gemm(
    a: tl.tensor,
    a_scale: tl.tensor,
    b: tl.tensor,
    b_scale: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = rows < M
    total = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for start in range(0, K, BLOCK):
        depth = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows[:, None] * K + depth[None, :], mask=inside[:, None], other=0.0)
        right = tl.load(b + columns[None, :] * K + depth[:, None])
        total = tl.dot(left, right, total)
    total *= tl.load(a_scale + rows, mask=inside)[:, None] * tl.load(b_scale + columns)[None, :]
    tl.store(c + rows[:, None] * N + columns[None, :], total, mask=inside[:, None])


def run(
    A: torch.Tensor, A_scale: torch.Tensor, B: torch.Tensor, B_scale: torch.Tensor, C: torch.Tensor
) -> None:
    (M, K), N = A.shape, len(B)
    grid = (triton.cdiv(M, 128), N // 128)
    fp8_gemm[grid](A, A_scale, B, B_scale, C, M, N, K, BLOCK=128, num_warps=8)
