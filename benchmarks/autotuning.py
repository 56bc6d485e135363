"""Whether Triton's autotuner chooses as well with Kernelgauge's timer as with its own.

    python benchmarks/autotuning.py SWEEP [SHARE_OF_WORKLOADS]

Each autotuning solution is evaluated as it is, and again with `do_bench` named in its decorator.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from sweeping import copy, sweep
from targets import report

PLAIN = "triton.autotune("
NAMED = "triton.autotune(do_bench=__import__('triton.testing').testing.do_bench, "


def autotuning_only(folder, decorator):
    for path in folder.glob("solutions/**/*.json"):
        text = path.read_text()
        path.unlink()
        if PLAIN in text:
            path.write_text(json.dumps(json.loads(text.replace(PLAIN, decorator))))
    return folder


def main():
    dataset, share = Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 0.25
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = (
            sweep(None, autotuning_only(copy(dataset, Path(scratch, name), share), text), scratch)
            for name, text in (("ours", PLAIN), ("theirs", NAMED))
        )
    own_ms, their_ms = (
        {(t.solution, t.workload.uuid): t.evaluation.performance.latency_ms for t in run.traces}
        for run in (ours, theirs)
    )
    ratios = sorted(own_ms[key] / their_ms[key] for key in own_ms)
    mean = statistics.geometric_mean(ratios)
    print(f"{len(ratios)} evaluations; time of our choice over do_bench's: {mean:.3f} in the mean")
    print(" ".join(f"{ratio:.2f}" for ratio in ratios))
    own_s, their_s = (run.stages_s["first call"] for run in (ours, theirs))
    print(f"first calls: {own_s:.1f} s, and {their_s:.1f} s with do_bench")
    return report({"our choices are at most 1% slower in the mean": mean <= 1.01})


if __name__ == "__main__":
    sys.exit(main())
