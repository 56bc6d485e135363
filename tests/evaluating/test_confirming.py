"""In the sandbox, the judge's own clock confirms a time. Only lower bounds of times are asserted."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from making import dataset, definition, evaluate, solution, workload

from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating import sandbox
from kernelgauge.evaluating.judging.confirming import Attempt, Confirmation, is_confirmed, is_forged
from kernelgauge.evaluating.rejection import Rejection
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
        sample.called_ns += sample.host_ns // 2
        sample.device_ns = sample.device_ns and sample.device_ns // 2
    also(reply)
    send(channel, reply)
Channel.send = halving
def also(reply): pass
"""
FORGERS = {
    "halves": "",
    "blames a conversion": "def also(reply): reply.has_converted = True",
    "waits for the device": "plain = run\ndef run(x): x.sum().item(); return plain(x)",
    "is done at once": """
from kernelgauge.evaluating.loaded_solution import LoadedSolution
from kernelgauge.evaluating.messages import Reply
LoadedSolution.chain = lambda *_: Reply()
""",
    "remembers answers": """
from kernelgauge.evaluating.calling import Caller
chain, answers = Caller.chain, []
plain = run
def run(x): return answers.append(plain(x)) or answers[-1]
Caller.chain = lambda caller, function, *rest: chain(caller, lambda x: answers[-1], *rest)
""",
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


def test_no_forged_time_stands(tmp_path, device):
    forgers = [solution(SLOW + HALVING + code, name) for name, code in FORGERS.items()]
    records = confined(tmp_path, device, *forgers)
    assert records.pop("is done at once").cause == "wrong_values"
    assert records.pop("remembers answers").cause == "wrong_values"
    for name, record in records.items():
        has_excuse = name == "blames a conversion" or (name != "halves" and device == "cuda")
        if record.cause and not has_excuse:  # on a busy machine, it only gets the judge's time
            assert (record.cause, record.phase) == ("tampering", "timing")
            assert "by the judge's clock" in record.reason
        else:
            assert record.cause is None, record.reason
            assert record.measurement.latency_ms == pytest.approx(record.judged_ms, abs=1e-6)
            assert record.measurement.latency_ms > 0.8 * LEAST_MS[device], name
            assert "could not confirm" in record.measurement.warnings[-1]
            assert record.speedup == Speedup.over(record.reference, record.measurement)


def test_the_same_forgery_passes_outside_the_sandbox(tmp_path):
    (evaluation,) = evaluate(dataset(tmp_path, solution(SLOW + HALVING)))["sum"]
    assert evaluation.status == "PASSED"
    assert evaluation.kernelgauge.judged_ms is None


def test_outputs_that_come_after_the_end_are_refused(tmp_path):
    late = """
    import threading, time
    from kernelgauge.evaluating.loaded_solution import LoadedSolution
    from kernelgauge.evaluating.messages import Reply
    chain = LoadedSolution.chain
    def early(*arguments):
        threading.Timer(0.5, chain, arguments).start()
        return Reply()
    LoadedSolution.chain = early
    def run(x): return x + x
    """
    assert confined(tmp_path, "cpu", solution(late))["sum"].cause in ("tampering", "wrong_values")


def test_honest_calls_of_every_manner_pass(tmp_path, device):
    manners = {
        "returns": SLOW,
        "fills": "def run(x, y): torch.add(x, x, out=y)",
        "permutes": "def run(x): return (x.t().contiguous() * 2).t()",
        "slices": "def run(x): return torch.cat([x + x, x], 1)[:, :64]",
        "waits": "def run(x): return x * (2 + 0 * x.isnan().sum().item())",
        "prints": "def run(x): print('a' * 50_000); return x + x",
    }
    records = confined(tmp_path, device, *(solution(s, name) for name, s in manners.items()))
    assert {name: record.reason for name, record in records.items()} == dict.fromkeys(manners)
    assert all(record.judged_ms is not None for record in records.values())
    assert records["returns"].judged_ms > 0.8 * LEAST_MS[device]


def test_a_chain_keeps_constants_and_updates_in_place(tmp_path, device):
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
def test_a_neighbour_that_ends_with_the_last_chain_gets_no_kernel_accused(busy_until, is_accused):
    attempts, honest = [], SimpleNamespace(time_again=lambda: 1000)
    backend = SimpleNamespace(is_quiet=lambda: len(attempts) >= busy_until)
    data = SimpleNamespace(backend=backend, layout=SimpleNamespace(outputs=()), device=torch.device("cpu"))  # fmt: skip
    confirmation = Confirmation(data, None, None, 64)
    confirmation._attempt = lambda *_: attempts.append(1) or Attempt(69_000, "")
    claimed = summarise([Sample(0, 1000, 1000, "host", 1000)], "warm", ())
    with pytest.raises(Rejection) if is_accused else nullcontext():
        assert "could not confirm" in confirmation.of(claimed, honest).warnings[-1]


@pytest.mark.parametrize(
    ("claimed_us", "judged_us", "expected"),
    [(20, 21, True), (20, 27, True), (10, 18, False), (2, 5, True), (1000, 1300, False)],
)
def test_what_is_confirmed(claimed_us, judged_us, expected):
    assert is_confirmed(1e3 * claimed_us, 1e3 * judged_us) is expected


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
    assert is_forged([1e3 * time_us for time_us in claims_us], attempts) is expected
