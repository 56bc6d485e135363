"""Small definitions, solutions and datasets, and ways to run them."""

import json
import subprocess
import sys
import textwrap
import time

import kernelgauge as kg
from kernelgauge.dataset.writing import write_definition, write_solution

COMMAND = [sys.executable, "-m", "kernelgauge"]


def tensor(spec, **flags):
    """From "dtype axis axis"; a dtype alone is a Python scalar."""
    dtype, *shape = spec.split()
    return {"shape": shape or None, "dtype": dtype, **flags}


def definition(reference="def run(x): return x * 2", inputs=None, outputs=None, name="double"):
    """Tensors default to float32 [rows, width]. The axis `width` is 64, and any other varies."""
    inputs, outputs = (
        {key: tensor(spec) if isinstance(spec, str) else spec for key, spec in specs.items()}
        for specs in (
            inputs or {"x": "float32 rows width"},
            {"y": "float32 rows width"} if outputs is None else outputs,
        )
    )
    used = [axis for spec in (inputs | outputs).values() for axis in spec["shape"] or ()]
    return kg.Definition(
        name=name,
        op_type="test",
        axes={axis: kg.AxisConst(value=64) if axis == "width" else kg.AxisVar() for axis in used},
        inputs=inputs,
        outputs=outputs,
        reference="import torch\n" + textwrap.dedent(reference),
    )


def solution(source="def run(x): return x + x", name="sum", of="double", files=None, **spec):
    files = {"main.py": "import torch\n" + textwrap.dedent(source), **(files or {})}
    return kg.Solution(
        name=name,
        definition=of,
        author=spec.pop("author", "tests"),
        spec={"language": "python", "target_hardware": ["any"], "entry_point": "main.py::run"}
        | spec,
        sources=[{"path": path, "content": content} for path, content in files.items()],
    )


def workload(of="double", inputs=None, **axes):
    axes = axes or {"rows": 5}
    uuid = "-".join(f"{axis}{size}" for axis, size in axes.items())
    return kg.Trace(definition=of, workload=kg.Workload(uuid=uuid, axes=axes, inputs=inputs or {}))


def result(name="sum", latency_ms=1.0, rows=5, status="PASSED", hardware="Chip", error=0.0):
    """A result as FlashInfer-Bench would write it."""
    evaluation = {
        "status": status,
        "environment": {"hardware": hardware},
        "timestamp": "2026-01-01",
    }
    if status == "PASSED":
        evaluation["correctness"] = {"max_absolute_error": error, "max_relative_error": error}
        evaluation["performance"] = {"latency_ms": latency_ms, "speedup_factor": 2 / latency_ms}
    own = workload(rows=rows).workload
    return kg.Trace(definition="double", workload=own, solution=name, evaluation=evaluation)


def dataset(root, *records):
    """Write these definitions, solutions and workloads; without any of a kind, a default one."""
    definitions, solutions, workloads = (
        [record for record in records if isinstance(record, kind)] or [default()]
        for kind, default in (
            (kg.Definition, definition),
            (kg.Solution, solution),
            (kg.Trace, workload),
        )
    )
    by_name = {own.name: own for own in definitions}
    for own in definitions:
        write_definition(root, own)
    for own in solutions:
        write_solution(root, by_name[own.definition], own)
    kg.TraceSet(root, by_name).add_workload_traces(workloads)
    return kg.TraceSet.from_path(root)


def evaluate(trace_set, device="cpu", **config):
    """Each solution's evaluations, in order of workload."""
    with kg.Benchmark(trace_set, kg.BenchmarkConfig(devices=[device], **config)) as benchmark:
        return by_solution(benchmark.run_all(dump_traces=False))


def by_solution(trace_set):
    found = {}
    for traces in trace_set.traces.values():
        for trace in traces:
            found.setdefault(trace.solution, []).append(trace.evaluation)
    return found


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
