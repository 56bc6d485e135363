"""Evaluations per second beside whichever FlashInfer-Bench can be imported, on one dataset.

    python benchmarks/throughput.py DATASET [--definitions NAME ...]

Each tool's own `run` command evaluates a copy of the dataset, at its defaults, with Triton's
cache warm. Exits 1 if Kernelgauge is less than 10 times as fast after start-up.
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from kernelgauge import TraceSet

TARGET = 10


def copy(dataset, folder, for_peer):
    shutil.copytree(dataset, folder, ignore=shutil.ignore_patterns("traces", ".git"))
    for path in folder.glob("solutions/**/*.json") if for_peer else ():
        solution = json.loads(path.read_text())
        # The peer takes a missing flag for true. The public solutions without it return values.
        solution["spec"].setdefault("destination_passing_style", False)
        path.write_text(json.dumps(solution))
    return folder


def run(tool, folder, flags):
    """Evaluations per second: for the whole command, and from its first result to its last."""
    started = time.perf_counter()
    command = [sys.executable, "-m", tool, "run", "--local", folder, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    whole_s = time.perf_counter() - started
    traces = [trace for own in TraceSet.from_path(folder).traces.values() for trace in own]
    if done.returncode or len(traces) < 2:
        sys.exit(f"{tool} gave {len(traces)} results:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    times = [datetime.fromisoformat(trace.evaluation.timestamp) for trace in traces]
    steady_s = (max(times) - min(times)).total_seconds()
    print(
        f"{tool}: {len(traces)} evaluations, {sum(t.is_successful() for t in traces)} passed, on "
        f"{traces[0].evaluation.environment.hardware}; {whole_s:.1f} s in all, "
        f"{steady_s:.1f} s from the first result to the last"
    )
    return len(traces) / whole_s, (len(traces) - 1) / steady_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--definitions", nargs="+")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the copies")
    arguments = parser.parse_args()
    peer = importlib.util.find_spec("flashinfer_bench")
    if peer is None:
        sys.exit("flashinfer_bench can't be imported; install it, or put it on PYTHONPATH")
    flags = ["--definitions", *arguments.definitions] if arguments.definitions else []
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.keep or Path(scratch)
        print(f"the peer is {Path(peer.origin).parent}; warming the caches")
        subprocess.run([sys.executable, "-c", "import flashinfer_bench"], check=True)
        run("kernelgauge", copy(arguments.dataset, work / "warming", for_peer=False), flags)
        print("measuring")
        ours = run("kernelgauge", copy(arguments.dataset, work / "ours", for_peer=False), flags)
        theirs = run(
            "flashinfer_bench", copy(arguments.dataset, work / "peer", for_peer=True), flags
        )
    whole, steady = (own / other for own, other in zip(ours, theirs, strict=True))
    print(
        f"evaluations per second: {steady:.1f} times the peer's; with start-up, {whole:.1f} times"
    )
    return 0 if steady >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
