"""The limit from counts and peaks, the cache of peaks, and the proof behind a flag."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from making import definition

from kernelgauge.checking.layout import lay_out
from kernelgauge.formats import DType, Estimate, Measurement, Settings
from kernelgauge.formats.limit import Limit
from kernelgauge.limits.counting import Work, count
from kernelgauge.limits.peaks import Peaks
from kernelgauge.limits.proving import bytes_that_matter, least_share
from kernelgauge.limits.speed_of_light import SpeedOfLight, floor_ms, limit_of

# A byte takes 1 ms from memory, and an operation 0.1 ms.
CHIP = SimpleNamespace(
    cache_bytes=100,
    doubt=lambda: False,
    were_crowded=False,
    launch_ms=lambda cache: 2.0,
    memory_bytes_per_s=lambda: 1e3,
    cache_bytes_per_s=lambda: 4e3,
    ceiling_bytes_per_s=lambda: 2e3,
    flops_per_s=lambda dtypes: (1e4, "bfloat16"),
)


@pytest.mark.parametrize(
    ("moved", "flops", "cache", "time_ms", "bound"),
    [
        (1, 10, "cold", 2, "launch"),
        (80, 10, "cold", 80, "memory"),
        (80, 900, "cold", 90, "arithmetic"),
        (80, 10, "warm", 20, "memory"),
        (120, 10, "warm", 30, "memory"),
        (1000, 10, "warm", 900, "memory"),
    ],
)
def test_the_slowest_resource_is_the_limit(moved, flops, cache, time_ms, bound):
    limit = limit_of(Work({0: moved - 1}, {}, 1, flops), [], CHIP, cache)
    assert (limit.time_ms, limit.bound) == (pytest.approx(time_ms), bound)


def test_version_1_of_a_stored_limit_is_kept():
    text = Path(__file__).with_name("limit_v1.json").read_text()
    assert Limit.model_validate_json(text).model_dump() == json.loads(text)


def test_the_floor_leaves_out_what_the_cache_can_hold():
    assert floor_ms(300, 90, CHIP, "cold") == 150
    assert floor_ms(300, 140, CHIP, "cold") == 170
    assert floor_ms(300, 140, CHIP, "warm") == 120


def test_the_proven_share_grows_with_the_evidence():
    assert least_share(96, 96) == 0.93  # 0.001 ** (1 / 96) is 0.9306
    assert [least_share(*found) for found in ((0, 96), (1, 1), (48, 96))] == [0, 0, 0.34]


def proven(reference, make=torch.randn, in_place=()):
    torch.manual_seed(0)
    arguments, others = [make(16, 64)], [make(16, 64)]
    work = count(reference, arguments, in_place)
    return bytes_that_matter(reference, arguments, others, work, in_place) / (16 * 64 * 4)


def test_bytes_are_proven_only_if_changing_them_changes_the_result():
    assert proven(lambda x: x.softmax(-1)) == 0.93
    assert proven(lambda x: x.double()[4:8] + 1) == 0.93 / 4
    assert proven(lambda x: x.mul_(2), in_place=[0]) == 0.93
    assert 0.1 < proven(lambda x: x * torch.tensor([1.0] * 32 + [0.0] * 32)) < 0.5
    assert proven(lambda x: x - x) == proven(lambda x: x.mul_(0), in_place=[0]) == 0
    assert proven(lambda x: x.sum(1, keepdim=True).softmax(1)) == 0
    assert proven(lambda x: x + torch.rand(1)) == 0
    assert proven(lambda x: x + 1, make=torch.ones) == 0
    assert proven(lambda x: x + 1, make=lambda *shape: torch.randint(9, shape)) == 0


def timed(latency_ms):
    estimate = Estimate(median_ms=latency_ms, low_ms=latency_ms, high_ms=latency_ms)
    return Measurement(device=estimate, host=estimate, clock="host", cache="cold", gated=False)


@pytest.fixture
def light_of(monkeypatch):
    """On CHIP, for 1024 bytes in and 1024 out."""
    monkeypatch.setattr("kernelgauge.limits.speed_of_light.peaks_of", lambda device, clock: CHIP)

    def make(reference):
        task = definition(reference)
        layout = lay_out(task, {"rows": 4}, ())
        heads = torch.zeros(3, layout.input_bytes, dtype=torch.uint8)
        layout.inputs[0].view(heads).normal_()
        return SpeedOfLight(task, Settings(), layout, {}, heads)

    return make


def test_only_a_time_below_the_proven_floor_is_implausible(light_of):
    sound = light_of("def run(x): return x * 2")
    fast = sound.reached_by(timed(1000))  # the floor is (1024 + 1024 - 100) / 2
    assert (fast.share, fast.bound, fast.implausible) == (2.048, "memory", False)
    assert sound.reached_by(timed(900)).implausible
    assert not sound.reached_by(timed(4096)).implausible
    unsound = light_of("def run(x): return x * 0").reached_by(timed(500))
    assert (unsound.implausible, unsound.share) == (False, None)
    assert "not all of them" in unsound.note


def test_a_peak_from_crowded_cores_gives_no_share_that_is_far_too_high(light_of, monkeypatch):
    monkeypatch.setattr(CHIP, "were_crowded", True)
    light = light_of("def run(x): return x * 2")
    assert light.reached_by(timed(4096)).share == 0.5
    beaten = light.reached_by(timed(900))
    assert (beaten.share, beaten.implausible) == (None, False)
    assert "other work took the cores" in beaten.note


def test_outputs_count_by_name_and_nothing_beside_them(light_of):
    named = light_of("def run(x): return {'y': x * 2, 'debug': x.repeat(9, 1)}")
    limit = named.reached_by(timed(1000))
    assert (limit.read_bytes, limit.written_bytes, limit.implausible) == (1024, 1024, False)
    assert named.reached_by(timed(900)).implausible


@pytest.mark.parametrize("fault", ["raise MemoryError('full')", "raise SystemExit('full')"])
def test_a_failure_to_count_is_a_note(light_of, fault):
    limit = light_of(f"def run(x): {fault}").reached_by(timed(1))
    assert (limit.time_ms, limit.implausible, "full" in limit.note) == (None, False, True)


def test_peaks_are_measured_once_and_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path))
    times_ms = iter([1.0, 2.0, 3.0])
    monkeypatch.setattr(Peaks, "_time_ms", lambda *args, **kwargs: next(times_ms))

    def launch_ms():
        return Peaks(torch.device("cpu"), "host").launch_ms("warm")

    assert [launch_ms(), launch_ms()] == [1, 1]
    (stored,) = tmp_path.glob("peaks/*/value")
    stored.write_text("nan")
    assert [launch_ms(), launch_ms()] == [2, 2]
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(stored))  # nothing can be written there
    assert launch_ms() == 3


@pytest.mark.gpu
def test_the_peak_is_the_fastest_that_the_types_allow():
    peaks, matmul = Peaks(torch.device("cuda", 0), "events"), torch.backends.cuda.matmul
    found = {dtype: peaks.flops_per_s([dtype, DType.FLOAT64, DType.BOOL]) for dtype in DType if dtype is not DType.FLOAT4_E2M1}  # fmt: skip
    assert found[DType.FLOAT32][1] == "tf32"
    assert found[DType.FLOAT32][0] < found[DType.BFLOAT16][0] <= found[DType.FLOAT8_E4M3FN][0]
    assert found[DType.INT8][0] >= found[DType.BFLOAT16][0]
    assert not matmul.allow_tf32
    assert peaks.memory_bytes_per_s() < peaks.cache_bytes_per_s()
    assert peaks.memory_bytes_per_s() < peaks.ceiling_bytes_per_s()
