"""What the machine does is not held against a kernel, and leaves nothing that looks whole."""

import functools
import math
import os
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch
from making import (
    COMMAND,
    cli,
    dataset,
    definition,
    evaluate,
    json_lines,
    result,
    run_at_each_start,
    solution,
    started_cli,
    wait_for,
    workload,
)
from served import Served

import kernelgauge as kg
from kernelgauge.authoring import converting
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.cli.main import main
from kernelgauge.dataset.kernelbench import definition_from
from kernelgauge.dataset.writing import save_file
from kernelgauge.errors import InputError, StorageError, UnavailableError
from kernelgauge.evaluating.sizing import SharedSizing
from kernelgauge.limits import peaks
from kernelgauge.serving.bodies import Submission
from kernelgauge.serving.store import TaskStore
from kernelgauge.timing import series
from kernelgauge.timing.driver import hardware_name
from kernelgauge.timing.series import CROWDED


def pause(command, seconds):
    family = [root := psutil.Process(command.pid), *root.children(recursive=True)]
    for number, wait_s in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0)):
        for process in family:
            process.send_signal(number)
        time.sleep(wait_s)


def test_a_pause_of_the_whole_run_is_no_timeout(tmp_path):
    began = tmp_path / "began"
    source = f"import time\nopen({str(began)!r}, 'w')\nfor _ in range(10): time.sleep(0.1)\ndef run(x): return x + x"
    dataset(tmp_path, solution(source))
    with started_cli("run", tmp_path, "--device", "cpu", "--timeout", "4", "--json") as run:
        wait_for(began.exists)
        pause(run, 5)
        (trace,) = json_lines(run.communicate()[0])
    assert trace["evaluation"]["status"] == "PASSED"


@pytest.mark.parametrize("stage", ["evaluating", "deriving"])
def test_a_pause_is_not_held_against_a_reference(tmp_path, stage):
    began = tmp_path / "began"
    reference = f"""
import os, time, torch
def run(x):
    if not os.path.exists({str(began)!r}):
        open({str(began)!r}, "w")
        for _ in range(10): time.sleep(0.1)
    return x * 2
def get_inputs(): return [torch.randn(8)]
"""
    (tmp_path / "reference.py").write_text(reference)
    (tmp_path / "kernel.py").write_text("def run(x): return x + x")
    dataset(tmp_path / "set", definition(reference))
    files = tmp_path / "kernel.py", "--reference", tmp_path / "reference.py"
    # An evaluation gives its reference twice the timeout and 10 s more.
    command, pause_s = {
        "evaluating": (["run", tmp_path / "set", "--timeout", "2"], 15),
        "deriving": (["check", *files, "--timeout", "10"], 11),
    }[stage]
    with started_cli(*command, "--device", "cpu") as run:
        wait_for(began.exists)
        pause(run, pause_s)
        assert "PASSED" in run.communicate()[0]


def test_children_that_nobody_waits_for_use_up_the_time_limit():
    loop = "import signal, subprocess\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nwhile True: subprocess.run(['timeout', '0.1', 'md5sum', '/dev/zero'])"
    polls = []
    with subprocess.Popen([sys.executable, "-c", loop]) as spinner:
        try:
            with pytest.raises(TimeoutError):
                TimeLimit(1).wait(spinner.pid, lambda s: (polls.append(s), spinner.wait(s)))
        finally:
            spinner.kill()
    assert len(polls) < 16  # four, if it never waits for a core itself


@pytest.mark.parametrize(("name", "status"), [*((name, "PASSED") for name in ("SIGKILL", "SIGINT", "SIGSTOP")), ("SIGSEGV", "RUNTIME_ERROR")])  # fmt: skip
def test_a_signal_that_may_be_from_outside_must_happen_twice(tmp_path, name, status):
    mark = str(tmp_path / "mark")
    source = f"""
        import os, signal
        if not os.path.exists({mark!r}):
            open({mark!r}, "w")
            os.kill(os.getpid(), signal.{name})
        def run(x): return x + x
    """
    assert (
        evaluate(dataset(tmp_path, solution(source)), timeout_seconds=3)["sum"][0].status == status
    )


def test_a_solution_that_always_stops_itself_times_out(tmp_path):
    stops = solution("import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)")
    assert evaluate(dataset(tmp_path, stops), timeout_seconds=1)["sum"][0].status == "TIMEOUT"


def test_peaks_from_a_busy_moment_do_not_last(tmp_path, monkeypatch):
    def launch_ms(time_ms, warnings=(), is_beaten=False):
        found = SimpleNamespace(latency=SimpleNamespace(samples_ms=[time_ms]), warnings=warnings)
        monkeypatch.setattr(peaks, "measure", lambda *arguments, **keywords: found)
        known = peaks.Peaks(torch.device("cpu"), "host")
        assert not is_beaten or [known.doubt(), known.doubt()] == [True, False]
        return known.launch_ms("warm")

    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path))
    assert [launch_ms(9, [CROWDED]), launch_ms(4), launch_ms(1)] == [9, 4, 4]
    assert [launch_ms(1, is_beaten=True), launch_ms(3, is_beaten=True), launch_ms(2)] == [1, 1, 1]


def test_a_servers_times_from_a_busy_moment_do_not_last(tmp_path, quiet_cores):
    def times():
        (trace,) = server.evaluate(solution())["traces"]
        record = kg.Trace(**trace).evaluation.kernelgauge
        return record.measurement, record.reference, record.baseline.measurement

    at_once = "from kernelgauge.timing import series\nseries._RETRY_S = series._RETRY_COSTS = 0"
    with (quiet_cores.parent / "site/sitecustomize.py").open("a") as start:
        start.write(at_once)
    dataset(root := tmp_path / "set")
    quiet_cores.touch()
    with Served(root, tmp_path / "store", "--devices", "cpu", "--baseline", "compile") as server:
        assert [CROWDED in each.warnings for each in times()] == [True] * 3
        quiet_cores.unlink()
        sound = times()
        assert [CROWDED in each.warnings for each in sound] == [False] * 3
        assert times() == sound


@pytest.mark.parametrize(("warnings", "cost_s", "lasts_s"), [([], 9, math.inf), ([CROWDED], 0, 5), ([CROWDED], 9, 90)])  # fmt: skip
def test_cores_that_stay_busy_are_seldom_timed_again(warnings, cost_s, lasts_s, monkeypatch):
    monkeypatch.setattr(series, "time", SimpleNamespace(monotonic=lambda: 100))
    assert series.expiry_of(SimpleNamespace(warnings=warnings), cost_s) == 100 + lasts_s


def test_a_result_that_beats_the_stored_peaks_has_them_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE_PATH", str(tmp_path / "cache"))
    slowed = "from kernelgauge.limits.peaks import Peaks; import torch; Peaks._time_ms = lambda *a, **k: 1e3; "
    slowed += "found = Peaks(torch.device('cpu'), 'host'); found.launch_ms('warm'), found.cache_bytes_per_s()"
    subprocess.run([sys.executable, "-c", slowed], check=True)
    assert evaluate(dataset(tmp_path / "set"))["sum"][0].kernelgauge.limit.launch_ms < 1e3


def test_an_interrupted_convert_leaves_an_empty_folder(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(converting, "write_solution", interrupt)
    with pytest.raises(KeyboardInterrupt):
        converting.convert(dataset(tmp_path / "old"), tmp_path / "new")
    assert not [*(tmp_path / "new").iterdir()]


def test_the_draft_of_a_killed_convert_is_named(tmp_path):
    (tmp_path / "new/.a1b2.part").mkdir(parents=True)
    with pytest.raises(kg.KernelgaugeError, match=r"a1b2\.part: .*was killed; remove it"):
        converting.convert(dataset(tmp_path / "old"), tmp_path / "new")


def test_two_writers_of_one_file_do_not_collide(tmp_path):
    versions = [bytes([n]) * 200_000 for n in range(4)] * 20
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda data: save_file(tmp_path / "page", data), versions))
    assert [path.read_bytes() in versions for path in tmp_path.iterdir()] == [True]


def test_a_full_disk_gives_a_message_and_leaves_no_draft(tmp_path):
    dataset(tmp_path / "set")
    assert cli("run", tmp_path / "set", "--device", "cpu").returncode == 0
    command = [*COMMAND, "report", "best", tmp_path / "set"]
    for flags in ([], ["--json"]):
        with open("/dev/full", "w") as full:  # noqa: PTH123
            done = subprocess.run(
                [*command, *flags], stdout=full, stderr=subprocess.PIPE, text=True
            )
        assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "free space" in done.stderr
    assert subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command]).returncode == 0
    page = [*COMMAND, "report", "html", tmp_path / "set", "--output", tmp_path / "out/page.html"]
    assert subprocess.run(["prlimit", "--fsize=1000", *page], capture_output=True).returncode == 1
    assert os.listdir(tmp_path / "out") == []  # noqa: PTH208


@pytest.mark.parametrize("gets_a_task", [True, False])
def test_the_store_says_when_it_cannot_be_written(tmp_path, gets_a_task):
    with closing(TaskStore(tmp_path / "tasks")) as store:
        store._database.execute("PRAGMA busy_timeout = 0")
        with closing(sqlite3.connect(tmp_path / "tasks")) as other, pytest.raises(StorageError):
            other.execute("BEGIN IMMEDIATE")
            try:
                store.add(Submission(solution=solution()), "key", 9)
            finally:
                assert store.count_unfinished() == 0 and "can't be used" in store.current_fault()
        assert store.count_unfinished() == 0 and "can't be used" in store.fault
        if gets_a_task:
            store.add(Submission(solution=solution()), "key", 9)
            assert store.fault is None
        assert store.current_fault() is None


def test_another_makers_gpu_is_refused_and_not_timed_by_its_launch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(UnavailableError, match="not ROCm"):
        kg.measure(abs, -1)


def test_a_run_with_a_torch_for_rocm_does_not_take_the_cpu_in_silence(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.version.hip = '7.0'")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    dataset(tmp_path / "set")
    done = cli("run", tmp_path / "set", env=variables)
    assert done.returncode == 2 and "this torch is for ROCm" in done.stderr


def test_a_retired_rejection_counts_nowhere_until_its_file_is_removed(tmp_path):
    def statuses():
        return [t.evaluation.status.value for t in kg.TraceSet.from_path(tmp_path).traces["double"]]

    opened = dataset(tmp_path, workload(rows=5), workload(rows=6))
    rejected = functools.partial(result, hardware=hardware_name(None))
    opened.add_traces([rejected(status="TIMEOUT"), rejected(status="RUNTIME_ERROR", rows=6)])
    (stored,) = tmp_path.glob("traces/**/*.jsonl")
    before = stored.read_bytes()
    assert main(["retire", str(tmp_path), "sum", "--status", "timeout"]) == 0
    assert statuses() == ["RUNTIME_ERROR"] and stored.read_bytes() == before
    assert main(["retire", str(tmp_path), "sum", "--status", "timeout"]) == 2
    assert main(["run", str(tmp_path), "--resume", "--device", "cpu"]) == 0
    assert statuses() == ["RUNTIME_ERROR", "PASSED"]
    next(tmp_path.glob("retired/*.json")).unlink()
    assert statuses() == ["TIMEOUT", "RUNTIME_ERROR", "PASSED"]


def test_a_reference_that_hangs_is_not_tried_on_larger_workloads(tmp_path):
    log = tmp_path / "sizes"
    hangs = f"""
        import ctypes
        def run(x):
            print(len(x), file=open({str(log)!r}, "a"), flush=True)
            while len(x) > 2: ctypes.CDLL(None).sleep(99)
            return x * 2
    """
    sizes = [workload(rows=rows) for rows in (5, 6, 4, 3, 2)]
    found = evaluate(dataset(tmp_path / "set", definition(hangs), *sizes), timeout_seconds=0.5)
    assert len(found["sum"]) == 1 and set(log.read_text().split()) == {"5", "2", "3"}


def test_tasks_that_wait_for_one_hanging_problem_share_its_fault():
    def hang(order, limit_s):
        attempts.append(order)
        time.sleep(1)
        raise InputError("its process ran out of time")

    attempts, sizing = [], SharedSizing(hang)
    problem = definition_from("hangs", "class Model: pass\ndef get_inputs(): hang()")
    with ThreadPoolExecutor(4) as threads:
        tasks = [threads.submit(sizing.size, problem, 1) for _ in range(4)]
    assert all("ran out of time" in str(task.exception()) for task in tasks) and len(attempts) == 1
    with pytest.raises(InputError):
        sizing.size(problem, 1)
    assert len(attempts) == 2


def test_a_solutions_children_end_with_a_killed_fork_server(tmp_path):
    note = tmp_path / "child"
    source = f"""
        import os, pathlib, subprocess, time
        if not os.path.exists({str(note)!r}):
            child = subprocess.Popen(["sleep", "120"], start_new_session=True)
            pathlib.Path({str(note)!r}).write_text(f"{{child.pid}} {{os.getppid()}}")
            time.sleep(120)
        def run(x): return x + x
    """
    dataset(tmp_path, solution(source))
    with started_cli("run", tmp_path, "--device", "cpu") as run:
        pids = wait_for(lambda: note.exists() and note.read_text().split())
        child, server = (psutil.Process(int(pid)) for pid in pids)
        server.kill()
        run.communicate()
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


WITHOUT_IPC = """
from cuda.bindings import driver
driver.{} = lambda *arguments: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cuIpcGetMemHandle", "cuIpcOpenMemHandle"])
def test_without_cuda_ipc_the_hosts_memory_is_shared(tmp_path, monkeypatch, call):
    run_at_each_start(WITHOUT_IPC.format(call), tmp_path, monkeypatch)
    opened = dataset(tmp_path / "set", solution(), solution("def run(x): return x + 0", "wrong"))
    found = {name: results[0].status for name, results in evaluate(opened, "cuda").items()}
    assert found == {"sum": "PASSED", "wrong": "INCORRECT_NUMERICAL"}
