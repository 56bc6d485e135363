"""A seeded sample of CUDA-L1's solutions, with our verdicts and those of KernelBench's evaluator.

    python benchmarks/audit.py h100_xsm.json KERNELBENCH [--speed] [--count N] [--seed 0]

Where the two disagree, experiments in plain torch, with nothing of ours, say what the solution
does. Exits 1 unless they bear out each of our verdicts.

--speed times both evaluators instead, on solutions that compile nothing. Kernelgauge runs with
empty caches and then again. Exits 1 unless its second run takes under a fifth of the peer's time.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from experiments import ROUNDING, faults_of
from kernelbench_peer import peer_outcome, peer_result
from leaderboard import CORES, import_for_forks, in_forks, write_pair
from sweeping import sweep
from targets import report, table

COMPILES = re.compile(r"cpp_extension|triton|cupy|torch\.compile|jit\.(script|trace)")


def sample_of(file, count, seed, may_compile=True):
    """By name, each solution's problem and its own source."""
    entries = {
        f"level_{level}_problem_{entry['task_id']}": (entry["ref_code"], entry["custom_code"])
        for level, listed in json.loads(file.read_text()).items()
        for entry in listed
        if entry["custom_code"] and (may_compile or not COMPILES.search(entry["custom_code"]))
    }
    return {name: entries[name] for name in sorted(random.Random(seed).sample([*entries], count))}


def evaluate(sample, folder, flags=()):
    """The caches lie beside the folder."""
    for name, pair in sample.items():
        write_pair(folder, name, *pair)
    return sweep(None, folder, folder.parent, flags)


def peer_passes(checkout, name, problem, source):
    result = peer_result(checkout, problem, source, measure_performance=False)
    if not (is_right := bool(result and result.correctness)):
        print(f"peer: {name}: {str(result and result.metadata)[-300:]}", file=sys.stderr)
    return is_right


def confirms(findings, has_passed):
    return findings == [ROUNDING] if has_passed else bool({*(findings or ())} - {ROUNDING})


def audit(sample, scratch, peer):
    ours = evaluate(sample, scratch / "set", ["--seed", "1"])
    records = {trace.solution: trace.evaluation.kernelgauge for trace in ours.traces}
    print(f"{len(records)} verdicts in {ours.whole_s:.1f} s", flush=True)
    import_for_forks()
    passes = in_forks(peer_passes, [(peer, n, *pair) for n, pair in sample.items()], CORES)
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
    unexplained = [n for n in disputed if not confirms(faults[n], verdicts[n] == "passed")]
    confirmed = f"every disputed verdict is confirmed {unexplained or ''}"
    return {"the peer ran": any(passes), confirmed: not unexplained}


def speed(sample, scratch, peer):
    rows = []
    for state in ("cold", "warm"):
        ours = evaluate(sample, scratch / state)
        rows.append((f"Kernelgauge, {state}", ours.whole_s, len(ours.traces), ours.passed))
        print(f"{state}: {ours.whole_s:.1f} s; {ours.stages}", flush=True)
    reasons = {trace.solution: trace.evaluation.kernelgauge.reason for trace in ours.traces}
    started, passed = time.perf_counter(), 0
    for name, pair in sample.items():
        outcome = peer_outcome(peer, *pair)
        passed += outcome == "passed"
        verdict = reasons.get(name, "skipped") or "passed"
        peer_s = time.perf_counter() - started
        print(f"{peer_s:.0f} s, {name}: {verdict}; peer {outcome}", flush=True)
    rows.append(("KernelBench", peer_s, len(sample), passed))
    table(["", "seconds", "verdicts", "passed"], [(n, f"{s:.1f}", *rest) for n, s, *rest in rows])
    return {
        "both evaluators ran": bool(passed) and len(ours.traces) == len(sample),
        f"5 times as fast ({peer_s / ours.whole_s:.1f})": peer_s > 5 * ours.whole_s,
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("solutions", type=Path)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--count", type=int, help="60, or with --speed 30")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the caches and the results")
    arguments = parser.parse_args()
    section, usual_count = (speed, 30) if arguments.speed else (audit, 60)
    count = arguments.count or usual_count
    sample = sample_of(arguments.solutions, count, arguments.seed, not arguments.speed)
    with tempfile.TemporaryDirectory() as scratch:
        return report(section(sample, arguments.keep or Path(scratch), arguments.peer))


if __name__ == "__main__":
    sys.exit(main())
