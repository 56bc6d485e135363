"""The timer against kernels that spin for a known time."""

import pytest
import torch

import kernelgauge as kg
from kernelgauge.errors import UnavailableError

pytestmark = pytest.mark.gpu
spinning = pytest.importorskip("spinning")
spin = spinning.spin


def microseconds(fn, **options):
    return kg.measure(fn, **options).latency_ms * 1e3


@pytest.mark.parametrize(("clock", "overhead_us"), [("cupti", 1), ("events", 4)])
def test_a_spin_reads_as_its_length(clock, overhead_us):
    measurement = kg.measure(spin, 10, clock=clock)
    assert (measurement.clock, measurement.gated, measurement.cache) == (clock, True, "cold")
    assert 10 <= measurement.device_ms * 1e3 < 10 + overhead_us
    assert not measurement.warnings


def test_the_host_clock_waits_for_the_gpu():
    measurement = kg.measure(spin, 2000, clock="host")
    assert measurement.device_ms > 2 > measurement.host_ms
    assert not measurement.gated


def test_host_work_between_kernels_is_host_time():
    measurement = kg.measure(lambda: (spin(5), spinning.busy(200), spin(5)))
    assert 10 < measurement.device_ms * 1e3 < 14
    assert measurement.host_ms > 0.2
    assert measurement.limited_by == "host"
    assert [(kernel.name, kernel.launches) for kernel in measurement.kernels] == [("_spin", 2)]


def test_a_cold_cache_is_slower_than_a_warm_one():
    x = torch.randn(2 << 20, device="cuda")
    assert microseconds(x.neg_, cache="cold") > 1.2 * microseconds(x.neg_, cache="warm")
    assert "neg_kernel" in kg.measure(x.neg_).kernels[0].name


@pytest.mark.parametrize("clock", ["cupti", "events"])
def test_a_call_that_launches_nothing_has_no_device_time(clock):
    measurement = kg.measure(torch.Tensor.t, torch.ones(2, 2, device="cuda"), clock=clock)
    assert measurement.device is None
    assert measurement.latency_ms == measurement.host_ms > 0


def test_a_call_that_synchronises_is_timed_ungated():
    measurement = kg.measure(lambda: (spin(50), torch.cuda.synchronize(), spin(50)))
    assert not measurement.gated
    assert 0.1 < measurement.device_ms < 1
    assert "launch gaps" in measurement.warnings[0]


@pytest.mark.parametrize("joined", [True, False])
def test_other_streams_count(joined):
    side = torch.cuda.Stream()

    def call():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            spin(100)
        if joined:
            torch.cuda.current_stream().wait_stream(side)

    measurement = kg.measure(call)
    assert 100 < measurement.device_ms * 1e3 < 102
    assert bool(measurement.warnings) != joined
    assert bool(kg.measure(call, clock="events", max_seconds=0.05).warnings) != joined


def test_the_current_stream_is_the_one_gated():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert microseconds(lambda: (spin(5), spinning.busy(200), spin(5))) < 14


def test_an_exception_comes_through_and_leaves_the_gate_open():
    calls = iter(range(8))
    with pytest.raises(StopIteration):
        kg.measure(lambda: (spin(1), next(calls)))
    assert 10 <= microseconds(lambda: spin(10)) < 11


def test_compare_tells_two_percent_from_nothing():
    rivals = {"base": 50, "same": 50, "less": 49, "more": 51}
    found = kg.compare({name: lambda us=us: spin(us) for name, us in rivals.items()})
    assert found.verdicts == {"same": "can't tell", "less": "faster", "more": "slower"}


def test_it_steps_aside_for_torch_profiler_and_is_right_afterwards():
    with torch.profiler.profile():
        assert kg.measure(spin, 10).clock == "events"
        with pytest.raises(UnavailableError, match="profiler"):
            kg.measure(spin, 10, clock="cupti")
    assert 10 <= microseconds(lambda: spin(10), clock="cupti") < 11
    with torch.profiler.profile() as profile:
        spin(10)
        torch.cuda.synchronize()
    assert "_spin" in [event.name for event in profile.events()]
