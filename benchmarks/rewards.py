"""A reward server's verdicts per second in the sandbox, beside KernelBench's evaluator.

    python benchmarks/rewards.py LEADERBOARD --peer KERNELBENCH

32 clients send 200 different Triton solutions of 20 of the leaderboard's problems to a server whose
caches are empty. The peer evaluates a sample of them, with a new process for each as its own
scripts have. Exits 1 if a target is missed.
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelbench_peer import peer_outcome
from served import Served
from targets import report, table

CLIENTS = 32
START = "import torch\nimport triton\nimport triton.language as tl\n"
MODEL = """
class ModelNew(torch.nn.Module):
    def __init__(self, *arguments):
        super().__init__()

    def forward(self, {arguments}):
        y = torch.empty_like(x)
        kernel[({grid},)]({arguments}, y, x.numel(), x.shape[-1], {block}, num_warps={warps})
        return y
"""
ELEMENTWISE = """
@triton.jit
def kernel({arguments}, y, n, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at, at < n)
    tl.store(y + at, {formula}, at < n)
"""
# The reduction over a row keeps its largest value, and the sum of a term.
BY_ROW = """
@triton.jit
def kernel(x, y, n, width, BLOCK: tl.constexpr):
    row, top, total = tl.program_id(0) * width, -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        top = tl.maximum(top, tl.max(tl.load(x + row + start + tl.arange(0, BLOCK))))
    for start in range(0, width, BLOCK):
        v = tl.load(x + row + start + tl.arange(0, BLOCK))
        total += tl.sum({term})
    for start in range(0, width, BLOCK):
        v = tl.load(x + row + start + tl.arange(0, BLOCK))
        tl.store(y + row + start + tl.arange(0, BLOCK), {formula})
"""
SCAN = """
@triton.jit
def kernel(x, y, n, width, BLOCK: tl.constexpr):
    row, total = tl.program_id(0) * width, 0.0
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        v = tl.load(x + row + at, at < width, 0.0)
        tl.store(y + row + at, total + tl.cumsum(v, 0), at < width)
        total += tl.sum(v)
"""
# By the number of a level 1 problem.
FORMULAS = {
    12: "v * tl.load(diagonal + at // width, at < n)",
    19: "tl.maximum(v, 0)",
    20: "tl.where(v > 0, v, 0.01 * v)",
    21: "tl.sigmoid(v)",
    22: "2 * tl.sigmoid(2 * v) - 1",
    25: "v * tl.sigmoid(v)",
    26: "0.5 * v * (1 + tl.erf(v * 0.70710678))",
    27: "1.05070099 * tl.where(v > 0, v, 1.67326324 * (tl.exp(v) - 1))",
    28: "tl.clamp(v / 6 + 0.5, 0, 1)",
    29: "tl.where(v > 20, v, tl.log(1 + tl.exp(v)))",
    30: "v / (1 + tl.abs(v))",
    31: "tl.where(v > 0, v, tl.exp(v) - 1)",
    32: "tl.clamp(v, -1, 1)",
    88: "v * tl.sigmoid(1.59576912 * (v + 0.044715 * v * v * v))",
    5: "v * scale",
}
ARGUMENTS = {12: "diagonal, x", 5: "x, scale"}
ROW_FORMULAS = {
    23: ("tl.exp(v - top)", "tl.exp(v - top) / total"),
    24: ("tl.exp(v - top)", "v - top - tl.log(total)"),
    38: ("tl.abs(v)", "v / total"),
    39: ("v * v", "v / tl.sqrt(total)"),
}
CUMULATIVE_SUM = 89


def candidates_in(checkout):
    """Each problem's source with each of its solutions', in a seeded order."""
    found = []
    for number in (*FORMULAS, *ROW_FORMULAS, CUMULATIVE_SUM):
        arguments, grid, kernel = ARGUMENTS.get(number, "x"), "len(x)", SCAN
        if number in FORMULAS:
            kernel = ELEMENTWISE.format(arguments=arguments, formula=FORMULAS[number])
            grid = "triton.cdiv(x.numel(), {})"
        elif number in ROW_FORMULAS:
            kernel = BY_ROW.format(term=ROW_FORMULAS[number][0], formula=ROW_FORMULAS[number][1])
        problem = (checkout / f"docs/assets/problems/l1_p{number}.py").read_text()
        for block, warps in itertools.product((256, 512, 1024, 2048, 4096), (4, 8)):
            sizes = {"grid": grid.format(block), "block": block, "warps": warps}
            found.append((problem, START + kernel + MODEL.format(arguments=arguments, **sizes)))
    return random.Random(0).sample(found, len(found))


def by_our_server(candidates, scratch):
    def outcome(number):
        problem, kernel = candidates[number]
        body = {"task_id": str(number), "reference_code": problem, "kernel_code": kernel}
        answer = server.http.post("/evaluate", json=body | {"backend": "triton"})
        result = answer.raise_for_status().json()
        return "passed" if result["correctness"] else result["error_message"]

    os.environ["KERNELGAUGE_CACHE_PATH"] = str(scratch / "ours")
    with (
        Served(None, scratch / "tasks", "--sandbox") as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        started = time.perf_counter()
        outcomes = Counter(clients.map(outcome, range(len(candidates))))
        return time.perf_counter() - started, outcomes


def by_the_peer(checkout, candidates, scratch):
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "peer")
    peer_outcome(checkout, *candidates[0], backend="triton")  # builds Triton's driver
    started = time.perf_counter()
    outcomes = Counter(peer_outcome(checkout, *each, backend="triton") for each in candidates[1:])
    return time.perf_counter() - started, outcomes


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("leaderboard", type=Path)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--solutions", type=int, default=200)
    parser.add_argument("--peer-solutions", type=int, default=6)
    arguments = parser.parse_args()
    candidates = candidates_in(arguments.leaderboard)[: arguments.solutions]
    with tempfile.TemporaryDirectory() as scratch:
        runs = {"Kernelgauge": by_our_server(candidates, Path(scratch))}
        print(runs, flush=True)
        if arguments.peer:
            sample = candidates[: arguments.peer_solutions + 1]
            runs["KernelBench"] = by_the_peer(arguments.peer, sample, Path(scratch))
    rates = {name: outcomes.total() / spent_s for name, (spent_s, outcomes) in runs.items()}
    rows = [(n, f"{s:.1f}", f"{rates[n]:.2f}", dict(outcomes)) for n, (s, outcomes) in runs.items()]
    table(["", "seconds", "verdicts per second", "verdicts"], rows)
    targets = {"all pass": runs["Kernelgauge"][1]["passed"] == len(candidates)}
    if arguments.peer:
        ratio = rates["Kernelgauge"] / rates["KernelBench"]
        targets[f"5 times the peer's rate ({ratio:.1f})"] = ratio >= 5
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
