"""A solution that compiles in its own turn is parked, and the GPU goes on with others."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from making import dataset, definition, evaluate, run_at_each_start, solution, wait_for, workload

from kernelgauge.building import cache
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.evaluating import parking
from kernelgauge.evaluating.parking import BarrierControl

# Its `use` stands for a call to CUDA. The solution's part is compiled as one of the sources.
CANDIDATE = """
import os, pathlib, select, subprocess, sys, time
from kernelgauge.building import cache
from kernelgauge.evaluating import parking

parking._ARMING_S = 0
def watch_calls(on_call):
    global use
    use = lambda inside=lambda: None: (on_call(False), inside(), on_call(True))
    return True

def work():
    while not select.select([0], [], [], 0)[0]:
        pass

use = None
with parking.Barrier(int(sys.argv[1]), pathlib.Path.cwd()).arming(watch_calls):
    while use is None:
        time.sleep(0.01)
    print("armed", flush=True)
    exec(compile(sys.argv[2], str(cache.sources_root() / "solution.py"), "exec"))
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(parking, "_QUIET_S", 0.2)

    def started(source):
        control, command = BarrierControl(), [sys.executable, "-c", CANDIDATE]
        stack.callback(os.close, control.descriptor)
        (own := tmp_path / "own").mkdir()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": own}
        command += [str(control.descriptor), source.format(shared=tmp_path / "shared")]
        child = subprocess.Popen(command, pass_fds=[control.descriptor], **pipes)
        stack.enter_context(child)
        stack.callback(child.kill)
        assert child.stdout.readline() == "armed\n"
        return control, child

    with ExitStack() as stack:
        yield started


def park(control, child):
    wait_for(lambda: control.try_to_park(child.pid, lambda: True))


def has_stopped_compiling(control, child, seconds=1000):
    limit = TimeLimit(seconds)
    return wait_for(lambda: not control.is_compiling(child.pid, limit))


@pytest.mark.parametrize(
    "then", ["use(pathlib.Path('{shared}').touch)", "open('{shared}', 'w')", "os.system('touch {shared}')"]
)  # fmt: skip
def test_a_parked_process_waits_before_the_gpu_or_a_shared_file(start, tmp_path, then):
    own = "open('kernel.cu', 'w'); subprocess.run(['c++', '--version', f'-o{{os.getcwd()}}/a'], stdout=-3)"
    control, child = start(f"{own}\nwith cache.extensions_folder('parked'): work(); {then}")
    park(control, child)
    child.stdin.close()
    assert has_stopped_compiling(control, child)
    with cache.extensions_folder("parked"):  # a twin can take its turn
        time.sleep(0.2)
        assert not (tmp_path / "shared").exists()
    control.open()
    assert child.wait(60) == 0 and (tmp_path / "shared").exists()


def test_a_parked_process_that_has_finished_waits_too(start):
    control, child = start("work()")
    park(control, child)
    child.stdin.close()
    assert has_stopped_compiling(control, child)
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0.5)


def test_its_limit_runs_down_while_it_is_parked(start):
    control, child = start("work()")
    park(control, child)
    assert has_stopped_compiling(control, child, seconds=0.3)


def test_its_wait_at_the_barrier_costs_it_nothing(start, monkeypatch):
    control, child = start("work()")
    park(control, child)
    parked_s, limit = time.monotonic(), TimeLimit(100)
    child.stdin.close()
    wait_for(lambda: control._words[parking._WAITING])
    # As if many cores had worked for it, and the judge had then been busy with another.
    monkeypatch.setattr(parking, "cpu_seconds", lambda pid: 1e6)
    monkeypatch.setattr(parking, "time", SimpleNamespace(monotonic=lambda: parked_s + 1000))
    assert not control.is_compiling(child.pid, limit) and not limit.is_used_up


@pytest.mark.parametrize(
    ("source", "is_device_quiet"),
    [
        ("work()", False),
        ("while True: use()", True),
        ("use(work)", True),
        ("time.sleep(60)", True),
        ("open('{shared}', 'w'); work()", True),
        ("subprocess.run(['c++', '--version', '-o{shared}']); work()", True),
        ("os.system('c++ --version ../kernel.so'); work()", True),
        ("os.system('c++ --version && true'); work()", True),
    ],
    ids=[
        "kernel runs",
        "calls",
        "in a call",
        "sleeps",
        "writes",
        "builds there",
        "builds above",
        "runs",
    ],
)
def test_none_is_parked_that_uses_the_gpu_idles_or_shares_files(start, source, is_device_quiet):
    control, child = start(source)
    deadline = time.monotonic() + 0.6
    while time.monotonic() < deadline:
        assert not control.try_to_park(child.pid, lambda: is_device_quiet)
        time.sleep(0.05)
    assert child.poll() is None


# The CPU never parks, since a compiler would slow what is timed there. Here it stands in for a GPU.
PARKING_CPU = """
import os
if "KERNELGAUGE_FORK_SERVER" in os.environ:
    from kernelgauge.backends.cpu import CpuBackend
    from kernelgauge.evaluating import parking
    from kernelgauge.timing.launchers import LaunchWatch
    parking._ARMING_S, parking._QUIET_S = 0.1, 0.2
    CpuBackend.can_park, CpuBackend.is_quiet = True, lambda _: True
    LaunchWatch.watch_calls = lambda *_: True
"""


@pytest.fixture
def parks(device, tmp_path, monkeypatch):
    if device == "cpu":
        run_at_each_start(PARKING_CPU, tmp_path, monkeypatch)
    return device


# It can't finish before the other solution has had its turn. Only parking gives it that.
WAITING = """
import os, time
def compile_():
    ones = torch.ones(1, device={device!r})
    while not os.path.exists({sign!r}):
        pass
    ones.mul_(1) if ones.is_cuda else open({sign!r}, "w").close()
    print("launched at", time.monotonic())
    return ones.item()
{body}
"""
SIGNING = """
import time
open({sign!r}, "w").close()
time.sleep(0.3)
print("loaded at", time.monotonic())
def run(x): return x + x
"""
BODIES = {
    "loading": ("one = compile_()\ndef run(x): return x + one * x", None),
    "first call": ("import functools\nonce = functools.cache(compile_)\ndef run(x): y = x * 1; return once() * x + y", None),
    "after many calls": ("import functools\nonce = functools.cache(lambda x: [x.mul(1).cpu() for _ in range(40_000)] and compile_())\ndef run(x): return once(ONE) * x + x\nONE = torch.ones(1, device='cuda' if torch.cuda.is_available() else 'cpu')", None),
    "torch.compile": ("import functools\nonce, twice = functools.cache(compile_), torch.compile(lambda x: x + x)\ndef run(x): y = twice(x); once(); return y", None),
    "wrong at first": ("calls = []\ndef run(x): return x + x if calls else calls.append(compile_()) or x", "wrong_values"),
    "raises": ("def run(x): compile_(); raise ValueError", "exception"),
    "crashes": ("def run(x): compile_(); os.abort()", "crash"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("case", "isolated"), [*((case, False) for case in BODIES), ("loading", True), ("first call", True)]
)  # fmt: skip
def test_others_are_judged_meanwhile_and_its_own_verdict_is_the_same(
    parks, tmp_path, case, isolated
):
    if (parks, case) == ("cpu", "torch.compile"):
        pytest.skip("takes long, and shows only that CUPTI still tells of each call")
    (body, cause), sign = BODIES[case], str(tmp_path / "sign")
    slow = solution(WAITING.format(sign=sign, body=body, device=parks), "a")
    records = slow, solution(SIGNING.format(sign=sign), "b"), workload(rows=3), workload(rows=5)
    settings = {"timeout_seconds": 45, "use_isolated_runner": isolated}
    found = evaluate(dataset(tmp_path / "set", *records), parks, **settings)
    assert [result.kernelgauge.cause for result in found["b"]] == [None, None]
    assert found["a"][0].kernelgauge.cause == cause, found["a"][0].log
    (launched,), (loaded,) = (re.findall(r"ed at ([\d.]+)", found[name][0].log) for name in "ab")
    assert float(launched) > float(loaded)


WORKING = """
import functools, time
@functools.cache
def compile_():
    while time.process_time() < started + (2.5 if torch.cuda.is_available() else 1): pass
started = time.process_time()
def run(x): compile_(); return x + x
"""


def test_its_first_call_keeps_its_inputs_though_they_can_not_be_made_again(parks, tmp_path):
    task = definition("""
        import numpy
        def run(x): return x * 2
        def make(axes, device): return {"x": torch.tensor(numpy.random.default_rng().random((5, 64))).float().to(device)}
    """).model_copy(update={"custom_inputs_entrypoint": "make"})
    found = evaluate(dataset(tmp_path / "set", task, solution(WORKING, "a"), solution()), parks)
    assert [result.kernelgauge.reason for (result,) in found.values()] == [None, None]


def test_two_that_end_each_others_processes_both_finish(parks, tmp_path):
    replacing = "torch.backends.cudnn.benchmark = True\ndef run(x): return x * 2  # "
    tasks = [definition(replacing + name, name=name) for name in "ab"]
    solutions = [solution(f"{WORKING}# {name}", name, name) for name in "ab"]
    found = evaluate(dataset(tmp_path / "set", *tasks, *solutions, *map(workload, "ab")), parks)
    assert [result.status for (result,) in found.values()] == ["PASSED"] * 2


def test_a_twin_does_not_wait_for_the_lock_of_one_that_is_parked(parks, tmp_path):
    source = f"{WORKING}compile_()\nprint('.' * 10**6)"
    twins = dataset(tmp_path / "set", solution(source, "a"), solution(source, "b"))
    found = evaluate(twins, parks, timeout_seconds=20)
    assert [result.status for (result,) in found.values()] == ["PASSED"] * 2


def test_a_hang_on_the_host_is_a_timeout_though_it_is_parked(parks, tmp_path):
    hanging = solution("def run(x):\n    while True: pass", "a")
    found = evaluate(dataset(tmp_path / "set", hanging, solution()), parks, timeout_seconds=3)
    assert [found[name][0].status for name in ("a", "sum")] == ["TIMEOUT", "PASSED"]


@pytest.mark.gpu
def test_none_is_parked_while_its_kernel_runs(tmp_path, caplog):
    caplog.set_level("DEBUG", "kernelgauge")
    source = """
        import time
        torch.cuda._sleep(8 * 10**9)
        end = time.monotonic() + 3
        while time.monotonic() < end: pass
        def run(x): return x + x
    """
    (result,) = evaluate(dataset(tmp_path, solution(source)), "cuda")["sum"]
    assert result.status == "PASSED" and ", parked" not in caplog.text
