"""The time and memory that opening a dataset takes, for 100,000 results and for ten times as many.

    python benchmarks/loading.py DATASET

The results are copies of DATASET's, such as those of `kernelgauge demo --output DATASET`, under the
names of 200 solutions. Each size opens in a new process, beside plain `json.loads` on its lines.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from targets import report

import kernelgauge as kg

COUNT, SOLUTIONS = 100_000, 200
OPEN = """
import resource, sys, time
from kernelgauge import TraceSet
started = time.perf_counter()
count = sum(map(len, TraceSet.from_path(sys.argv[1]).traces.values()))
print(count, time.perf_counter() - started, resource.getrusage(0).ru_maxrss / 1000)
"""
PLAIN = """
import json, pathlib, sys, time
started = time.perf_counter()
for path in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    for line in path.open("rb"):
        json.loads(line)
print(time.perf_counter() - started)
"""


def write(root, traces, count):
    (root / "traces").mkdir()
    for solution in range(SOLUTIONS):
        with (root / f"traces/{solution}.jsonl").open("w") as file:
            for workload in range(count // SOLUTIONS):
                trace = traces[workload % len(traces)]
                trace["solution"], trace["workload"]["uuid"] = f"s{solution}", f"w{workload}"
                file.write(json.dumps(trace, separators=(",", ":")) + "\n")


def numbers(script, root):
    done = subprocess.run([sys.executable, "-c", script, root], capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def main():
    stored = kg.TraceSet.from_path(sys.argv[1]).traces.values()
    traces = [json.loads(trace.model_dump_json()) for own in stored for trace in own]
    costs = []
    for count in (COUNT, 10 * COUNT):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), traces, count)
            size_mb = sum(path.stat().st_size for path in Path(folder).rglob("*.jsonl")) / 1e6
            (loaded, seconds, megabytes), (plain,) = (numbers(s, folder) for s in (OPEN, PLAIN))
        assert loaded == count
        print(f"{count} results, {size_mb:.0f} MB of files: {seconds:.2f} s and {megabytes:.0f} MB")
        print(f"  json.loads, keeping nothing: {plain:.2f} s, a ratio of {seconds / plain:.2f}")
        costs.append((seconds, megabytes))
    (seconds, megabytes), (more_seconds, more_megabytes) = costs
    return report(
        {
            "100,000 results in under 3 s": seconds < 3,
            "and under 500 MB": megabytes < 500,
            "ten times as many in at most ten times the time": more_seconds <= 10 * seconds,
            "and the memory": more_megabytes <= 10 * megabytes,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
