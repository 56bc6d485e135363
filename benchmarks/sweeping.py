"""Copies of a dataset, and one tool's `run` command on a copy, from start to exit."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from kernelgauge import TraceSet


@dataclass
class Sweep:
    traces: list
    whole_s: float
    steady_s: float
    """From the first result to the last."""
    stages_s: Counter
    """Kernelgauge's own account of its judge's time."""

    @property
    def passed(self):
        return sum(trace.is_successful() for trace in self.traces)

    @property
    def stages(self):
        """`stages_s` as text, the longest first."""
        return ", ".join(f"{stage} {s:.1f} s" for stage, s in self.stages_s.most_common())


def copy(dataset, folder, share=1.0):
    """Without results, and with a seeded sample of each definition's workloads."""
    shutil.copytree(dataset, folder, ignore=shutil.ignore_patterns("traces", ".git"))
    for path in sorted(folder.glob("workloads/**/*.jsonl")):
        lines = path.read_text().splitlines()
        chosen = random.Random(path.name).sample(lines, max(1, round(share * len(lines))))
        path.write_text("".join(f"{line}\n" for line in lines if line in chosen))
    for path in folder.glob("solutions/**/*.json"):
        solution = json.loads(path.read_text())
        # The peer takes a missing flag for true. The public solutions without it return values.
        solution["spec"].setdefault("destination_passing_style", False)
        path.write_text(json.dumps(solution))
    return folder


def command_of(peer):
    if peer:  # its release has no __main__
        return [sys.executable, "-c", "from flashinfer_bench.cli.main import cli; cli()"]
    return [sys.executable, "-m", "kernelgauge"]


def environment_for(peer, caches):
    """`peer` is a folder that holds flashinfer_bench, or None for Kernelgauge."""
    paths = [str(path) for path in (peer, os.getenv("PYTHONPATH")) if path]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_CACHE_DIR": f"{caches}/triton",
        "FIB_CACHE_PATH": f"{caches}/peer",
        "KERNELGAUGE_CACHE_PATH": f"{caches}/ours",
    }


def sweep(peer, folder, caches, flags=()):
    command = [*command_of(peer), "run", "--local", folder, *flags]
    command += [] if peer else ["--log-level", "DEBUG"]
    started = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, env=environment_for(peer, caches)
    )
    whole_s = time.perf_counter() - started
    traces = [trace for group in TraceSet.from_path(folder).traces.values() for trace in group]
    if not traces:
        sys.exit(f"{command} gave {len(traces)} results:\n{(done.stdout + done.stderr)[-4000:]}")
    (folder / "run.log").write_text(done.stderr)
    times = [datetime.fromisoformat(trace.evaluation.timestamp) for trace in traces]
    stages_s = Counter()
    for stages in re.findall(r" took: (.*)", done.stderr):
        for stage, spent_ms in re.findall(r"(\w[a-z ]+) ([\d.]+) ms", stages):
            stages_s[stage] += float(spent_ms) / 1e3
    return Sweep(traces, whole_s, (max(times) - min(times)).total_seconds(), stages_s)
