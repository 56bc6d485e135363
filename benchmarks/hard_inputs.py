"""What hard inputs add to the time of the public sweep.

    python benchmarks/hard_inputs.py SWEEP --sample 0.5

A first run fills the compilers' caches, which would otherwise hide the difference. Exits with 1 if
a kernel fails, or if the whole command takes over 40% longer with hard inputs than without.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean

from sweeping import copy, sweep
from targets import report, table

from kernelgauge import BenchmarkConfig, TraceSet
from kernelgauge.evaluating.plan import select

MOST_ADDED = 0.4
RUNS = {"cold, with": [], "warm, without": ["--no-hard-inputs"], "warm, with": []}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--sample", type=float, default=1.0, help="the share of the workloads")
    arguments, runs = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, flags) in enumerate(RUNS.items()):
            folder = copy(arguments.dataset, Path(scratch, str(number)), arguments.sample)
            runs[name] = run = sweep(None, folder, Path(scratch, "caches"), flags)
            print(f"{name}: {run.passed} passed in {run.whole_s:.1f} s; {run.stages}", flush=True)
        owed = len(select(TraceSet.from_path(folder), BenchmarkConfig(), seed=0))
    for trace in (t for run in runs.values() for t in run.traces if not t.is_successful()):
        print(trace.solution, trace.workload.axes, trace.evaluation.kernelgauge.reason)
    table(
        ["Caches and hard inputs", "Passed", "Variants", "Whole command", "First result to last"],
        [
            [
                name,
                f"{run.passed} of {owed}",
                f"{mean(len(t.evaluation.kernelgauge.variants) for t in run.traces):.1f}",
                f"{run.whole_s:.1f} s",
                f"{run.steady_s:.1f} s",
            ]
            for name, run in runs.items()
        ],
    )
    added = runs["warm, with"].whole_s / runs["warm, without"].whole_s - 1
    return report(
        {
            f"all {owed} pass": all(run.passed == owed for run in runs.values()),
            f"hard inputs add {added:.0%}, and at most {MOST_ADDED:.0%}": added <= MOST_ADDED,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
