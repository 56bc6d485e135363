"""One program per sequence and query head, with a running softmax over blocks of pages."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def decode(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    kv_indptr: tl.tensor,
    kv_indices: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    row, columns = sequence * HEADS + head, tl.arange(0, WIDTH)
    query = tl.load(q + row * WIDTH + columns).to(tl.float32) * scale
    start, end = tl.load(kv_indptr + sequence), tl.load(kv_indptr + sequence + 1)
    peak, mass = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    total = tl.zeros((WIDTH,), tl.float32)
    while start < end:
        steps = start + tl.arange(0, BLOCK)
        inside = steps < end
        pages = tl.load(kv_indices + steps, inside, 0).to(tl.int64)
        at = (pages[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * WIDTH + columns[None, :]
        keys = tl.load(k_cache + at, inside[:, None], 0).to(tl.float32)
        values = tl.load(v_cache + at, inside[:, None], 0).to(tl.float32)
        scores = tl.where(inside, tl.sum(keys * query[None, :], 1), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp2(scores - higher), tl.exp2(peak - higher)
        mass = mass * decay + tl.sum(weights)
        total = total * decay + tl.sum(weights[:, None] * values, 0)
        peak = higher
        start += BLOCK
    tl.store(output + row * WIDTH + columns, total / tl.where(mass > 0, mass, 1))
    tl.store(lse + row, peak + tl.log2(mass))


def run(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    sm_scale: float,
    output: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    batch, heads, width = q.shape
    tensors = (q, k_cache, v_cache, kv_indptr, kv_indices, output, lse)
    decode[(batch, heads)](*tensors, sm_scale / math.log(2), heads, k_cache.shape[2], width, 64)
