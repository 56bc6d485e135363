"""Who builds and judges what, with workers that exist only on paper."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import definition, native, solution, wait_for, workload

import kernelgauge as kg
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.executor import Executor
from kernelgauge.evaluating.messages import Compiled, Hello, Report
from kernelgauge.evaluating.plan import select
from kernelgauge.evaluating.processes.children import Child, Lost, last_error
from kernelgauge.evaluating.scheduler import Building, ReadyWorker, Scheduler


def hello(architecture="sm_90a", budget=10**9):
    return Hello(environment={"hardware": "Chip"}, architecture=architecture, budget_bytes=budget)


def scheduler_of(hosts, architecture="sm_90a", budget=10**9):
    scheduler = Scheduler()
    for host in hosts:
        scheduler.workers.append(
            ReadyWorker(SimpleNamespace(host=host, build_slots=2), hello(architecture, budget))
        )
    return scheduler


def jobs_of(compiled, plain=0, workloads=1, path="kernel.cu"):
    solutions = [native(f"// {i}", f"c{i}", path) for i in range(compiled)]
    solutions += [solution(f"def run(x): return {i}", f"p{i}") for i in range(plain)]
    parts = definition(), solutions, [workload(rows=rows) for rows in range(workloads)]
    return select(kg.TraceSet(None, *({"double": part} for part in parts)), kg.BenchmarkConfig(), 0)


@given(
    st.text("abc", min_size=1, max_size=5),
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=3
    ),
    st.sampled_from([10**6, 10**7, 10**9]),
    st.booleans(),
    st.randoms(),
)
def test_each_job_is_judged_once_where_it_was_built_whatever_is_lost(
    hosts, sizes, budget, on_gpu, shuffler
):
    scheduler = scheduler_of(hosts, "sm_90a" if on_gpu else None)
    owed, done, built, parked = Counter(), Counter(), set(), {}
    for size in sizes:
        jobs = jobs_of(*size, path="kernel.cu" if on_gpu else "kernel.cpp")
        run = scheduler.add_run(jobs, budget, stay_warm=False)
        owed.update((run, job.solution.name, job.workload.uuid) for job in jobs)
    in_hand = scheduler.assign()
    while in_hand:
        building = {work.worker.handle.host for work in in_hand if isinstance(work, Building)}
        judging = {work.worker.handle.host for work in in_hand if not isinstance(work, Building)}
        assert on_gpu or not building & judging
        work = in_hand.pop(shuffler.randrange(len(in_hand)))
        if len(scheduler.workers) > 1 and shuffler.random() < 0.1:
            scheduler.remove(work.worker)
        is_lost, host = work.worker not in scheduler.workers, work.worker.handle.host
        if isinstance(work, Building):
            built |= set() if is_lost else {(host, work.key)}
            scheduler.built(work, None if is_lost else Compiled())
        else:
            is_parked = bool(work.jobs) and shuffler.random() > 0.8
            is_cut = work.jobs and (is_lost or is_parked)
            count = shuffler.randrange(len(work.jobs)) if is_cut else len(work.jobs)
            if work.jobs and (parker := parked.pop(work.jobs[0].key, None)) in scheduler.workers:
                assert work.worker is parker
            if is_parked:
                parked[work.jobs[count].key] = work.worker
            work.worker.compiling = [key for key in parked if shuffler.random() < 0.5]
            for job in work.jobs[:count]:
                assert job.solution.name[0] == "p" or (host, job.solution_hash) in built
                done[work.run, job.solution.name, job.workload.uuid] += 1
            scheduler.judged(work, work.jobs[count:], is_parked)
        in_hand += scheduler.assign()
    assert done == owed


def test_hosts_share_the_builds_and_one_builds_again_only_when_idle():
    scheduler = scheduler_of("ab")
    scheduler.add_run(jobs_of(4), 10**9, stay_warm=False)
    *builds, preparing = scheduler.assign()
    scheduler.judged(preparing, [])
    assert sorted(work.worker.handle.host for work in builds) == list("aabb")
    assert len({work.key for work in builds}) == 4
    for work in builds:
        scheduler.built(work, Compiled())
    for _ in range(2):  # b gets through its two while a is at its first
        *_, batch = scheduler.assign()
        assert batch.worker.handle.host == "b"
        scheduler.judged(batch, [])
    (again,) = scheduler.assign()
    assert isinstance(again, Building) and again.worker.handle.host == "b"


@pytest.mark.parametrize(
    ("architecture", "solutions", "budget", "expected"),
    [("sm_90a", 2, 10**9, 5), ("sm_90a", 2, 2 * 10**7, 2), ("sm_90a", 1, 10**9, 0), (None, 2, 10**9, 0)],
)  # fmt: skip
def test_a_gpu_that_waits_for_builds_prepares_each_workload_that_fits_once(
    architecture, solutions, budget, expected
):
    scheduler, prepared = scheduler_of("a", architecture, budget), []
    scheduler.add_run(jobs_of(solutions, 0, 5, "kernel.cu" if architecture else "kernel.cpp"), budget, False)  # fmt: skip
    while batches := [work for work in scheduler.assign() if not isinstance(work, Building)]:
        ((preparation,),) = (batch.preparations for batch in batches)
        assert preparation.only_prepares and not batches[0].assignments
        prepared.append(preparation.job.workload.uuid)
        scheduler.judged(batches[0], [])
    assert len(prepared) == len(set(prepared)) == expected


def test_a_finished_build_goes_before_further_preparations():
    scheduler = scheduler_of("a")
    scheduler.add_run(jobs_of(2, 0, 5), 10**9, stay_warm=False)
    _, second, preparing = scheduler.assign()
    scheduler.built(second, Compiled())
    scheduler.judged(preparing, [])
    (batch,) = scheduler.assign()
    assert [job.solution.name for job in batch.jobs] == ["c1"] * 5


def test_a_parked_job_gives_way_while_it_compiles_and_then_goes_first():
    scheduler, order = scheduler_of("a"), []
    (worker,) = scheduler.workers
    scheduler.add_run(jobs := jobs_of(0, 3), 10**9, stay_warm=False)
    # Whether each report is of a parked job, and whether the first job is then compiling.
    for is_parked, is_compiling in [(1, 1), (0, 0), (1, 1), (0, 1), (1, 1), (0, 0)]:
        (batch,) = scheduler.assign()
        order.append(batch.jobs[0].solution.name)
        worker.compiling = [jobs[0].key] * is_compiling
        scheduler.judged(batch, batch.jobs * is_parked, bool(is_parked))
    assert order == ["p0", "p1", "p0", "p2", "p0", "p0"] and not scheduler.assign()


def test_a_slow_build_holds_up_no_later_run_on_a_gpu():
    scheduler = scheduler_of("a")
    scheduler.add_run(jobs_of(1), 10**9, stay_warm=True)
    later = scheduler.add_run(jobs_of(0, 1), 10**9, stay_warm=True)
    assert [isinstance(work, Building) or work.run is later for work in scheduler.assign()] == [
        True
    ] * 2


def test_a_single_triton_kernel_is_compiled_ahead_only_while_another_run_has_the_gpu():
    scheduler, kernel = scheduler_of("a"), solution("import triton\ndef run(x): ...")
    parts = definition(), [kernel], [workload()]
    jobs = select(kg.TraceSet(None, *({"double": part} for part in parts)), kg.BenchmarkConfig(), 0)
    first, second = (scheduler.add_run(jobs, 10**9, stay_warm=True) for _ in range(2))
    assert [len(run.to_build(scheduler.workers[0])) for run in (first, second)] == [0, 1]


def test_a_failed_process_is_explained_by_its_exception_and_not_by_the_advice_after_it():
    printed = "Traceback\ntorch.AcceleratorError: CUDA error: out of memory\nCompile with DSA.\n"
    assert last_error(printed) == "torch.AcceleratorError: CUDA error: out of memory"
    assert last_error("one\ntwo\n") == "two"


def test_a_dropped_child_closes_its_handles(recwarn):
    requests, server = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with requests, server:
        Child(requests, "judge")
    assert not recwarn.list


class Fragile:
    """A cluster and its one worker, which the solution `p0` ends and which then comes back."""

    patience_s, name, host, build_slots = 60, "gpu", "a", 1
    is_up, losses = False, 0

    def new_workers(self):
        was_up, self.is_up = self.is_up, True
        return [] if was_up else [self]

    def evaluate(self, assignment):
        if assignment.job.solution.name == "p0":
            self.is_up, self.losses = False, self.losses + 1
            raise Lost("gone")
        return Report(skipped="judged")

    hello = staticmethod(hello)
    ping = close = staticmethod(lambda: None)


def test_a_solution_that_keeps_ending_workers_is_given_up_and_the_others_are_judged():
    executor = Executor(cluster := Fragile())
    executor.start()
    results = [(r.solution, r.reason[:33]) for r in executor.run(jobs_of(0, 2, 2), False)]
    executor.close()
    assert (
        sorted(results)
        == [("p0", "a judge's worker was lost 3 times")] * 2 + [("p1", "judged")] * 2
    )
    assert cluster.losses == 3


def test_an_unforeseen_error_is_its_own_runs_and_the_others_may_try_again():
    def evaluate(job):
        begun.set()
        wait_for(lambda: len(executor._scheduler.runs) == 2)
        raise OSError("too many open files")

    cluster, begun = Fragile(), threading.Event()
    cluster.evaluate, executor = evaluate, Executor(cluster)
    executor.start()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(list, executor.run(jobs_of(0, 1), False))
        begun.wait(60)
        with pytest.raises(UnavailableError, match="run it again"):
            list(executor.run(jobs_of(0, 1), False))
        assert type(first.exception(60)) is OSError
