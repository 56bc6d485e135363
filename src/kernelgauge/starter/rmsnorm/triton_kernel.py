"""One program per row, which it reads once."""

import torch
import triton
import triton.language as tl


@triton.jit
def rmsnorm(x: tl.tensor, weight: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-5)
    tl.store(y + at, row * scale * tl.load(weight + columns).to(tl.float32))


def run(hidden_states: torch.Tensor, weight: torch.Tensor, output: torch.Tensor) -> None:
    rows, width = hidden_states.shape
    rmsnorm[(rows,)](hidden_states, weight, output, width, num_warps=8)
