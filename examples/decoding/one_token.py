"""Linear layers and a gated MLP for a single token, where only reading the weights takes time.

Each program reads a few whole rows of a weight. More tokens than one go to torch.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

TILES = [(1, 4096, 8), (2, 2048, 4), (2, 2048, 8), (4, 512, 4), (4, 1024, 4), (4, 2048, 8)]
TILES += [(8, 512, 4), (8, 1024, 8), (16, 256, 4), (16, 512, 8)]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps)
    for rows, columns, warps in (TILES if torch.cuda.is_available() else [(32, 64, 4)])
]


@triton.autotune(CONFIGS, key=["N", "K", "HAS_GATE"])
@triton.jit
def product(
    x,
    weight,
    gate,
    bias,
    y,
    N: tl.constexpr,
    K: tl.constexpr,
    HAS_GATE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    starts = tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    gate_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, K, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        inside = columns < K
        values = tl.load(x + columns, inside, 0.0).to(tl.float32)
        tile = tl.load(weight + starts + columns, inside, 0.0, eviction_policy="evict_first")
        sums += tile.to(tl.float32) * values
        if HAS_GATE:
            tile = tl.load(gate + starts + columns, inside, 0.0, eviction_policy="evict_first")
            gate_sums += tile.to(tl.float32) * values
    total = tl.sum(sums, 1)
    if HAS_GATE:
        gated = tl.sum(gate_sums, 1)
        total *= gated * tl.sigmoid(gated)
    if HAS_BIAS:
        total += tl.load(bias + rows, rows < N, 0.0).to(tl.float32)
    tl.store(y + rows, total, rows < N)


def launch(x, weight, gate=None, bias=None):
    height, width = weight.shape
    y = x.new_empty((*x.shape[:-1], height))
    others = [weight if tensor is None else tensor for tensor in (gate, bias)]
    flags = gate is not None, bias is not None
    product[lambda tile: (triton.cdiv(height, tile["ROWS"]),)](
        x, weight, *others, y, height, width, *flags
    )
    return y


def is_one_token(x):
    return x.numel() == x.shape[-1]


def linear(input, weight):
    return launch(input, weight) if is_one_token(input) else F.linear(input, weight)


def linear_with_bias(input, weight, bias):
    return (
        launch(input, weight, bias=bias) if is_one_token(input) else F.linear(input, weight, bias)
    )


def gated_mlp(x, gate_proj_weight, up_proj_weight, down_proj_weight):
    if is_one_token(x):
        return launch(launch(x, up_proj_weight, gate=gate_proj_weight), down_proj_weight)
    gate, up = F.linear(x, gate_proj_weight), F.linear(x, up_proj_weight)
    return F.linear(F.silu(gate) * up, down_proj_weight)
