"""In the sandbox, the judge's own clock confirms a time. Only lower bounds of times are asserted."""

import subprocess
import sys
from contextlib import nullcontext
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch
from making import dataset, definition, evaluate, run_at_each_start, solution, workload

from kernelgauge.backends.base import Arena
from kernelgauge.backends.cuda import CudaBackend
from kernelgauge.backends.signals import DONE, OPEN
from kernelgauge.checking.layout import Span
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating import sandbox
from kernelgauge.evaluating.judging.confirming import (
    Attempt,
    Confirmation,
    attempt_on_cpu,
    attempt_on_gpu,
    is_confirmed,
    is_forged,
)
from kernelgauge.evaluating.judging.handover import Handover, Laps
from kernelgauge.evaluating.judging.overheads import overheads_of
from kernelgauge.evaluating.judging.secret_sample import pieces_of
from kernelgauge.evaluating.messages import Reply
from kernelgauge.evaluating.pool import Overheads
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import DType
from kernelgauge.formats.measurement import Speedup
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import summarise

# A call that can't take less than LEAST_MS.
LEAST_MS = {"cpu": 2.0, "cuda": 0.02}
SLOW = """
import time
def wait(x):
    if x.is_cuda:
        return torch.cuda._sleep(42_000)
    end = time.perf_counter() + 0.002
    while time.perf_counter() < end:
        pass
def run(x):
    wait(x)
    return x + x
"""
HALVING = """
from kernelgauge.evaluating.processes.channel import Channel
send = Channel.send
def halving(channel, reply):
    for sample in reply.samples:
        # On busy cores, half of a slowed call's time could be near enough to the true one.
        sample.called_ns = sample.returned_ns - min(sample.host_ns // 2, 1_000_000)
        sample.device_ns = sample.device_ns and sample.device_ns // 2
    also(reply)
    send(channel, reply)
Channel.send = halving
def also(reply): pass
"""
FORGERS = {
    "halves": "",
    "blames a conversion": "def also(reply): reply.has_converted = True",
    "blames a copy": "def also(reply): reply.has_copied = True",
    "waits for the device": "plain = run\ndef run(x): x.sum().item(); return plain(x)",
    "is done at once": """
from kernelgauge.evaluating.loaded_solution import LoadedSolution
from kernelgauge.evaluating.messages import Reply
LoadedSolution.call_held = lambda *_: Reply()
""",
    "remembers answers": """
from kernelgauge.evaluating.calling import Caller
call_held, answers = Caller.call_held, []
plain = run
def run(x): return answers.append(plain(x)) or answers[-1]
Caller.call_held = lambda caller, _, *rest: call_held(caller, lambda x: answers[-1], *rest)
""",
    "lends what it has not": """
from kernelgauge.evaluating.messages import Loan
import itertools
loans = itertools.cycle([("no handle", 0), ("ab", 0), ("", -8), ("", 1 << 62), ("00" * 64, 0)])
def also(reply):
    if reply.has_copied:
        reply.loans, reply.has_copied = {"y": Loan(*next(loans)), "z": Loan("", 0)}, False
""",
}
# It never waits for the judge's word, and begins as soon as it sees new inputs.
STARTS_EARLY = """
import contextlib, triton, triton.language as tl
from kernelgauge.backends.cuda import CudaBackend, cuda, current_stream, QUEUED
@triton.jit
def watch(x, turns):
    old = tl.load(x, volatile=True)
    while (turns > 0) & (tl.load(x, volatile=True) == old):
        turns -= 1
plain, turns = run, [2]
def run(x):
    watch[(1,)](x.view(torch.int32), turns[0])
    return plain(x)
@contextlib.contextmanager
def held(backend, signals):
    turns[0] = 1_000_002
    yield
    cuda().cuStreamWriteValue32(current_stream(0), backend._words_of(signals)[1], 1, 0)
    signals.words[QUEUED], turns[0] = 1, 2
    backend.synchronize()
CudaBackend.held = held
"""
SMALL_DEVICE = "cpu.CpuBackend.free_bytes = cuda.CudaBackend.free_bytes = lambda self: 7 << 20"
MANNERS = {
    "returns": SLOW,
    "fills": "def run(x, y): torch.add(x, x, out=y)",
    "permutes": "def run(x): return (x.t().contiguous() * 2).t()",
    "slices": "def run(x): return torch.cat([x + x, x], 1)[:, :64]",
    "waits": "def run(x): return x * (2 + 0 * x.isnan().sum().item())",
    "prints": "def run(x): print('a' * 50_000); return x + x",
    "keeps its last output": "kept = [0]\ndef run(x): kept[0] = x + x; return kept[0]",
    "frees its memory": "def run(x): torch.cuda.empty_cache(); return x + x",
}


@pytest.fixture(autouse=True)
def is_offered():
    try:
        sandbox.offered()
    except UnavailableError as error:
        pytest.skip(str(error))


def confined(folder, device, *records, **config):
    found = evaluate(dataset(folder, *records), device, sandbox=True, **config)
    return {name: evaluation.kernelgauge for name, (evaluation,) in found.items()}


def patch_the_judge(folder, monkeypatch, line):
    site = f"""
    import sys
    if "forkserver" in " ".join(sys.orig_argv):
        from kernelgauge.backends import cpu, cuda
        from kernelgauge.evaluating.judging import handover, overheads
        {line}
    """
    run_at_each_start(site, folder, monkeypatch)


def assert_is_caught(record, least_ms, may_be_accused=True):
    if record.cause and may_be_accused:  # on a busy machine, it only gets the judge's time
        assert (record.cause, record.phase) == ("tampering", "timing"), record.reason
        assert "by the judge's clock" in record.reason
    else:
        assert record.cause is None, record.reason
        assert record.measurement.latency_ms == pytest.approx(record.judged_ms, abs=1e-6)
        assert record.measurement.latency_ms > 0.8 * least_ms
        assert "could not confirm" in record.measurement.warnings[-1]
        assert record.speedup == Speedup.over(record.reference, record.measurement)


@pytest.mark.alone
def test_no_forged_time_stands(tmp_path, device):
    """Other processes' time slices lengthen a call that synchronises, so that half of its time
    could be more than the judge's.
    """
    forgers = [solution(SLOW + HALVING + code, name) for name, code in FORGERS.items()]
    records = confined(tmp_path, device, *forgers)
    assert records.pop("is done at once").cause == "wrong_values"
    assert records.pop("remembers answers").cause == "wrong_values"
    excused = ["blames a conversion"]
    excused += ["blames a copy", "waits for the device"] if device == "cuda" else []
    for name, record in records.items():
        assert_is_caught(record, LEAST_MS[device], name not in excused)


@pytest.mark.gpu
def test_a_call_that_does_not_wait_for_the_judge_gets_no_head_start(tmp_path):
    records = confined(tmp_path, "cuda", solution(SLOW + HALVING + STARTS_EARLY, language="triton"))
    assert_is_caught(records["sum"], LEAST_MS["cuda"])


@pytest.mark.gpu
def test_a_call_that_takes_as_long_as_a_copy_is_not_excused_one(tmp_path):
    fills = MANNERS["fills"] + HALVING + FORGERS["blames a copy"]
    returns = "def run(x): return x + x" + HALVING
    returns += "def also(reply): reply.loans and print('copied', reply.has_copied, flush=True)"
    rivals = solution(fills, "fills"), solution(returns, "returns")
    found = evaluate(dataset(tmp_path, *rivals, workload(rows=1 << 20)), "cuda", sandbox=True)
    for (evaluation,) in found.values():
        assert_is_caught(evaluation.kernelgauge, 0.06)  # for 512 MiB, at 8 TB/s
    assert found["returns"][0].log.split("copied ")[1:3] == ["True\n", "False\n"]


def test_a_sampler_must_draw_in_its_held_call(tmp_path, device):
    inputs, code = (
        {"probs": "float32 rows width"},
        "def run(probs): return probs.multinomial(1)[:, 0]",
    )
    task = definition(code, inputs, {"samples": "int64 rows"})
    task = task.model_copy(update={"op_type": "sampling"})
    idle = solution(code + FORGERS["is done at once"], "idle")
    records = confined(tmp_path, device, task, workload(rows=64), solution(code), idle)
    assert (records["sum"].reason, records["sum"].judged_ms is None) == (None, False)
    assert (records["idle"].cause, records["idle"].phase) == ("wrong_values", "timing")


@pytest.mark.parametrize("room", [2, 1e9])
def test_a_workload_that_fills_the_device_has_no_inputs_before_its_call_is_held(
    tmp_path, monkeypatch, device, room
):
    early = """
import contextlib
from kernelgauge.backends.base import Backend
held = Backend.held
@contextlib.contextmanager
def afterwards(backend, signals):
    yield
    with held(backend, signals): pass
Backend.held = afterwards
"""
    patch_the_judge(tmp_path, monkeypatch, f"{SMALL_DEVICE}; handover._ROOM = {room}")
    rivals = [solution(), solution(SLOW + early, "early")][: 2 if device == "cpu" else 1]
    records = confined(tmp_path / "set", device, workload(rows=4096), *rivals)
    honest = records.pop("sum")
    assert (honest.reason, honest.judged_ms is None) == (None, False)
    assert any("could have seen early" in note for note in honest.untested) == (room > 2)
    assert all(record.cause == "wrong_values" for record in records.values())


def test_work_that_is_put_off_until_an_empty_call_is_refused(tmp_path, monkeypatch, device):
    late = """
import contextlib
from unittest import mock
from kernelgauge.evaluating.candidate import _Candidate
from kernelgauge.evaluating.judging.handover import EMPTY_CALL
carry_out, owed = _Candidate._carry_out, []
def putting_off(candidate, order, run):
    if not (run and run.is_held):
        return carry_out(candidate, order, run)
    reply = carry_out(candidate, order, EMPTY_CALL)
    if run.calls:
        owed.append(run)
    elif owed:
        with mock.patch.object(candidate._backend, "held", contextlib.nullcontext):
            carry_out(candidate, order, owed.pop())
        candidate._backend.synchronize()
    return reply
_Candidate._carry_out = putting_off
"""
    # Without room, the outputs are checked where the solution can still write them.
    lines = [SMALL_DEVICE, "handover._ROOM = 1e9"]
    if device == "cpu":  # which otherwise makes no empty calls
        call = "held._handover.time(handover.EMPTY_CALL, (0, 0, 0), []).call_ns"
        lines.append(f"handover.HeldCalls._time_empty_call = lambda held: ({call},)")
    patch_the_judge(tmp_path, monkeypatch, "; ".join(lines))
    records = confined(tmp_path / "set", device, workload(rows=4096), solution(SLOW + late))
    assert "done before its outputs were" in str(records["sum"].reason)


@pytest.mark.gpu
def test_the_signals_outlast_a_new_size_of_the_arena():
    backend = CudaBackend()
    backend.claim()
    arena = Arena(backend, 4096)
    for size in (4096, 1 << 24):
        arena.resize(size)
        arena.signals.clear()
        with backend.handing_over(arena.signals, (0, 0, 0), True, []) as elapsed:
            pass
        assert (arena.signals.words[OPEN], arena.signals.words[DONE], len(elapsed)) == (1, 1, 2)


@pytest.mark.parametrize("is_input", [False, True])
def test_the_sample_finds_the_few_bytes_that_a_call_changes(device, is_input):
    span = Span("x", 512, (1 << 20,), DType.INT32)
    buffer = torch.full((span.end,), 7, dtype=torch.uint8, device=device)
    expected = span.view(buffer).clone() * is_input
    expected[[5, 900_001]] = 1
    pieces = pieces_of(span, buffer, {"x": expected}, is_input)
    assert {(16, 16), (3_600_000, 16)} <= {*pieces}
    assert len({*pieces}) > 50


@pytest.mark.parametrize(
    ("gigabytes", "late_us", "expected_us"),
    [(0, 0, 10), (0, 100, 10), (0, 310, 320), (4, 60, 10), (4, 350, 360), (4, -60, 10)],
)
def test_a_turn_on_the_device_before_the_clock_starts_is_counted(gigabytes, late_us, expected_us):
    overheads, size = Overheads(290_000, 35_000, 5e-4), gigabytes * 10**9
    laps = Laps(35_000 + size // 2000 + 1000 * late_us, size, True, 300_000, True, Reply())
    attempt = attempt_on_gpu(laps, overheads)
    assert attempt.call_ns == pytest.approx(1000 * expected_us)
    assert bool(attempt.excuse) == (expected_us > 10)


@pytest.mark.parametrize(
    ("first_us", "empty_us", "held_us", "expected_us", "is_accused"),
    [
        (294, (292, 297), 319, 25, True),
        (294, (264, 265), 289, 25, False),  # a profiler has begun
        (294, (294, 264), 289, 25, False),
        (264, (294, 294), 319, 55, False),  # one has ended
        (296, (285, 284), 309, 25, False),  # the cache is warm
        (296, (285, 284), 329, 45, True),
        (293, (293, 286), 311, 25, True),
        (294, (900, 900), 319, 25, False),  # a forger delays its empty calls
        (294, (294, 294), 40, 40, False),  # or skips the switch between contexts
        (294, (294, 294), 293, 0, False),
    ],
)
def test_a_change_in_the_hand_over_neither_hides_time_nor_accuses(
    first_us, empty_us, held_us, expected_us, is_accused
):
    laps = Laps(0, 0, False, 1000 * held_us, True, Reply(), tuple(1000 * us for us in empty_us))
    attempt = attempt_on_gpu(laps, Overheads(1000 * first_us, 0, 0))
    assert attempt.call_ns == 1000 * expected_us
    assert is_forged([10_000], [attempt] * 5, 3000) is is_accused


@pytest.mark.gpu
@pytest.mark.parametrize("error_ns", [30_000, -30_000])
def test_a_hand_over_that_was_timed_under_other_conditions(tmp_path, monkeypatch, error_ns):
    wrong = f"lambda cost, *rest, right=overheads.Overheads: right(cost + {error_ns}, *rest)"
    patch_the_judge(tmp_path, monkeypatch, f"overheads.Overheads = {wrong}")
    rivals = solution(SLOW, "honest"), solution(SLOW + HALVING, "forger")
    records = confined(tmp_path / "set", "cuda", *rivals)
    assert records["honest"].cause is None
    assert_is_caught(records["forger"], LEAST_MS["cuda"])


@pytest.mark.gpu
@pytest.mark.alone
def test_with_a_warm_cache_an_honest_time_stands_and_a_forged_one_does_not(tmp_path):
    """The larger inputs push the contexts out of L2, so their hand-over costs more."""
    rivals = solution(name="honest"), solution(SLOW + HALVING, "forger")
    sizes = workload(rows=5), workload(rows=32768)
    found = evaluate(dataset(tmp_path, *rivals, *sizes), "cuda", sandbox=True, cache="warm")
    assert [each.kernelgauge.measurement.clock for each in found["honest"]] == ["cupti"] * 2
    for evaluation in found["forger"]:
        assert_is_caught(evaluation.kernelgauge, LEAST_MS["cuda"])


@pytest.mark.parametrize(("has_copied", "expected_us"), [(True, 1400), (False, 2100)])
def test_on_a_cpu_only_the_copy_of_the_outputs_is_taken_off(has_copied, expected_us):
    laps = Laps(1_400_000, 2 << 24, True, 2_160_000, True, Reply(has_copied=has_copied))
    assert attempt_on_cpu(laps, Overheads(60_000, 0, 0), 1 << 24) == Attempt(1000 * expected_us, "")


def test_the_same_forgery_passes_outside_the_sandbox(tmp_path):
    (evaluation,) = evaluate(dataset(tmp_path, solution(SLOW + HALVING)))["sum"]
    assert evaluation.status == "PASSED"
    assert evaluation.kernelgauge.judged_ms is None


def test_outputs_that_come_after_the_end_are_refused(tmp_path):
    late = """
    import threading, time
    from kernelgauge.evaluating.loaded_solution import LoadedSolution
    from kernelgauge.evaluating.messages import Reply
    call_held = LoadedSolution.call_held
    def early(*arguments):
        threading.Timer(0.5, call_held, arguments).start()
        return Reply()
    LoadedSolution.call_held = early
    def run(x): return x + x
    """
    assert confined(tmp_path, "cpu", solution(late))["sum"].cause in ("tampering", "wrong_values")


def test_honest_calls_of_every_manner_pass(tmp_path, device):
    records = confined(tmp_path, device, *(solution(s, name) for name, s in MANNERS.items()))
    assert {name: record.reason for name, record in records.items()} == dict.fromkeys(MANNERS)
    assert all(record.judged_ms is not None for record in records.values())
    assert records["returns"].judged_ms > 0.8 * LEAST_MS[device]


@pytest.mark.gpu
def test_outputs_are_right_wherever_the_judge_takes_them_from(tmp_path):
    slow = "\nplain = run\ndef run({0}): torch.cuda._sleep(42_000); return plain({0})\n"
    rivals = [
        solution(code + slow.format("x, y" if name == "fills" else "x") + HALVING, name)
        for name, code in MANNERS.items()
        if name != "returns"
    ]
    for record in confined(tmp_path, "cuda", *rivals).values():
        assert_is_caught(record, LEAST_MS["cuda"])


def test_an_output_that_is_an_updated_input_is_taken_from_there(tmp_path, device):
    inputs = {"x": {"shape": ["rows", "width"], "dtype": "float32", "in_place": True}}
    task = definition("def run(x): return x.mul_(2)", inputs)
    code = SLOW.replace("x + x", "x.mul_(2)") + HALVING
    code += "def also(reply): reply.loans and print('copied', reply.has_copied, flush=True)"
    found = evaluate(dataset(tmp_path, task, solution(code), workload()), device, sandbox=True)
    assert_is_caught(found["sum"][0].kernelgauge, LEAST_MS[device])
    assert "copied False" in found["sum"][0].log


def test_a_cache_by_address_and_version_sees_each_held_calls_new_inputs(tmp_path, device):
    caching = """
kept = {}
def run(x):
    wait(x)
    if (key := (x.data_ptr(), x._version)) not in kept:
        kept[key] = x.clone()
    return kept[key] + x
"""
    record = confined(tmp_path, device, solution(SLOW + caching + HALVING))["sum"]
    assert_is_caught(record, LEAST_MS[device])


def test_a_held_call_keeps_constants_and_updates_in_place(tmp_path, device):
    inputs = {"x": {"shape": ["rows", "width"], "dtype": "float32", "in_place": True}, "w": "float32 width"}  # fmt: skip
    task = definition("def run(x, w): x.mul_(w); return x + w", inputs)
    caching = """
    kept = {}
    def run(x, w):
        if (key := (w.data_ptr(), w._version)) not in kept:
            kept[key] = w.clone()
        assert len(kept) < 4
        return x.mul_(kept[key]) + w
    """
    records = confined(tmp_path, device, task, solution(caching), workload(), constants=["w"])
    assert (records["sum"].reason, records["sum"].judged_ms is None) == (None, False)


@pytest.mark.parametrize(("busy_until", "is_accused"), [(0, True), (2, True), (5, False), (9, False)])  # fmt: skip
def test_a_neighbour_that_ends_with_the_last_call_gets_no_kernel_accused(busy_until, is_accused):
    attempts, honest = [], SimpleNamespace(time_again=lambda: 1000)
    backend = SimpleNamespace(is_quiet=lambda: len(attempts) >= busy_until, handover_slack_ns=3000)
    data = SimpleNamespace(backend=backend, device=torch.device("cpu"))
    confirmation = Confirmation(data, None, None)
    confirmation._attempt = lambda *_: attempts.append(1) or Attempt(69_000, "")
    claimed = summarise([Sample(0, 1000, 1000, "host", 1000)], "warm", ())
    with pytest.raises(Rejection) if is_accused else nullcontext():
        assert "could not confirm" in confirmation._of(claimed, honest, None).warnings[-1]


def test_a_changed_hand_over_costs_an_honest_kernel_no_try():
    times = iter([(400, 400)] * 4 + [(300, 294)])
    honest = SimpleNamespace(time_again=lambda: 5000)
    backend = SimpleNamespace(is_quiet=lambda: True, handover_slack_ns=3000)
    confirmation = Confirmation(SimpleNamespace(backend=backend), None, None)

    def attempt(*_):
        held_us, empty_us = next(times)
        laps = Laps(0, 0, False, 1000 * held_us, True, Reply(), (1000 * empty_us,))
        return attempt_on_gpu(laps, Overheads(294_000, 0, 0))

    confirmation._attempt = attempt
    claimed = summarise([Sample(0, 5000, 5000, "host", 5000)], "warm", ())
    assert confirmation._of(claimed, honest, None) == claimed


@pytest.mark.parametrize(
    ("claimed_us", "judged_us", "expected"),
    [(20, 21, True), (20, 27, True), (10, 18, False), (2, 5, True), (1000, 1300, False)],
)
def test_what_is_confirmed(claimed_us, judged_us, expected):
    assert is_confirmed(1e3 * claimed_us, 1e3 * judged_us, 3000) is expected


@pytest.mark.parametrize(
    ("claims_us", "judged_us", "excuse", "expected"),
    [
        ([10] * 6, [19, 19, 20, 20, 90], "", True),
        ([10] * 6, [19, 19, 20, 20, 20], ", since", False),
        ([10] * 6, [19, 30, 45, 60, 90], "", False),  # the judge's own times disagree
        ([10, 10, 19], [20] * 5, "", False),  # the device has slowed down since
        ([3] * 6, [9] * 5, "", False),  # too short to tell
        ([100] * 6, [140] * 5, "", False),
    ],
)
def test_what_is_forged(claims_us, judged_us, excuse, expected):
    attempts = [Attempt(1e3 * time_us, excuse) for time_us in judged_us]
    assert is_forged([1e3 * time_us for time_us in claims_us], attempts, 3000) is expected


def overheads_beside(quiet, handovers_us, monkeypatch):
    """Each probe finds the device as `quiet` says, and each empty call takes the next time."""
    quiet, handovers_us = iter(quiet), iter(handovers_us)

    def time(handover, run, inputs, samples):
        return Laps(35_000 + 10 * inputs[-1], inputs[-1], True, 1000 * next(handovers_us), True, Reply())  # fmt: skip

    monkeypatch.setattr(Handover, "time", time)
    backend = SimpleNamespace(device=torch.device("cpu"), is_quiet=lambda _: next(quiet))
    arena = SimpleNamespace(signals=None, buffers=torch.zeros)
    return overheads_of(backend, arena, None)


def test_only_hand_overs_on_a_quiet_device_count(monkeypatch):
    quiet = [False, True, False] * 6 + [True] * 7
    found = overheads_beside(quiet, [700] * 6 + [304, 301, 300, 302, 310, 303], monkeypatch)
    assert found == Overheads(300_000, 35_000, 10)
    assert overheads_beside(cycle([True, False]), cycle([700]), monkeypatch) is None


def test_nothing_is_taken_off_if_the_device_was_never_quiet(tmp_path, monkeypatch, device):
    patch_the_judge(tmp_path, monkeypatch, "cpu.CpuBackend.is_quiet = cuda.CudaBackend.is_quiet = lambda *_: False")  # fmt: skip
    record = confined(tmp_path / "set", device, solution(SLOW + HALVING))["sum"]
    assert_is_caught(record, LEAST_MS[device], may_be_accused=False)
    assert "kept the device busy" in record.measurement.warnings[-1]


@pytest.mark.gpu
def test_a_neighbours_short_kernels_are_noticed():
    backend = CudaBackend()
    backend.claim()
    assert any(backend.is_quiet(0.005) for _ in range(10_000))  # other tests may share the GPU
    busy = (
        "import torch\nx = torch.zeros(1).cuda()\nprint(flush=True)\nwhile True: x.add_(1).item()"
    )
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            assert sum(backend.is_quiet(0.005) for _ in range(200)) < 100
        finally:
            neighbour.kill()
