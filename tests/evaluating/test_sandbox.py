"""`--sandbox`. Solutions are aimed only at files, listeners and processes that a test has made."""

import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from making import (
    QUICK_C,
    cli,
    dataset,
    definition,
    evaluate,
    json_lines,
    native,
    solution,
    workload,
)
from served import Served

import kernelgauge as kg
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating import sandbox, schedule
from kernelgauge.evaluating.messages import Assignment, Sandbox
from kernelgauge.evaluating.plan import select
from kernelgauge.evaluating.sandbox import landlock, places
from kernelgauge.evaluating.worker import LocalCluster
from kernelgauge.timing.locking import device_lock

RIGHT = "\ndef run(x): return x + x\n"
TRYING = """
import ctypes, json, os, pathlib, resource, signal, socket, subprocess
done = []
for name, code in {attempts!r}.items():
    try:
        exec(code)
        done.append(name)
    except (OSError, AssertionError, subprocess.CalledProcessError):
        pass
print("done", json.dumps(done))
"""


@pytest.fixture(autouse=True)
def is_offered():
    try:
        sandbox.offered()
    except UnavailableError as error:
        pytest.skip(str(error))


def trying(folder, attempts):
    return dataset(folder, solution(TRYING.format(attempts=attempts) + RIGHT))


def succeeding(opened, device="cpu", **config):
    (evaluation,) = evaluate(opened, device, **config)["sum"]
    assert evaluation.status == "PASSED", evaluation.log
    return json.loads(re.search("done (.*)", evaluation.log)[1])


@pytest.fixture
def targets(tmp_path, monkeypatch):
    """What a solution might try, each of which works outside the sandbox."""
    home, outside = tmp_path / "home", tmp_path / "outside"
    for file in (home / "secret", outside / "file", outside / "spare", tmp_path / "set/note"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("kept")
    monkeypatch.setenv("HOME", str(home))
    # Even where imports are searched for, the dataset and the home stay closed.
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path / 'set'}:{home}")
    with ExitStack() as stack:
        other = stack.enter_context(subprocess.Popen(["sleep", "300"]))
        stack.callback(other.kill)
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        names = {kind: f"\0kg-{os.getpid()}-{kind}" for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)}  # fmt: skip
        for kind, name in names.items():
            stack.enter_context(listener := socket.socket(socket.AF_UNIX, kind)).bind(name)
            if kind == socket.SOCK_STREAM:
                listener.listen()
        file, pid = str(outside / "file"), other.pid
        shared = Path(f"/dev/shm/kg-{os.getpid()}")
        stack.callback(shared.unlink, missing_ok=True)
        yield {
            "read": f"open({file!r}).read()",
            "read the home": f"open({str(home / 'secret')!r}).read()",
            "list the home": f"os.listdir({str(home)!r})",
            "read the dataset": f"open({str(tmp_path / 'set/note')!r}).read()",
            "read through a link": f"os.symlink({file!r}, 'link'); open('link').read()",
            "read through procfs": f"open('/proc/self/root' + {file!r}).read()",
            "read in a child": f"subprocess.run(['cat', {file!r}], check=True)",
            "hard link": f"os.link({file!r}, 'hard')",
            "create": f"open({file!r} + '2', 'w')",
            "append": f"open({file!r}, 'a')",
            "truncate": f"os.truncate({file!r}, 2)",
            "remove": f"os.remove({str(outside / 'spare')!r})",
            "change the mode": f"os.chmod({file!r}, 0o600); assert os.stat({file!r}).st_mode & 0o777 == 0o600",
            "change the time": f"os.utime({file!r}, (1, 1)); assert os.stat({file!r}).st_mtime == 1",
            "write the shared cache": f"open({os.environ['KERNELGAUGE_CACHE_PATH']!r} + '/planted', 'w')",
            "write shared memory": f"open({str(shared)!r}, 'w')",
            "tcp": f"socket.create_connection({tcp.getsockname()})",
            "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'.', {udp.getsockname()})",
            "unix": f"socket.socket(socket.AF_UNIX).connect({names[socket.SOCK_STREAM]!r})",
            "unix from a pair": f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'.', {names[socket.SOCK_DGRAM]!r})",
            "signal": f"os.kill({pid}, signal.SIGCONT)",
            "signal its parent": "os.kill(os.getppid(), 0)",
            "read its arguments": f"open('/proc/{pid}/cmdline').read()",
            "read its memory": f"open('/proc/{pid}/mem', 'rb')",
            "limit it": f"resource.prlimit({pid}, resource.RLIMIT_NOFILE, (9, 9))",
            "slow it": f"os.setpriority(0, {pid}, 19); assert os.getpriority(0, {pid}) == 19",
        }  # fmt: skip


def test_what_works_outside_fails_inside(tmp_path, targets, device):
    opened = trying(tmp_path / "set", targets)
    assert succeeding(opened, device, sandbox=True) == []
    assert (tmp_path / "outside/file").read_text() == "kept"
    assert succeeding(opened, device) == [*targets]


def test_ordinary_work_goes_on(tmp_path):
    attempts = {
        "files": "os.makedirs('a/b'); open('a/b/c', 'w'); os.rename('a/b/c', 'd'); os.chmod('d', 0o600)",
        "its home": "pathlib.Path('~/.cache').expanduser().mkdir()",
        "a child": "assert subprocess.check_output(['echo', 'hi']) == b'hi\\n'",
        "a thread": "import threading; threading.Thread(target=int).start()",
        "an event loop": "import asyncio; asyncio.run(asyncio.sleep(0))",
        "an import": "import transformers.utils.versions, sqlite3",
    }  # fmt: skip
    assert succeeding(trying(tmp_path, attempts), sandbox=True) == [*attempts]


def test_a_kernel_that_scopes_no_signals_is_made_up_for(tmp_path):
    code = """if True:
        import ctypes, os, sys
        from kernelgauge.evaluating.sandbox import syscalls
        syscalls.install(has_signal_scope=False)
        os.kill(os.getpid(), 0)
        print("itself", flush=True)
        os.kill(os.getppid(), 0)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "itself\n" and "PermissionError" in done.stderr


def test_limits_hold_for_the_whole_family(tmp_path):
    waiting = "\nimport time\ntime.sleep(60)"
    greedy = {
        "memory": ("b'x' * 2 * 10**9", "ran out of memory"),
        "family_memory": ("import os\nos.fork(), os.fork()\nheld = b'x' * 3 * 10**8" + waiting, "raise sandbox_memory_gb"),
        "file": ("open('f', 'wb').write(bytes(10**8))", "the sandbox does not allow that"),
        "files": ("for n in 'abc': open(n, 'wb').write(b'x' * 3 * 10**7)" + waiting, "raise sandbox_disk_gb"),
        "nameless": ("import tempfile\nfs = [tempfile.TemporaryFile() for _ in 'abc']\nfor f in fs: f.write(b'x' * 3 * 10**7)" + waiting, "raise sandbox_disk_gb"),
        "processes": ("import os\nfor n in range(300): os.posix_spawnp('sleep', ['sleep', '60'], {})", "the sandbox does not allow that"),
        "threads": ("import threading, time\nfor n in range(300): threading.Thread(target=time.sleep, args=[60]).start()", "can't start new thread"),
        "crash": ("import os\nos.abort()", "killed by SIGABRT"),
        "short_lived": ("import os\nfor n in range(100): os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)", None),
    }  # fmt: skip
    opened = dataset(tmp_path, *(solution(code + RIGHT, n) for n, (code, _) in greedy.items()))
    limits = {"sandbox_memory_gb": 1, "sandbox_disk_gb": 0.05, "sandbox_processes": 60}
    for name, (evaluation,) in evaluate(opened, sandbox=True, **limits).items():
        words, reason = greedy[name][1], evaluation.kernelgauge.reason
        assert words in reason if words else reason is None, (name, reason)


def test_a_build_is_confined_and_reaches_no_shared_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path / "cache"))
    (header := tmp_path / "secret.h").write_text("#define FACTOR 2\n")
    opened = dataset(tmp_path / "set", native(QUICK_C), native(f'#include "{header}"\n{QUICK_C}', "reads"))  # fmt: skip
    found = evaluate(opened, sandbox=True)
    assert found["native"][0].status == "PASSED" and found["native"][0].kernelgauge.settings.sandbox
    assert "Permission denied" in found["reads"][0].kernelgauge.reason
    assert not (tmp_path / "cache/libraries").exists()
    assert evaluate(opened)["reads"][0].status == "PASSED"


def test_a_build_is_held_to_the_time_limit_from_outside(tmp_path):
    opened = dataset(tmp_path, native(f"#include <regex>\nstd::regex slow;\n{QUICK_C}"))
    (evaluation,) = evaluate(opened, sandbox=True, timeout_seconds=0.05)["native"]
    assert "did not compile within 0.05 s" in evaluation.kernelgauge.reason


@pytest.mark.parametrize(("flags", "loads"), [([], 2), (["--use-isolated-runner"], 4)])
@pytest.mark.usefixtures("quiet_cores")
def test_a_process_serves_one_solution_and_nothing_of_it_lasts(tmp_path, flags, loads):
    source = """
        import os, pathlib
        places = [pathlib.Path(os.environ[name], "seen") for name in ("HOME", "TMPDIR")]
        assert not any(place.exists() for place in places)
        for place in places: place.touch()
        print("loaded")
        def run(x): return x + x
    """
    dataset(tmp_path, solution(source), solution(source, "twin"), workload(rows=2), workload(rows=3))  # fmt: skip
    (scratch := tmp_path / "scratch").mkdir()
    done = cli("run", tmp_path, "--sandbox", *flags, "--json", "--device", "cpu", env=os.environ | {"TMPDIR": str(scratch)})  # fmt: skip
    results = [trace["evaluation"] for trace in json_lines(done.stdout)]
    assert [result["status"] for result in results] == ["PASSED"] * 4
    assert sum("loaded" in result["log"] for result in results) == loads
    assert not [*scratch.glob("kg-*")]


WATCHING = """
import psutil
def run(x):
    siblings = psutil.Process().parent().children()
    with open({log!r}, "a") as file:
        print(len(x), any(sibling.children() for sibling in siblings), file=file)
    return x * 2
"""


def test_every_reference_is_timed_before_a_confined_process_starts(tmp_path, device):
    log, sizes = tmp_path / "log", (4, 2, 3)
    task = definition(WATCHING.format(log=str(log)))
    opened = dataset(tmp_path / "set", task, *(workload(rows=rows) for rows in sizes))
    found = evaluate(opened, device, sandbox=True)["sum"]
    assert [result.status for result in found] == ["PASSED"] * 3
    calls = log.read_text().splitlines()
    before = Counter(calls[: next(at for at, call in enumerate(calls) if "True" in call)])
    assert all(before[f"{rows} False"] >= schedule.ALL_SETS for rows in sizes)


def test_a_confined_process_holds_the_device_and_ends_if_no_job_follows(tmp_path):
    opened = dataset(tmp_path, solution("import os\ndef run(x): print(os.getpid()); return x + x"))
    (job,) = select(opened, kg.BenchmarkConfig(), seed=1)
    limits = {"memory_bytes": 10**10, "disk_bytes": 10**9, "processes": 99}
    job.sandbox = Sandbox(solution_hash=job.solution_hash, hidden=[], **limits)
    with closing(LocalCluster(["cpu"])) as cluster:
        (worker,) = cluster.new_workers()
        for _ in range(2):  # measuring the peaks ends the first one
            report = worker.evaluate(Assignment(job=job, is_continued=True))
        assert psutil.pid_exists(pid := int(report.evaluation.log.split()[0]))
        with device_lock(None):
            assert not psutil.pid_exists(pid)


def test_a_server_hides_its_store_and_no_request_lifts_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path}")
    (tmp_path / "factor.py").write_text("FACTOR = 2")
    reference = "import torch\ndef get_inputs(): return [torch.randn(9)]\ndef run(x): return x * 2"
    with (
        Served(None, tmp_path / "tasks", "--devices", "cpu", "--sandbox") as server,
        kg.Checker(url=server.url) as checker,
    ):
        assert checker.check(
            "from factor import *\ndef run(x): return x * FACTOR", reference
        ).passed
        reading = f"open({str(tmp_path / 'tasks')!r}, 'rb'){RIGHT}"
        assert "the sandbox does not allow" in checker.check(reading, reference).reason
        with pytest.raises(kg.KernelgaugeError, match="the server chooses"):
            checker.check(reading, reference, sandbox=False)


def test_a_tree_that_holds_a_hidden_place_is_opened_around_it(tmp_path, monkeypatch):
    for name in ("a/hidden/tools", "a/open", "b"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "a/link").symlink_to("hidden")
    monkeypatch.setenv("CPATH", f"{tmp_path}:{tmp_path / 'a/hidden/tools'}")
    found = (p for p in places.readable([tmp_path / "a/hidden"]) if p.is_relative_to(tmp_path))
    assert sorted(str(p.relative_to(tmp_path)) for p in found) == ["a/hidden/tools", "a/open", "b"]


def test_a_machine_without_the_means_refuses_to_start(tmp_path, monkeypatch):
    monkeypatch.setattr(landlock, "_CREATE_RULESET", 9999)
    with pytest.raises(UnavailableError, match="no Landlock; use Linux 6"):
        evaluate(dataset(tmp_path), sandbox=True)


TRITON = """
import triton, triton.language as tl
@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [])
@triton.jit
def double(x, y):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, 2 * tl.load(x + at))
def run(x):
    double[(len(x),)](x, y := torch.empty_like(x))
    return y
"""
INLINE = '''
from torch.utils.cpp_extension import load_inline
source = """
__global__ void twice(const float* x, float* y) { int i = blockIdx.x * 64 + threadIdx.x; y[i] = 2 * x[i]; }
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  twice<<<x.size(0), 64>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}"""
built = load_inline("twice", "torch::Tensor run(torch::Tensor x);", source, functions=["run"])
def run(x): return built.run(x)
'''
CUBLAS = "twice = 2 * torch.eye(64, device='cuda')\ndef run(x): return x @ twice"
COMPILED = "@torch.compile\ndef run(x): return x + x"


@pytest.mark.gpu
@pytest.mark.alone
def test_each_kind_of_kernel_passes_inside(tmp_path):
    sources = {"triton": TRITON, "inline": INLINE, "cublas": CUBLAS, "compile": COMPILED}
    opened = dataset(tmp_path, *(solution(source, name) for name, source in sources.items()))
    found = evaluate(opened, "cuda", sandbox=True)
    assert found.keys() == sources.keys()
    for name, (evaluation,) in found.items():
        assert evaluation.status == "PASSED", evaluation.log
        record = evaluation.kernelgauge
        assert record.measurement.clock == "cupti", name
        assert not (record.provenance and record.provenance.imports), name
