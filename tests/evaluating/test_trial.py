"""A trial's decisions, with a made-up kernel and clock in place of a device."""

from statistics import median

import pytest

from kernelgauge.evaluating.trial import NewValues, Trial
from kernelgauge.formats import Settings
from kernelgauge.timing.sampling import Sample


def carried_out(time_ns, sets=26, capacity=200, **settings):
    """The timing, and the steps of each round trip. `time_ns` is told whether a set is new."""
    now_ns, seen, trips = [0], set(), []

    def sample(inputs, timed):
        started_ns, spent_ns = now_ns[0], time_ns(inputs not in seen, len(seen))
        seen.add(inputs)
        now_ns[0] += spent_ns + 100_000
        return Sample(started_ns, started_ns + spent_ns, now_ns[0], "host" if timed else None)

    trial = Trial(Settings(**settings), 0, sets, 1000, capacity, now_s=lambda: now_ns[0] / 1e9)
    trips.append([trial.first_step()])
    sample(0, False)
    steps, samples = trial.steps(), None
    while True:
        try:
            trips.append(steps.send(samples))
        except StopIteration as end:
            return end.value, trips
        samples = [[sample(inputs, step.timed) for inputs in step.calls] for step in trips[-1]]


def test_a_steady_kernel_takes_three_round_trips_and_sees_every_set():
    timing, trips = carried_out(lambda is_new, _: 5000)
    assert [[step.phase for step in steps] for steps in trips] == [
        ["first call"],
        ["timing"],
        ["timing", "final checks"],
    ]
    assert {inputs for steps in trips for step in steps for inputs in step.calls} == {*range(28)}
    assert (trips[-1][-1].moves, trips[-1][-1].guards_allocations) == (True, True)
    assert (len(timing.samples), timing.warnings) == (32, [])


def test_the_settings_decide_how_many_calls_are_timed():
    timing, _ = carried_out(lambda is_new, _: 5000, iterations=70, num_trials=2)
    assert len(timing.samples) == 140


@pytest.mark.parametrize("sets", [26, 2])
def test_a_cache_is_timed_on_new_values_alone(sets):
    timing, trips = carried_out(lambda is_new, _: 50_000 if is_new else 1000, sets)
    assert {sample.latency_ns for sample in timing.samples} == {50_000}
    assert "only calls on new values count" in timing.warnings[0]
    assert not timing.untimed
    asked = [c for steps in trips for step in steps for c in step.calls if type(c) is NewValues]
    assert len(asked) == (10 if sets == 2 else 0)


def test_two_slow_calls_on_new_values_accuse_no_kernel():
    timing, _ = carried_out(lambda is_new, seen: 50_000 if is_new and seen < 4 else 5000, sets=2)
    assert (median(s.latency_ns for s in timing.samples), timing.warnings) == (5000, [])
