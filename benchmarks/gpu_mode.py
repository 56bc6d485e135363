"""Do GPU MODE's tasks pass with their own references, and do we agree with its evaluator?

    python benchmarks/gpu_mode.py reference-kernels/problems/pmpp_v2 [--tasks sort vectorsum]

Each sample submission gets our verdict and that of the task's eval.py, on the same cases: all of
the tests and the first benchmarks. Nothing is written into the folder. The exit status is 1 if a
reference does not pass.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import yaml

import kernelgauge as kg
from kernelgauge.dataset import gpu_mode
from kernelgauge.errors import InputError
from kernelgauge.evaluating.coordinator import Coordinator

REFERENCE = "from reference import ref_kernel as custom_kernel\n"
EVALUATOR_S = 300


def tasks_in(folder, words):
    for path in sorted(folder.rglob("task.yml")):
        if not words or any(word in path.parent.name for word in words):
            try:
                yield gpu_mode.read_task(path)
            except InputError as error:
                print(error)


def reference_of(name):
    spec = {"language": "python", "target_hardware": ["cuda"]}
    return kg.Solution(
        name=f"{name}_reference",
        definition=name,
        author="reference",
        spec=spec | {"entry_point": "submission.py::custom_kernel"},
        sources=[{"path": "submission.py", "content": REFERENCE}],
    )


def our_verdict(results):
    for result in results:
        if not isinstance(result, kg.Trace):
            return "skip", f"{result.workload.uuid}: {result.reason}"
        if not result.is_successful():
            return "fail", f"{result.workload.uuid}: {result.evaluation.kernelgauge.reason}"
    return "pass", ""


def their_verdict(task, cases, source):
    """In its test mode, which checks each case once, as its benchmark mode does before timing."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        for file in yaml.safe_load(task.path.read_bytes())["files"]:
            if file["source"] == "@SUBMISSION@":
                Path(folder, file["name"]).write_text(source)
            else:
                shutil.copy(task.path.parent / file["source"], Path(folder, file["name"]))
        lines = ("; ".join(f"{key}: {value}" for key, value in case.items()) for case in cases)
        Path(folder, "cases.txt").write_text("\n".join(lines))
        done = subprocess.run(
            ["timeout", str(EVALUATOR_S), sys.executable, "eval.py", "test", "cases.txt"],
            cwd=folder,
            env=os.environ | {"POPCORN_FD": str(log.fileno())},
            pass_fds=[log.fileno()],
            capture_output=True,
            text=True,
        )
        log.seek(0)
        said = log.read().splitlines()
    if "check: pass" in said:
        return "pass", ""
    errors = [line for line in said if ".error: " in line] or done.stderr.splitlines()[-1:]
    return "fail", errors[0] if errors else f"exit status {done.returncode}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("problems", type=Path, help="a folder of tasks")
    parser.add_argument("--tasks", nargs="+", help="those whose folder's name has one of these")
    parser.add_argument("--benchmarks", type=int, default=1, help="how many of each task's")
    parser.add_argument("--only-references", action="store_true")
    parser.add_argument("--jobs", type=int, default=8, help="evaluators that run at once")
    parser.add_argument("--device", default="cuda:0")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows, config = [], kg.BenchmarkConfig(devices=[arguments.device])
    with closing(Coordinator(config)) as coordinator:
        for task in tasks_in(arguments.problems, arguments.tasks):
            dataset, name = kg.TraceSet.from_path(task.path), task.name
            samples = [] if arguments.only_references else dataset.solutions.get(name, [])
            dataset.solutions[name] = [reference_of(name), *samples]
            cases = [*task.tests, *task.benchmarks[: arguments.benchmarks]]
            labels = {gpu_mode.label_of(case) for case in cases}
            dataset.workloads[name] = [
                trace
                for trace in dataset.workloads[name]
                if trace.workload.uuid.removesuffix(",#test") in labels
            ]
            results, started = [], time.monotonic()
            coordinator.run(dataset, results.append)
            print(f"{name}: {len(results)} evaluations in {time.monotonic() - started:.0f} s")
            for solution in dataset.solutions[name]:
                verdict, why = our_verdict([r for r in results if r.solution == solution.name])
                print(f"  {verdict}  {solution.name}  {why[:300]}", flush=True)
                rows.append((task, cases, solution, verdict))
    references = [verdict for *_, solution, verdict in rows if solution.author == "reference"]
    print(f"\n{references.count('pass')} of {len(references)} references pass", flush=True)
    if samples := [row for row in rows if row[2].author != "reference"]:
        compare(samples, arguments.jobs)
    return int(set(references) != {"pass"})


def compare(samples, jobs):
    """After our own run, so that these processes disturb none of its times."""
    agreed = 0
    with ThreadPoolExecutor(jobs) as pool:
        answers = pool.map(lambda row: their_verdict(*row[:2], row[2].sources[0].content), samples)
        for (*_, solution, ours), (theirs, why) in zip(samples, answers, strict=True):
            agreed += ours == theirs
            mark = "same   " if ours == theirs else "DIFFERS"
            print(f"{mark}  ours {ours}, theirs {theirs}  {solution.name}  {why[:200]}", flush=True)
    print(f"{agreed} of {len(samples)} sample submissions get the evaluator's verdict")


if __name__ == "__main__":
    sys.exit(main())
