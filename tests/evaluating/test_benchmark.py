"""Whole runs in Python: what is stored, what is resumed, and what runs in which process."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from making import by_solution, dataset, definition, evaluate, result, solution, workload
from safetensors.torch import save_file

import kernelgauge as fib
from kernelgauge.evaluating.plan import select, unfinished

VERSION_1 = Path(__file__).with_name("stored_v1")


def noting(path, what="os.getpid()"):
    """Source of a right `run` that appends a line to a file on every call."""
    return f"import os, time\ndef run(x):\n    print({what}, file=open({str(path)!r}, 'a'))\n    return x * 2"


def test_the_peers_program_runs_unchanged(tmp_path):
    dataset(tmp_path, solution(), solution("def run(x): return x", "wrong"))
    trace_set = fib.TraceSet.from_path(str(tmp_path))
    config = fib.BenchmarkConfig(warmup_runs=0, iterations=1, num_trials=1, devices=["cpu"])
    benchmark = fib.Benchmark(trace_set, config)
    try:
        new = benchmark.run_all(dump_traces=True)
        assert benchmark.run_all(resume=True).traces == {}
    finally:
        benchmark.close()
    assert new.traces == trace_set.traces == fib.TraceSet.from_path(tmp_path).traces
    best = new.get_best_trace("double").evaluation
    assert best.status == fib.EvaluationStatus.PASSED
    times = best.performance
    assert times.speedup_factor == times.reference_latency_ms / times.latency_ms
    assert best.kernelgauge.distinct_inputs >= 24  # whatever the iteration settings say

    trace_set.solutions["double"][0] = solution("def run(x): return x * 3")
    assert trace_set.get_best_trace("double") is None


def test_iterations_add_calls_and_an_untimed_reference_reads_zero(tmp_path):
    (found,) = evaluate(dataset(tmp_path), iterations=100, num_trials=2, profile_baseline=False)[
        "sum"
    ]
    assert found.kernelgauge.checked_calls > 200
    assert (found.performance.reference_latency_ms, found.performance.speedup_factor) == (0, 0)


@pytest.mark.usefixtures("quiet_cores")
def test_the_reference_runs_once_per_workload_and_no_solution_runs_beside_it(tmp_path):
    reference = definition(noting(tmp_path / "reference"))
    solutions = [solution(noting(tmp_path / name), name) for name in "abc"]
    opened = dataset(tmp_path / "set", reference, *solutions, workload(rows=1), workload(rows=2))

    def noted(name):
        pids = (tmp_path / name).read_text().split()
        (tmp_path / name).unlink()
        return pids

    evaluate(opened, solutions=["a"], use_isolated_runner=True)
    calls_for_one = len(noted("reference"))
    assert len(set(noted("a"))) == 2
    evaluate(opened)
    processes = [noted(name) for name in ("reference", *"abc")]
    assert len(processes[0]) == calls_for_one
    assert [len(set(pids)) for pids in processes] == [1] * 4
    judge, *candidates = (pids[0] for pids in processes)
    assert judge not in candidates and str(os.getpid()) not in (judge, *candidates)


def test_a_seed_repeats_the_inputs_and_no_process_lasts_into_the_next_run(tmp_path):
    opened = dataset(
        tmp_path / "set", solution(noting(tmp_path / "x", "os.getpid(), x[0, 0].item()"))
    )

    def first_call(benchmark):
        benchmark.run_all(dump_traces=False)
        line = (tmp_path / "x").read_text().splitlines()[0]
        (tmp_path / "x").unlink()
        return line.split()

    config = fib.BenchmarkConfig(devices=["cpu"], seed=7)
    with fib.Benchmark(opened, config) as benchmark:
        (pid, value), (next_pid, same) = first_call(benchmark), first_call(benchmark)
        config.seed = None
        assert len({value, first_call(benchmark)[1], first_call(benchmark)[1]}) == 3
    assert value == same and pid != next_pid


def test_judges_share_the_work_and_never_measure_at_once_on_one_device(tmp_path):
    # Calls are noted by solution, since a clean process may serve two in a row.
    solutions = [
        solution(noting(tmp_path / "calls", f"time.sleep(0.002) or {name}"), name)
        for name in "012345"
    ]
    opened = dataset(tmp_path / "set", *solutions)
    with fib.Benchmark(opened, fib.BenchmarkConfig(devices=["cpu:0", "cpu:1"])) as benchmark:
        assert sorted(by_solution(benchmark.run_all())) == list("012345")
    turns = [name for name, _ in itertools.groupby((tmp_path / "calls").read_text().split())]
    assert sorted(turns) == list("012345")


def test_one_references_settings_do_not_reach_the_next(tmp_path):
    leaky = definition(
        "torch.set_default_dtype(torch.bfloat16)\ndef run(x): return x * 2", name="a"
    )
    victim = definition("def run(x): return torch.empty(x.shape).copy_(x * 2).float()", name="b")
    rough = solution("def run(x): return (x * 2).bfloat16().float()", "rough", "b")
    solutions = [solution(of="a", name="first"), solution(of="b"), rough]
    found = evaluate(dataset(tmp_path, leaky, victim, *solutions, workload("a"), workload("b")))
    assert [found[name][0].status for name in ("sum", "rough")] == ["PASSED", "INCORRECT_NUMERICAL"]


def test_memory_that_another_solution_holds_is_not_charged_to_the_next(tmp_path):
    pid = repr(str(tmp_path / "pid"))
    hoards = f"import os\nopen({pid}, 'w').write(str(os.getpid()))\ndef run(x): return x * 2"
    needs = f"import os\nif os.path.exists('/proc/' + open({pid}).read()): raise MemoryError\ndef run(x): return x * 2"
    found = evaluate(dataset(tmp_path / "set", solution(hoards, "a"), solution(needs, "b")))
    assert found["b"][0].status == "PASSED"


def test_what_the_machine_lacks_is_a_skip(tmp_path, caplog):
    lazy = solution(
        "def run(x): import absent_package",
        "lazy",
        dependencies=["absent-package", "absent_package"],
    )
    found = evaluate(
        dataset(
            tmp_path,
            lazy,
            solution(name="gpu", language="triton"),
            solution("def run(x): return x.cuda()", "moves"),
            solution(),
        )
    )
    assert list(found) == ["sum"]
    assert "install it if you trust it" in caplog.text and "triton needs a GPU" in caplog.text


def test_a_script_needs_no_main_guard(tmp_path):
    dataset(tmp_path / "set")
    (tmp_path / "script.py").write_text(
        "import kernelgauge as fib\nprint('started')\n"
        "config = fib.BenchmarkConfig(devices=['cpu'])\n"
        "print(fib.Benchmark(fib.TraceSet.from_path('set'), config).run_all().summary().passed)"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("started\n1\n", "")


def test_version_2_opens_whole_and_keeps_its_hashes():
    """`stored_v2` has the keys of hard inputs and of arguments. Never write it anew."""
    opened = fib.TraceSet.from_path(VERSION_1.with_name("stored_v2"))
    lines = next(opened.root.glob("traces/**/*.jsonl")).read_text().splitlines()
    traces = opened.traces["double"]
    assert [trace.model_dump_json(exclude_unset=True) for trace in traces] == lines
    assert [trace.evaluation.kernelgauge.phase for trace in traces] == ["hard inputs", None]
    jobs, hardware = (
        select(opened, fib.BenchmarkConfig(), 0),
        traces[0].evaluation.environment.hardware,
    )
    assert (len(jobs), unfinished(jobs, opened, [hardware], None), opened.problems) == (2, [], [])


class TestResume:
    """`stored_v1` is a dataset with results of format version 1. Never write it anew."""

    @pytest.fixture
    def opened(self, tmp_path):
        return fib.TraceSet.from_path(shutil.copytree(VERSION_1, tmp_path / "set"))

    def owed(self, opened, hardware=None, **config):
        stored = opened.traces["double"][0].evaluation.environment.hardware
        config = fib.BenchmarkConfig(**{"timeout_seconds": 2, "hard_inputs": False} | config)
        jobs = unfinished(select(opened, config, 0), opened, [hardware or stored], config.seed)
        return sorted(f"{job.solution.name}/{job.workload.uuid}" for job in jobs)

    def test_version_1_opens_whole_and_counts_as_done(self, opened):
        lines = next(VERSION_1.glob("traces/**/*.jsonl")).read_text().splitlines()
        for trace, line in zip(opened.traces["double"], lines, strict=True):
            assert trace.model_dump_json(exclude_unset=True) == line
        assert (opened.problems, self.owed(opened)) == ([], [])

    def test_version_1_is_redone_at_the_defaults(self, opened):
        assert len(self.owed(opened, hard_inputs=None)) == len(opened.traces["double"]) == 6

    def test_a_changed_source(self, opened):
        opened.solutions["double"] = [
            solution("def run(x): return 2 * x") if stored.name == "sum" else stored
            for stored in opened.solutions["double"]
        ]
        assert self.owed(opened) == ["sum/rows2", "sum/rows5"]

    def test_a_changed_blob(self, opened):
        save_file({"x": torch.zeros(2, 64)}, next(opened.blob_path.rglob("*.safetensors")))
        assert self.owed(opened) == ["hangs/rows2", "sum/rows2", "wrong/rows2"]

    def test_a_changed_definition(self, opened):
        opened.definitions["double"].description = "words"
        assert self.owed(opened) == []
        opened.definitions["double"].reference += " + 0"
        assert len(self.owed(opened)) == 6

    @pytest.mark.parametrize(
        "change", [{"hardware": "X"}, {"atol": 1}, {"iterations": 9}, {"seed": 5}]
    )
    def test_other_hardware_or_settings(self, opened, change):
        assert len(self.owed(opened, **change)) == 6

    def test_a_new_time_limit_redoes_only_what_timed_out(self, opened):
        assert self.owed(opened, timeout_seconds=9) == ["hangs/rows2", "hangs/rows5"]

    def test_the_peers_results_count_by_name_with_a_notice(self, opened, caplog):
        opened.traces["double"] = [result("sum", rows=5)]
        assert "sum/rows5" not in self.owed(opened) and len(self.owed(opened)) == 5
        assert "count as done by name" in caplog.text


FAULTING = """
import resource
def run(x):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    y = sum([x * (n < 2) for n in range(16)])
    print(__name__, resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=open({!r}, "a"))
    return y
"""


def test_on_the_cpu_neither_side_pays_for_new_pages_in_its_usual_call(tmp_path):
    source = FAULTING.format(str(log := tmp_path / "faults"))
    copies = [solution(f"{source}# {number}", f"copy{number}") for number in range(3)]
    evaluate(dataset(tmp_path / "data", definition(source), workload(rows=8192), *copies))
    by_module = {}
    for module, faults in map(str.split, log.read_text().splitlines()):
        by_module.setdefault(module, []).append(int(faults))
    medians = [sorted(times)[len(times) // 2] for times in by_module.values()]
    assert len(medians) == 4 and max(medians) < 50  # each temporary has 512 pages


CROWDED = """
import os, time
cores, end = os.sched_getaffinity(0), time.monotonic() + 3
os.sched_setaffinity(0, [{}])
while time.monotonic() < end: pass
os.sched_setaffinity(0, cores)
def run(x): return x + x
"""


def test_waiting_for_a_core_is_no_timeout_and_sleeping_is(tmp_path):
    core = min(os.sched_getaffinity(0))
    sleeps = solution("import time\ntime.sleep(3)\ndef run(x): return x + x", "sleeps")
    tasks = dataset(tmp_path, solution(CROWDED.format(core), "crowded"), sleeps)
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            spin = ["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]
            stack.callback(stack.enter_context(subprocess.Popen(spin, start_new_session=True)).kill)
        found = evaluate(tasks, timeout_seconds=2)
    assert [found[name][0].status for name in ("crowded", "sleeps")] == ["PASSED", "TIMEOUT"]
