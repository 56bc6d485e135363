"""A judge makes a workload's reference data before the job's turn."""

from contextlib import closing

import psutil
import pytest
from making import (
    dataset,
    definition,
    evaluate,
    native,
    quieten_cores,
    solution,
    wait_for,
    workload,
)

import kernelgauge as kg
from kernelgauge.evaluating.messages import Assignment, Compiled
from kernelgauge.evaluating.plan import select
from kernelgauge.evaluating.worker import LocalCluster


@pytest.fixture(scope="module")
def worker(device, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        quieten_cores(tmp_path_factory, patch)
        with closing(LocalCluster([device])) as cluster:
            yield cluster.new_workers()[0]


def job_of(folder, reference, *records, **config):
    opened = dataset(folder, definition(reference), *records)
    (job,) = select(opened, kg.BenchmarkConfig(**config), seed=1)
    return job


def prepare(worker, job):
    return worker.evaluate(Assignment(job=job, only_prepares=True, keep_reference=True))


@pytest.mark.parametrize(("formula", "cause"), [("x + x", None), ("x + 1", "wrong_values")])
def test_the_job_finds_its_reference_done_and_nothing_ran_before_it(
    worker, tmp_path, formula, cause
):
    loaded = tmp_path / "loaded"
    entry = solution(f"open({str(loaded)!r}, 'w').close()\ndef run(x): return {formula}")
    job = job_of(tmp_path / "set", "def run(x): return 2 * x", entry)
    first, again = prepare(worker, job), prepare(worker, job)
    assert (first.evaluation, first.skipped, loaded.exists()) == (None, None, False)
    report = worker.evaluate(Assignment(job=job))
    assert [("reference" in each.seconds) for each in (first, again, report)] == [
        True,
        False,
        False,
    ]
    assert report.evaluation.kernelgauge.cause == cause
    assert cause or report.evaluation.performance.reference_latency_ms > 0


def test_the_reference_runs_on_all_sets_only_after_a_right_first_call(worker, tmp_path):
    calls = tmp_path / "calls"
    counting = f"def run(x):\n    open({str(calls)!r}, 'a').write('.')\n    return 2 * x"

    def evaluated(name, formula):
        entry = solution(f"def run(x): return {formula}")
        job = job_of(tmp_path / name, counting, entry, workload(rows=100))
        return worker.evaluate(Assignment(job=job, keep_reference=True)).evaluation.kernelgauge

    for name in ("wrong", "wrong again"):
        assert evaluated(name, "x + 1").phase == "first call"
    assert len(calls.read_text()) == 4  # twice on set 0, and a recheck for each
    right = evaluated("right", "x + x")
    assert (right.cause, right.distinct_inputs) == (None, 28)
    assert right.reference.latency_ms > 0


def test_a_reference_that_fails_after_the_first_call_is_every_solutions_skip(worker, tmp_path):
    tiring = "calls = []\ndef run(x):\n    calls.append(1 / (len(calls) < 9))\n    return 2 * x"
    job = job_of(tmp_path, tiring, workload(rows=100))
    for _ in range(2):
        report = worker.evaluate(Assignment(job=job, keep_reference=True))
        assert report.skipped.startswith("reference: reference.py:4: ZeroDivisionError")


def test_a_first_call_is_held_to_the_limits_that_later_sets_tighten(worker, tmp_path):
    idle_at_first = """
        calls = []
        def run(x):
            calls.append(1)
            return x + 1e-5 * x.sin() * (len(calls) > 1)
    """
    reference = "def run(x): return x + 1e-5 * x.sin()"
    job = job_of(tmp_path, reference, solution(idle_at_first), workload(rows=100))
    record = worker.evaluate(Assignment(job=job)).evaluation.kernelgauge
    assert (record.cause, record.phase) == ("wrong_values", "first call")


def test_the_last_solution_is_paused_while_a_reference_is_prepared(worker, tmp_path):
    ticks = tmp_path / "ticks"
    busy = f"""
        import threading, time
        def tick():
            while True:
                open({str(ticks)!r}, "a").write(".")
                time.sleep(0.001)
        threading.Thread(target=tick, daemon=True).start()
        def run(x): return x + x
    """
    watching = f"""
        import os, time
        def run(x):
            time.sleep(0.02)
            before = os.path.getsize({str(ticks)!r})
            time.sleep(0.02)
            assert os.path.getsize({str(ticks)!r}) == before
            return 2 * x
    """
    first = job_of(tmp_path / "first", "def run(x): return 2 * x", solution(busy))
    assert worker.evaluate(Assignment(job=first)).evaluation.status == "PASSED"
    assert prepare(worker, job_of(tmp_path / "second", watching)).skipped is None


@pytest.mark.parametrize(
    ("fault", "words"), [("1 / 0", "ZeroDivisionError"), ("__import__('os')._exit(3)", "status 3")]
)
def test_a_faulty_reference_is_the_jobs_skip_but_hides_no_compile_error(
    worker, tmp_path, fault, words
):
    job = job_of(tmp_path, f"def run(x): return {fault}")
    prepare(worker, job)
    assert words in worker.evaluate(Assignment(job=job)).skipped
    failed = Assignment(job=job, compiled=Compiled(failure=("build_error", "no such name")))
    assert worker.evaluate(failed).evaluation.status == "COMPILE_ERROR"


def test_attention_in_a_reference_costs_the_judge_none_of_its_data(worker, tmp_path):
    attending = "def run(x): return torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]"
    plain = job_of(tmp_path / "plain", "def run(x): return x * 2.0")
    prepare(worker, plain)
    assert prepare(worker, job_of(tmp_path / "attending", attending)).skipped is None
    assert "reference" not in worker.evaluate(Assignment(job=plain)).seconds


def test_a_judge_begins_the_spares_that_it_is_asked_for(device):
    before = len(psutil.Process().children(recursive=True))
    with closing(LocalCluster([device], spares=1)) as cluster:
        cluster.new_workers()[0].hello()
        assert wait_for(lambda: len(psutil.Process().children(recursive=True)) == before + 3)


TWICE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
__global__ void scale(const float* x, float* y) { y[blockIdx.x] = FACTOR * x[blockIdx.x]; }
void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
  scale<<<x.numel(), 1>>>((const float*)x.data_ptr(), (float*)y.data_ptr());
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
"""


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_gpu_times_the_references_while_it_waits_for_builds(tmp_path, caplog):
    caplog.set_level("DEBUG", "kernelgauge")
    sources = {name: f"// {tmp_path}\n{TWICE.replace('FACTOR', name)}" for name in ("2", "3", "?")}
    solutions = [native(text, f"s{at}", "kernel.cu") for at, text in enumerate(sources.values())]
    found = evaluate(dataset(tmp_path, *solutions, workload(rows=5)), "cuda")
    causes = [result.kernelgauge.cause for _, (result,) in sorted(found.items())]
    assert causes == [None, "wrong_values", "build_error"]
    stages = [message for message in caplog.messages if " took: " in message]
    assert ["reference" in message for message in stages] == [True, False, False, False]
