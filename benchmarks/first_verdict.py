"""How soon an autotuning kernel has its first verdict, beside how long it compiles on one core.

    python benchmarks/first_verdict.py DATASET SOLUTION

Both start with empty caches, and run at the same time. The compiles on one core are for the first
workload, and their time leaves out Python's start-up. Exits 1 if the target is missed.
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

from kernelgauge import Trace, TraceSet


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
    folder, name = sys.argv[1:]
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as ours, pool:
        compiling = pool.submit(compile_on_one_core, folder, name, one)
        verdict_s, status = first_verdict(folder, name, ours)
        print(
            f"{status} after {verdict_s:.1f} s, on {len(os.sched_getaffinity(0))} cores", flush=True
        )
        compile_s, kernels = compiling.result()
    print(f"{kernels} configurations compile in {compile_s:.1f} s on one core")
    ratio = compile_s / verdict_s
    return report({f"a first verdict 4 times as fast ({ratio:.1f})": ratio >= 4})


if __name__ == "__main__":
    sys.exit(main())
