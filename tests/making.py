"""Small definitions, solutions and datasets, and ways to run them."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import shared_fork_server

import kernelgauge as kg
from kernelgauge.dataset import kernelbench
from kernelgauge.dataset.writing import write_definition, write_solution
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.messages import Derive

COMMAND = [sys.executable, "-m", "kernelgauge"]
PRELUDE = "import torch, torch.nn as nn, torch.nn.functional as F\n"
EXAMPLES = Path(__file__).parents[1] / "examples/axpy"
# A tvm-ffi function through the C interface alone, which compiles in a fraction of a second.
QUICK_C = """
#include <tvm/ffi/c_api.h>
#ifndef FACTOR
#define FACTOR 2
#endif
#ifdef __cplusplus
extern "C"
#endif
int __tvm_ffi_run(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  DLTensor* t[2];
  for (int i = 0; i < 2; ++i)
    t[i] = (DLTensor*)((char*)args[i].v_ptr + (args[i].type_index == kTVMFFITensor) * sizeof(TVMFFIObject));
  for (int64_t i = 0; i < t[0]->shape[0] * 64; ++i) ((float*)t[1]->data)[i] = FACTOR * ((float*)t[0]->data)[i];
  return 0;
}
"""


def run_at_each_start(source, folder, monkeypatch):
    """In every Python that starts from now on."""
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def quieten_cores(tmp_path_factory, monkeypatch):
    """Processes that start from now on see idle cores, except while the returned file exists.

    For tests of what is reused, since a time from busy cores is taken again.
    """
    busy = (folder := tmp_path_factory.mktemp("cores")) / "busy"
    source = f"""
        import os
        from kernelgauge.timing import crowding
        crowding.watch_waiting = lambda: lambda: float(os.path.exists({str(busy)!r}))
    """
    run_at_each_start(source, folder, monkeypatch)
    return busy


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


def native(source, name="native", path="kernel.cpp", files=None, **spec):
    """A compiled solution of `double`."""
    spec = {
        "language": "cuda" if path.endswith(".cu") else "cpp",
        "entry_point": f"{path}::run",
    } | spec
    files = {path: textwrap.dedent(source), **(files or {})}
    return kg.Solution(
        name=name,
        definition="double",
        author="tests",
        spec={"target_hardware": ["any"]} | spec,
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
    made = workload(rows=rows).workload
    return kg.Trace(definition="double", workload=made, solution=name, evaluation=evaluation)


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
    by_name = {task.name: task for task in definitions}
    for task in definitions:
        write_definition(root, task)
    for entry in solutions:
        write_solution(root, by_name[entry.definition], entry)
    kg.TraceSet(root, by_name).add_workload_traces(workloads)
    return kg.TraceSet.from_path(root)


def evaluate(trace_set, device="cpu", **config):
    """Each solution's evaluations, in order of workload."""
    config = kg.BenchmarkConfig(devices=[device], **config)
    with shared_fork_server.sharing(config), kg.Benchmark(trace_set, config) as benchmark:
        return by_solution(benchmark.run_all(dump_traces=False))


def check_files(pairs, device="cpu", **config):
    """For each name and its (reference file, kernel file): the result's record, or why it has none."""
    opened, found, config = kg.TraceSet(), {}, kg.BenchmarkConfig(devices=[device], **config)
    with shared_fork_server.sharing(config), contextlib.closing(Coordinator(config)) as judge:
        derive = functools.cache(
            lambda source: judge.derive(Derive(name="any", source=source)).definitions[0]
        )
        for name, sources in pairs.items():
            reference, kernel = (PRELUDE + textwrap.dedent(source) for source in sources)
            is_model = kernelbench.is_problem(reference)
            made = kernelbench.definition_from(name, reference) if is_model else derive(reference)
            entry = "main.py::ModelNew" if is_model else "main.py::run"
            opened.definitions[name] = made.model_copy(update={"name": name})
            opened.solutions[name] = [solution(kernel, name, name, entry_point=entry)]
            opened.workloads[name] = [kernelbench.workload_of(name)]
        judge.run(opened, lambda result: found.update({result.definition: result}))
    return {n: r.evaluation.kernelgauge if isinstance(r, kg.Trace) else r.reason for n, r in found.items()}  # fmt: skip


def on(device, *values):
    """A test's parameters, marked if they need a GPU."""
    return pytest.param(device, *values, marks=[pytest.mark.gpu] * (device == "cuda"))


def by_solution(trace_set):
    found = {}
    for traces in trace_set.traces.values():
        for trace in traces:
            found.setdefault(trace.solution, []).append(trace.evaluation)
    return found


def cli(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextlib.contextmanager
def started_cli(*arguments, **options):
    """As from a terminal: a test run in the background would pass on its ignoring of Ctrl-C."""
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
