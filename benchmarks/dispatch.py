"""What `apply` adds to a call: plain, with destinations and through an adapter.

The kernels do nothing. The difference from calling one directly is the dispatch. FlashInfer-Bench
is measured beside it, if it is importable.
"""

import importlib
import importlib.util
import sys
import tempfile
import timeit
from contextlib import nullcontext
from pathlib import Path

import torch
from targets import report

import kernelgauge as kg
from kernelgauge.dataset.writing import write_definition, write_solution
from kernelgauge.runtime.adapters import templates
from kernelgauge.runtime.applying.winners import hardware_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
CALLS, REPEATS, ROUNDS = 100, 20, 40  # short samples, so that some escape a busy machine
WIDTH = 64
RETURNING = "def run(x, weight): return x.new_empty(0)"
RETURNING_ROWS = "def run(x, weight): return x.new_empty(x.shape[0], 1)"
FILLING = "def run(x, weight, y): pass"


def norm(name):
    rows = {"shape": ["rows", "width"], "dtype": "float32"}
    return kg.Definition(
        name=name,
        op_type="rmsnorm",
        axes={"rows": kg.AxisVar(), "width": kg.AxisConst(value=WIDTH)},
        inputs={"x": rows, "weight": {"shape": ["width"], "dtype": "float32"}},
        outputs={"y": rows},
        reference="def run(x, weight): return x * weight",
    )


def write(root, definition, source, sizes=8):
    """Results without hashes, which both tools read. The reference is ten times as slow."""
    name, [axis] = definition.name, definition.var_axes
    spec = {"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"}
    solution = kg.Solution(
        name=f"{name}_idle",
        definition=name,
        author="benchmark",
        spec=spec | {"destination_passing_style": source == FILLING},
        sources=[{"path": "main.py", "content": source}],
    )
    write_definition(root, definition)
    write_solution(root, definition, solution)
    evaluation = {
        "status": "PASSED",
        "environment": {"hardware": hardware_of(DEVICE)},
        "timestamp": "2026-01-01",
        "correctness": {},
        "performance": {"latency_ms": 1, "reference_latency_ms": 10, "speedup_factor": 10},
    }
    workloads = [kg.Workload(uuid=str(n), axes={axis: n}) for n in range(1, sizes + 1)]
    kg.TraceSet(root, {name: definition}, {name: [solution]}).add_traces(
        kg.Trace(definition=name, workload=workload, solution=solution.name, evaluation=evaluation)
        for workload in workloads
    )
    return kg.build(definition, solution)._function


def fallback(x, weight, y=None):
    return None


def stopped(tool, root, sizes):
    """A runtime that has had a hit at each size."""
    routed, weight = tool.apply("norm0")(fallback), torch.ones(WIDTH, device=DEVICE)
    with tool.enable_apply(str(root)) as runtime:
        for rows in range(1, sizes + 1):
            assert routed(weight.repeat(rows, 1), weight) is not None, "it fell back"
    return runtime


def measure():
    """The nanoseconds that each case adds to its direct call."""
    small, large, others = (Path(tempfile.mkdtemp()) for _ in range(3))
    for number in range(20):
        write(large, norm(f"norm{number}"), RETURNING, 100)
    write(others, norm("norm0"), RETURNING)
    [gemm], [rms] = templates.gemm("torch", WIDTH, WIDTH), templates.rmsnorm("torch", WIDTH, 1e-5)
    [narrow] = templates.gemm("torch", 1, WIDTH)
    for template in (gemm, rms):
        write(others, template.definition(template.name, "float32"), RETURNING)
    names = {
        "kernel": write(small, norm("norm0"), RETURNING),
        "filling": write(others, norm("filled"), FILLING),
        "of_rows": write(others, narrow.definition(narrow.name, "float32"), RETURNING_ROWS),
        "fallback": fallback,
        "routed": kg.apply("norm0")(fallback),
        "filled": kg.apply("filled")(fallback),
        "of_range": kg.apply(narrow.name)(fallback),
        "F": torch.nn.functional,
    }
    shapes = {"x": (1, WIDTH), "y": (1, WIDTH), "tokens": (1, 1, WIDTH), "w": (WIDTH,)}
    shapes["matrix"] = (WIDTH, WIDTH)
    names |= {name: torch.ones(shape, device=DEVICE) for name, shape in shapes.items()}
    ours, off, direct = stopped(kg, others, 8), nullcontext(), "kernel(x, w)"
    with kg.enable_apply(others, kg.ApplyConfig(on_miss_policy="use_nearest")) as nearest:
        names["wide"] = torch.ones(9, WIDTH, device=DEVICE)  # served as a size within a range is
    flattened = "of_rows(tokens.view(-1, 64), y).view(1, 1, 1)"
    cases = {
        "hit": ("routed(x, w)", direct, stopped(kg, small, 8)),
        "hit among 2,000 sizes": ("routed(x, w)", direct, stopped(kg, large, 100)),
        "hit with destinations": ("filled(x, w, y)", "filling(x, w, y)", ours),
        "hit through linear": ("F.linear(x, matrix, None)", "kernel(x, matrix)", ours),
        "hit through rms_norm": ("F.rms_norm(x, (64,), w, 1e-5)", direct, ours),
        "linear, 3 axes, less 2 views": ("F.linear(tokens, y, None)", flattened, ours),
        "linear, 3 axes": ("F.linear(tokens, y, None)", "of_rows(x, y)", ours),
        "hit between tested sizes": ("of_range(wide, y)", "of_rows(wide, y)", nearest),
        "disabled": ("routed(x, w)", "fallback(x, w)", off),
    }
    if importlib.util.find_spec("flashinfer_bench"):
        tool = importlib.import_module("flashinfer_bench")
        names["theirs"] = tool.apply("norm0")(fallback)
        cases["FlashInfer-Bench's hit"] = ("theirs(x, w)", direct, stopped(tool, small, 8))
        cases["FlashInfer-Bench disabled"] = ("theirs(x, w)", "fallback(x, w)", off)
    best = {name: [float("inf")] * 2 for name in cases}
    for _ in range(ROUNDS):
        for name, (*statements, context) in cases.items():
            with context:
                timers = [timeit.Timer(statement, globals=names) for statement in statements]
                seconds = [min(timer.repeat(REPEATS, CALLS)) for timer in timers]
            best[name] = [*map(min, best[name], seconds)]
    misses = [stats["misses"] for each in (ours, nearest) for stats in each.stats().values()]
    assert misses == [0] * 6, "a call fell back"
    return {name: (through - direct) / CALLS * 1e9 for name, (through, direct) in best.items()}


def main():
    added = measure()
    hit = added["hit"]
    print(f"{hardware_of(DEVICE)}, Python {sys.version.split()[0]}, torch {torch.__version__}")
    for name, time_ns in added.items():
        print(f"{name:30}{time_ns:8.0f} ns added{time_ns / hit:7.2f} of a hit")
    if DEVICE.type == "cuda":
        seconds = min(timeit.repeat(torch._C._cuda_isCurrentStreamCapturing, number=CALLS))
        print(f"and {seconds / CALLS * 1e9:.0f} ns where a graph would get another kernel")
    targets = {"a large dataset adds at most 10%": added["hit among 2,000 sizes"] <= 1.1 * hit}
    for name in ("hit with destinations", "hit through linear", "hit through rms_norm"):
        targets[f"a {name} adds at most twice a plain one"] = added[name] <= 2 * hit
    for name in ("linear, 3 axes, less 2 views", "linear, 3 axes"):
        targets[f"so does {name}"] = added[name] <= 2 * hit
    if "FlashInfer-Bench's hit" in added:
        theirs, theirs_off = added["FlashInfer-Bench's hit"], added["FlashInfer-Bench disabled"]
        targets["a hit adds at most a sixth of FlashInfer-Bench's"] = hit <= theirs / 6
        targets["disabled, at most a third"] = added["disabled"] <= theirs_off / 3
    else:
        print("FlashInfer-Bench is not importable, so its two targets were not tried")
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
