"""Settings, the order of calls and the order of jobs."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import definition, solution, workload

import kernelgauge as kg
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.job_queue import JobQueue
from kernelgauge.evaluating.plan import select
from kernelgauge.formats import Settings
from kernelgauge.timing.series import COLD_CALLS, FEWEST_UNTRACED, past_cold_start


def test_layers_of_settings(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "num_trials: 7\n"
        "op_type_config: {test: {iterations: 1, warmup_runs: 1, atol: 1e-3, extra: {a: 1}}}\n"
        "definition_config: {double: {iterations: 2, num_trials: 2, warmup_runs: 2}}\n"
    )
    config = kg.BenchmarkConfig.from_yaml(tmp_path / "c.yaml", warmup_runs=3)
    found = config.resolve_eval_config(definition())
    assert (found.iterations, found.num_trials, found.warmup_runs) == (2, 7, 3)
    assert (found.rule, found.atol) == ("flashinfer", 1e-3)
    assert kg.BenchmarkConfig.default().resolve_eval_config(definition()) == Settings(
        hard_inputs=True
    )


def test_a_tolerance_is_never_silently_dropped():
    with pytest.raises(ValueError, match="atol: the default rule has no tolerances"):
        kg.BenchmarkConfig(rule="default", atol=1).resolve_eval_config(definition())


@given(st.integers(2, 26), st.integers(24, 200), st.integers(0, 20), st.randoms())
def test_every_set_is_used_and_none_twice_in_a_row(sets, count, warmup_runs, shuffler):
    history = [0, *schedule.warm_up(sets, Settings(warmup_runs=warmup_runs))]
    calls = history + schedule.order(count, sets, history, shuffler)
    assert len(calls) == len(history) + count and set(calls) == set(range(sets))
    assert all(first != second for first, second in itertools.pairwise(calls))


def test_new_sets_are_spread_among_the_repeats():
    calls = schedule.order(240, 26, [0, 1], random.Random(0))
    assert [calls.index(index) for index in range(2, 26)] == list(range(0, 240, 10))


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 9), st.integers(10**6, 10**8))
def test_each_job_is_handed_out_once(judges, solutions, workloads, budget_bytes):
    dataset = kg.TraceSet(
        definitions={"double": definition()},
        solutions={"double": [solution(name=str(i)) for i in range(solutions)]},
        workloads={"double": [workload(rows=rows) for rows in range(workloads)]},
    )
    jobs = select(dataset, kg.BenchmarkConfig(), seed=0)
    queue = JobQueue(jobs, judges, budget_bytes)
    turns = (queue.next_batch(judge, bool) for judge in itertools.cycle(range(judges)))
    batches = [[a.job for a in batch] for batch in itertools.takewhile(bool, turns)]
    handed = [(job.solution.name, job.workload.uuid) for batch in batches for job in batch]
    assert sorted(handed) == sorted((job.solution.name, job.workload.uuid) for job in jobs)
    assert all(len({job.solution.name for job in batch}) == 1 for batch in batches)
    assert len(batches) > 1 or judges == 1 or len(jobs) == 1


@given(st.integers(0, 600), st.floats(1e-5, 0.09), st.integers(1, 200))
def test_untimed_batches_fit_and_leave_enough_calls_for_the_hosts_time(made, call_s, capacity):
    batches = schedule.untimed_batches(made, call_s, capacity)
    kept = [past_cold_start(range(count), schedule.KEPT_OF_BATCH) for count in batches]
    assert max(batches) <= capacity and sum(map(len, kept)) >= FEWEST_UNTRACED
    assert capacity < 7 or min(map(min, kept)) == COLD_CALLS
