"""One program per row; the sum never goes to memory."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_rmsnorm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5)
    tl.store(y + at, row * scale * tl.load(weight + columns).to(tl.float32))


def run(
    hidden_states: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, output: torch.Tensor
) -> None:
    rows, width = hidden_states.shape
    add_rmsnorm[(rows,)](hidden_states, residual, weight, output, width, num_warps=8)
