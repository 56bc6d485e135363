"""One pass over both halves."""

import torch
import triton
import triton.language as tl


@triton.jit
def silu_and_mul(
    gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(y + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def run(gate_up: torch.Tensor, output: torch.Tensor) -> None:
    rows, width = output.shape
    silu_and_mul[(rows, triton.cdiv(width, 2048))](gate_up, output, width, 2048, num_warps=8)
