"""Verdicts on CUDA-L1's solutions that compile nothing, timed beside KernelBench's evaluator.

    python benchmarks/cuda_l1.py h100_xsm.json KERNELBENCH [--count 30] [--seed 0]

Kernelgauge runs with empty caches, and then again. Exits 1 unless its second run takes under a
fifth of the peer's time.
"""

import argparse
import contextlib
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from audit import entries_in
from kernelbench_peer import peer_outcome
from leaderboard import write_pair
from sweeping import sweep
from targets import report, table

COMPILES = re.compile(r"cpp_extension|triton|cupy|torch\.compile|jit\.(script|trace)")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the caches and the results")
    arguments = parser.parse_args()
    plain = [e for e in entries_in(arguments.solutions).items() if not COMPILES.search(e[1][1])]
    sample, rows = dict(sorted(random.Random(arguments.seed).sample(plain, arguments.count))), []
    with contextlib.ExitStack() as stack:
        scratch = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for state in ("cold", "warm"):
            for name, pair in sample.items():
                write_pair(scratch / state, name, *pair)
            ours = sweep(None, scratch / state, scratch)
            rows.append((f"Kernelgauge, {state}", ours.whole_s, len(ours.traces), ours.passed))
            stages = ", ".join(f"{stage} {s:.1f} s" for stage, s in ours.stages_s.items())
            print(f"{state}: {ours.whole_s:.1f} s; {stages}", flush=True)
    reasons = {trace.solution: trace.evaluation.kernelgauge.reason for trace in ours.traces}
    started, passed = time.perf_counter(), 0
    for name, pair in sample.items():
        passed += (outcome := peer_outcome(arguments.peer, *pair)) == "passed"
        verdict = reasons.get(name, "skipped") or "passed"
        peer_s = time.perf_counter() - started
        print(f"{peer_s:.0f} s, {name}: {verdict}; peer {outcome}", flush=True)
    rows.append(("KernelBench", peer_s, len(sample), passed))
    table(["", "seconds", "verdicts", "passed"], [(n, f"{s:.1f}", *rest) for n, s, *rest in rows])
    return report(
        {
            "both evaluators ran": bool(passed) and len(ours.traces) == len(sample),
            f"5 times as fast ({peer_s / ours.whole_s:.1f})": peer_s > 5 * ours.whole_s,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
