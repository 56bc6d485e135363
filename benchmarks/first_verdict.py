"""How soon an autotuning kernel has its first verdict, beside how long it compiles on one core.

    python benchmarks/first_verdict.py [DATASET SOLUTION]

The default is tuned_attention.py. Both start with empty caches, and run in turn. The compiles on
one core are for the first workload, and their time leaves out Python's start-up. Exits 1 if the
target is missed.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sweeping import command_of, environment_for
from targets import report

from kernelgauge import Definition, Trace, TraceSet, Workload
from kernelgauge.authoring.packing import solution_from
from kernelgauge.dataset.writing import write_definition, write_solution

REFERENCE = """import torch
def run(q, k, v, qo_indptr):
    parts = zip(*(x.double().split(qo_indptr.diff().tolist()) for x in (q, k, v)))
    attention = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attention(*part, is_causal=True) for part in parts]).float()
"""


def write_attention(folder):
    """The dataset's folder, and the solution's name."""
    values = {"shape": ["total_q", "dim"], "dtype": "float32"}
    definition = Definition(
        name="attention",
        op_type="custom",
        axes={"total_q": {"type": "var"}, "len_indptr": {"type": "var"}, "dim": {"value": 128}},
        inputs=dict.fromkeys("qkv", values)
        | {"qo_indptr": {"shape": ["len_indptr"], "dtype": "int32"}},
        outputs={"out": values},
        constraints=["total_q == qo_indptr[-1].item()"],
        reference=REFERENCE,
    )
    kernel = Path(__file__).with_name("tuned_attention.py")
    write_definition(folder, definition)
    write_solution(folder, definition, solution_from(kernel, name="tuned", definition="attention"))
    workload = Workload(uuid="four", axes={"total_q": 1000, "len_indptr": 5})
    TraceSet.from_path(folder).add_workload_traces(
        [Trace(definition="attention", workload=workload)]
    )
    return folder, "tuned"


def compile_on_one_core(folder, name, caches):
    """The seconds that it takes, and how many kernels it makes."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ |= environment_for(None, caches) | {"TMPDIR": caches}
    import triton.runtime.autotuner  # noqa: F401

    from kernelgauge.evaluating.messages import Compile, DryRun
    from kernelgauge.evaluating.precompiling.dry_run import precompile

    dataset = TraceSet.from_path(folder)
    solution = dataset.get_solution(name)
    dry_run = DryRun(
        definition=dataset.definitions[solution.definition],
        workloads=[dataset.workloads[solution.definition][0].workload],
        root=dataset.root,
        gpu={"major": 9, "minor": 0},
    )
    started = time.perf_counter()
    precompile(Compile(solution=solution, target="sm_90a", limit_s=3600), dry_run)
    return time.perf_counter() - started, len([*Path(caches).glob("triton/*/*.cubin")])


def first_verdict(folder, name, caches):
    command = [*command_of(None), "run", folder, "--solutions", name, "--json"]
    command += ["--generate-inputs", "--no-save-results"]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment_for(None, caches)
    ) as run:
        line = run.stdout.readline()
        spent_s = time.perf_counter() - started
        run.terminate()
    return spent_s, Trace.model_validate_json(line).evaluation.status.value


def main():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch, pool:
        folder, name = sys.argv[1:] or write_attention(Path(scratch, "dataset"))
        one, ours = tempfile.mkdtemp(dir=scratch), tempfile.mkdtemp(dir=scratch)
        verdict_s, status = first_verdict(folder, name, ours)
        print(
            f"{status} after {verdict_s:.1f} s, on {len(os.sched_getaffinity(0))} cores", flush=True
        )
        compile_s, kernels = pool.submit(compile_on_one_core, folder, name, one).result()
    print(f"{kernels} configurations compile in {compile_s:.1f} s on one core")
    ratio = compile_s / verdict_s
    return report({f"a first verdict 4 times as fast ({ratio:.1f})": ratio >= 4})


if __name__ == "__main__":
    sys.exit(main())
