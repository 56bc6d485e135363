"""A plain tiled product, with narrower tiles for few rows."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["M"])
def gemm(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    depth = tl.arange(0, TILE_K)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        left = tl.load(a + rows * K + start + depth[None, :], rows < M, 0)
        right = tl.load(b + columns * K + start + depth[:, None])
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total, rows < M)


def run(A: torch.Tensor, B: torch.Tensor, C: torch.Tensor) -> None:
    (M, K), N = A.shape, len(B)
    tile_m, tile_n, tile_k = (16, 32, 256) if M <= 64 else (128, 128, 64)
    grid = (triton.cdiv(M, tile_m), N // tile_n)
    gemm[grid](A, B, C, M, N, K, tile_m, tile_n, tile_k, num_stages=3)
