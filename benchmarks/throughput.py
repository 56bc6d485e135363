"""Evaluations per second beside FlashInfer-Bench, and where Kernelgauge's time goes.

    python benchmarks/throughput.py rmsnorm SWEEP --peer FOLDER --caches warm
    python benchmarks/throughput.py sweep SWEEP --peer FOLDER --caches cold --sample 0.1
    python benchmarks/throughput.py fifty --peer FOLDER --caches warm --sample 0.25

`rmsnorm` and `sweep` have one solution for each definition, on many workloads; `fifty` has 50
solutions of one. Each --peer is a folder that holds a version of flashinfer_bench. Every tool's own
`run` command evaluates a copy of the dataset at its defaults. Exits 1 if a target is missed.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from sweeping import copy, environment_for, sweep
from targets import report, table

import kernelgauge as kg
from kernelgauge.dataset.writing import write_definition, write_solution

SPANS = {"whole_s": "the whole command", "steady_s": "first result to last"}
# How many times as fast as each peer.
TARGETS = {
    ("rmsnorm", "warm"): {"whole_s": 2, "steady_s": 3},
    ("fifty", "warm"): {"whole_s": 2, "steady_s": 1.5},
    ("sweep", "cold"): {"whole_s": 5},
}
FIFTY_ROWS = (1, 64, 1024, 4096)
REFERENCE = """import torch
def run(x, weight):
    f = x.float()
    return (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)
"""
KERNEL = """import triton
import triton.language as tl

@triton.jit
def norm(x, weight, y, BLOCK: tl.constexpr):
    row = tl.program_id(0) * 4096
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, 4096, BLOCK):
        part = tl.load(x + row + start + tl.arange(0, BLOCK), cache_modifier="{cache}")
        squares += part.to(tl.float32) * part.to(tl.float32)
    scale = tl.rsqrt(tl.sum(squares) / 4096 + 1e-6)
    for start in range(0, 4096, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(y + row + at, tl.load(x + row + at) * scale * tl.load(weight + at))

def run(x, weight, y):
    norm[(len(x),)](x, weight, y, BLOCK={block}, num_warps={warps})
"""


def write_norm(root, language, sources, row_counts):
    """A dataset of one RMSNorm, with a solution for each source."""
    rows = {"shape": ["rows", "width"], "dtype": "bfloat16"}
    definition = kg.Definition(
        name="norm",
        op_type="rmsnorm",
        axes={"rows": kg.AxisVar(), "width": kg.AxisConst(value=4096)},
        inputs={"x": rows, "weight": {"shape": ["width"], "dtype": "bfloat16"}},
        outputs={"y": rows},
        reference=REFERENCE,
    )
    write_definition(root, definition)
    spec = {"language": language, "target_hardware": ["cuda"], "entry_point": "main.py::run"}
    for number, source in enumerate(sources):
        solution = kg.Solution(
            name=f"norm{number}",
            definition="norm",
            author="benchmark",
            spec=spec | {"destination_passing_style": language == "triton"},
            sources=[{"path": "main.py", "content": source}],
        )
        write_solution(root, definition, solution)
    inputs = dict.fromkeys(definition.inputs, kg.RandomInput())
    workloads = [kg.Workload(uuid=str(n), axes={"rows": n}, inputs=inputs) for n in row_counts]
    kg.TraceSet(root, {"norm": definition}).add_workload_traces(
        [kg.Trace(definition="norm", workload=workload) for workload in workloads]
    )
    return root


def write_fifty(root):
    choices = itertools.product(("", ".cg"), (256, 512, 1024, 2048, 4096), (1, 2, 4, 8, 16))
    sources = [KERNEL.format(cache=c, block=block, warps=warps) for c, block, warps in choices]
    return write_norm(root, "triton", sources, FIFTY_ROWS)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("section", choices=("rmsnorm", "sweep", "fifty"))
    parser.add_argument("dataset", type=Path, nargs="?")
    parser.add_argument("--peer", type=Path, action="append", default=[])
    parser.add_argument("--caches", nargs="+", choices=("cold", "warm"), default=["cold", "warm"])
    parser.add_argument("--sample", type=float, default=1.0, help="the share of the workloads")
    parser.add_argument("--repeats", type=int, default=3, help="warm runs, whose median counts")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the copies")
    arguments = parser.parse_args()
    if arguments.section != "fifty" and arguments.dataset is None:
        parser.error("name the folder of the public sweep")
    return arguments


def measure(arguments, work):
    """By the state of the caches, each tool's sweep. Kernelgauge's comes first."""
    dataset, flags = arguments.dataset or write_fifty(work / "fifty"), []
    if arguments.section == "rmsnorm":
        definitions = kg.TraceSet.from_path(dataset).definitions.values()
        flags = ["--definitions", *(task.name for task in definitions if task.op_type == "rmsnorm")]
    found, tools = {"cold": {}, "warm": {}}, [None, *arguments.peer]
    repeats = arguments.repeats if "warm" in arguments.caches else 0
    for peer in arguments.peer:  # Python's own files are no cache of a tool's
        command = [sys.executable, "-c", "import flashinfer_bench"]
        subprocess.run(command, check=True, env=environment_for(peer, work / "unused"))
    # Where no peer runs cold, Kernelgauge's cold run warms Triton's cache for all.
    for turn, state in enumerate(["cold", *["warm"] * repeats]):
        for number, peer in enumerate(tools if state in arguments.caches else [None]):
            folder = copy(dataset, work / f"{state}{turn}-{number}", arguments.sample)
            run = sweep(peer, folder, work / f"caches{number if state == 'cold' else 0}", flags)
            found[state].setdefault(peer, []).append(run)
            times = f"{run.whole_s:.1f} s, {run.steady_s:.1f} s from first to last"
            print(f"{state}, {peer or 'Kernelgauge'}: {run.passed} passed in {times}", flush=True)
    return {
        state: {peer: median_of(runs) for peer, runs in by_tool.items()}
        for state, by_tool in found.items()
    }


def median_of(runs):
    """The median times, with the results of the run that passed fewest."""
    times = {span: median(getattr(run, span) for run in runs) for span in SPANS}
    return replace(min(runs, key=lambda run: run.passed), **times)


def kernel_seconds(trace):
    record = trace.evaluation.kernelgauge
    return record.checked_calls * record.measurement.latency_ms / 1e3 if record.measurement else 0


def show(state, sweeps):
    ours = sweeps[None]
    print(f"\n{state} caches, on {ours.traces[0].evaluation.environment.hardware}")
    table(
        ["Tool", "Passed", "Whole command", "Per second", "Ratio", "First result to last", "Ratio"],
        [
            [
                peer or "Kernelgauge",
                f"{run.passed} of {len(run.traces)}",
                f"{run.whole_s:.1f} s",
                f"{len(run.traces) / run.whole_s:.2f}",
                f"{run.whole_s / ours.whole_s:.1f}",
                f"{run.steady_s:.1f} s",
                f"{run.steady_s / ours.steady_s:.1f}",
            ]
            for peer, run in sweeps.items()
        ],
    )
    kernels_s = sum(map(kernel_seconds, ours.traces))
    print(f"the solutions' own kernels ran for {kernels_s:.1f} s of the calls")
    outside_s = ours.whole_s - ours.stages_s.total()
    print(f"{ours.stages}, start-up, waiting for compilers, exit {outside_s:.1f} s")


def main():
    arguments, targets = parse(), {}
    with tempfile.TemporaryDirectory() as scratch:
        found = measure(arguments, arguments.keep or Path(scratch))
    for state, sweeps in found.items():
        if not sweeps:
            continue
        show(state, sweeps)
        ours, wanted = sweeps.pop(None), TARGETS.get((arguments.section, state), {})
        targets[f"{state}: all pass"] = ours.passed == len(ours.traces)
        for (peer, run), (span, ratio) in itertools.product(sweeps.items(), wanted.items()):
            is_met = getattr(run, span) >= ratio * getattr(ours, span)
            targets[f"{state}: {SPANS[span]} is {ratio} times as fast as {peer}"] = is_met
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
