"""A seeded sample of CUDA-L1's solutions, with our verdicts and those of KernelBench's evaluator.

    python benchmarks/audit.py h100_xsm.json KERNELBENCH [--count 60] [--seed 0]

Where the two disagree, experiments in plain torch, with nothing of ours, say what the solution
does. Exits 1 if they find no fault in one that we reject.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from experiments import faults_of
from kernelbench_peer import peer_result
from leaderboard import CORES, import_for_forks, in_forks, write_pair
from sweeping import sweep
from targets import report, table


def entries_in(file):
    """By name, each solution's problem and its own source."""
    return {
        f"level_{level}_problem_{entry['task_id']}": (entry["ref_code"], entry["custom_code"])
        for level, listed in json.loads(file.read_text()).items()
        for entry in listed
        if entry["custom_code"]
    }


def sample_of(file, count, seed):
    entries = entries_in(file)
    return {name: entries[name] for name in sorted(random.Random(seed).sample([*entries], count))}


def peer_passes(checkout, name, problem, source):
    result = peer_result(checkout, problem, source, measure_performance=False)
    if not (is_right := bool(result and result.correctness)):
        print(f"peer: {name}: {str(result and result.metadata)[-300:]}", file=sys.stderr)
    return is_right


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the caches and the results")
    arguments = parser.parse_args()
    sample = sample_of(arguments.solutions, arguments.count, arguments.seed)
    with contextlib.ExitStack() as stack:
        scratch = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, (problem, source) in sample.items():
            write_pair(scratch / "set", name, problem, source)
        ours = sweep(None, scratch / "set", scratch, ["--seed", "1"])
    records = {trace.solution: trace.evaluation.kernelgauge for trace in ours.traces}
    print(f"{len(records)} verdicts in {ours.whole_s:.1f} s", flush=True)
    import_for_forks()
    passes = in_forks(
        peer_passes, [(arguments.peer, n, *pair) for n, pair in sample.items()], CORES
    )
    theirs = {name: "passed" if p else "failed" for name, p in zip(sample, passes, strict=True)}
    verdicts = {n: (records[n].cause or "passed") if n in records else "skipped" for n in sample}
    disputed = [n for n in sample if (verdicts[n] == "passed") != (theirs[n] == "passed")]
    found = in_forks(faults_of, [sample[name] for name in disputed], CORES)
    faults = dict(zip(disputed, found, strict=True))
    for name in disputed:
        reason = records[name].reason if name in records else None
        print(f"{name}: {verdicts[name]} ({reason}); peer {theirs[name]}; found {faults[name]}")
    counts = Counter((verdicts[n], theirs[n], ", ".join(faults.get(n) or ())) for n in sample)
    rows = [(*kind, count) for kind, count in sorted(counts.items())]
    table(["Kernelgauge", "KernelBench", "By experiment", "Solutions"], rows)
    unexplained = [n for n in disputed if verdicts[n] != "passed" and not faults[n]]
    confirmed = f"every disputed rejection is confirmed {unexplained or ''}"
    return report({"the peer ran": any(passes), confirmed: not unexplained})


if __name__ == "__main__":
    sys.exit(main())
