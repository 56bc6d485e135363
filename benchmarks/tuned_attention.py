"""For first_verdict.py: a kernel that is slow to compile, in 12 configurations, and reads a table
before it launches. It is causal attention over sequences of different lengths.
"""

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"ROWS": rows, "KEYS": keys}, num_warps=warps, num_stages=stages)
    for rows, keys, warps in ((64, 64, 4), (128, 32, 4), (128, 64, 8), (64, 128, 8))
    for stages in (1, 2, 3)
]


@triton.autotune(CONFIGS, key=[])
@triton.jit
def attend(q, k, v, out, indptr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr):
    start, end = tl.load(indptr + tl.program_id(1)), tl.load(indptr + tl.program_id(1) + 1)
    rows = start + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, DIM)[None, :]
    queries = tl.load(q + rows * DIM + columns, rows < end, 0.0) * DIM**-0.5
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    summed = tl.zeros((ROWS, DIM), tl.float32)
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        keys = tl.load(k + at[:, None] * DIM + columns, at[:, None] < end, 0.0)
        values = tl.load(v + at[:, None] * DIM + columns, at[:, None] < end, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = tl.where(at[None, :] <= rows, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        summed = summed * decay[:, None] + tl.dot(weights, values, input_precision="ieee")
        peak, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(out + rows * DIM + columns, summed / total[:, None], rows < end)


def run(q, k, v, qo_indptr):
    out, longest = torch.empty_like(q), qo_indptr.diff().max().item()
    grid = lambda meta: (triton.cdiv(longest, meta["ROWS"]), len(qo_indptr) - 1)  # noqa: E731
    attend[grid](q, k, v, out, qo_indptr, q.shape[1])
    return out
