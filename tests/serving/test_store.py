"""The task store, and the service's rules for it. `tasks_v1.sql` is version 1: never write it anew."""

import queue
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from dialects import kernelbench
from making import dataset, definition, result, solution, wait_for, workload
from ranked import timed

import kernelgauge as kg
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.serving.bodies import Outcome, Submission
from kernelgauge.serving.service import Service
from kernelgauge.serving.store import TaskStore, UnknownTask

VERSION_1 = Path(__file__).with_name("tasks_v1.sql")


def database(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_version_1_opens(tmp_path):
    with closing(TaskStore(database(tmp_path / "t", VERSION_1.read_text()))) as store:
        done, cut_short = store.task("done"), store.oldest_pending()
        assert (done.status, kg.Trace(**done.traces[0]).is_successful()) == ("completed", True)
        assert Submission.model_validate_json(cut_short.submission).solution == solution()
        assert (store.task("cut-short").status, cut_short.starts) == ("pending", 1)


def test_what_is_not_ours_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "text").write_text("words " * 100)
    for path, words in (
        (
            database(tmp_path / "later", f"{VERSION_1.read_text()} PRAGMA user_version = 3;"),
            "upgrade",
        ),
        (database(tmp_path / "other", "CREATE TABLE work (a)"), "another program's"),
        (tmp_path / "text", "not a database"),
    ):
        before = path.read_bytes()
        with pytest.raises(kg.KernelgaugeError, match=words):
            TaskStore(path)
        assert path.read_bytes() == before


def test_a_failure_is_never_the_answer_to_a_later_submission(tmp_path):
    with closing(TaskStore(tmp_path / "t")) as store:
        first = store.add(Submission(solution=solution()), "key", 9)
        store.finish(store.oldest_pending().number, "key", Outcome(error="no disk"))
        second = store.add(Submission(solution=solution()), "key", 9)
        assert [store.task(task_id).status for task_id in (first, second)] == ["failed", "pending"]


def test_a_growing_store_says_so_and_drops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("kernelgauge.serving.store._GROWTH_BYTES", 250_000)
    with closing(TaskStore(tmp_path / "t")) as store:
        ids = [store.add(Submission(solution=solution()), key, 9) for key in "abcd"]
        for number in (1, 2, 3, 4):
            store.finish(number, None, Outcome(error="e" * 100_000))
        assert [store.task(task_id).status for task_id in ids] == ["failed"] * 4
    assert ["move or delete it" in words for words in caplog.messages] == [True]


def test_only_an_identical_submission_to_an_identical_server_shares_work(tmp_path):
    def unfinished(
        kernel, reference="def run(x): return x * 2", rows=5, op_type="test", **settings
    ):
        blob = {"x": {"type": "safetensors", "path": str(tmp_path / "blob"), "tensor_key": "x"}}
        operator = definition(reference).model_copy(update={"op_type": op_type})
        parts = operator, [], [workload(inputs=blob, rows=rows)]
        opened = kg.TraceSet(None, *({"double": part} for part in parts))
        Service(opened, kg.BenchmarkConfig(**settings), store, 99).submit(
            Submission(solution=kernel)
        )
        return store.count_unfinished()

    with closing(TaskStore(tmp_path / "t")) as store:
        assert [
            unfinished(solution()),
            unfinished(solution(name="other", author="else")),
            unfinished(solution("def run(x): return x")),
            unfinished(solution(), reference="def run(x): return x * 3"),
            unfinished(solution(), rows=6),
            unfinished(solution(), atol=1),
            unfinished(solution(), seed=1),
            unfinished(solution(), op_type="sampling"),
        ] == [1, 1, 2, 3, 4, 5, 6, 7]
        for count, content in enumerate(("one", "other"), 8):
            (tmp_path / "blob").write_text(content)
            assert unfinished(solution()) == unfinished(solution()) == count


def test_a_submission_does_not_wait_for_a_problem_to_be_sized(tmp_path, monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    opened = kg.TraceSet.from_path(kernelbench(tmp_path))
    with closing(TaskStore(tmp_path / "t")) as store:
        for kernel in opened.solutions["7_Layers"][:2] * 2:
            Service(opened, kg.BenchmarkConfig(), store, 9).submit(Submission(solution=kernel))
        assert store.count_unfinished() == 2


@pytest.mark.parametrize(
    ("change", "runs"),
    [({}, 1), ({"hardware": "Joined"}, 2), ({"cause": "out_of_memory"}, 2), ({"log": "edit"}, 2)],
)
def test_a_result_that_another_run_might_not_give_is_not_reused(
    tmp_path, monkeypatch, change, runs
):
    told, finished, blob = [], queue.SimpleQueue(), tmp_path / "blob"

    def run(self, task_set, tell, **options):
        told.append(timed(solution(), rows=5, **change))
        tell(told[-1])
        if "log" in change:
            blob.touch()

    hello = SimpleNamespace(environment=result().evaluation.environment, architecture=None)
    monkeypatch.setattr(Coordinator, "start", lambda self: [hello])
    monkeypatch.setattr(Coordinator, "run", run)
    inputs = {"x": {"type": "safetensors", "path": "../blob", "tensor_key": "x"}}
    opened = dataset(tmp_path / "set", workload(inputs=inputs))
    with (
        closing(TaskStore(tmp_path / "t")) as store,
        closing(Service(opened, kg.BenchmarkConfig(), store, 9)) as service,
    ):
        service.on_finish = finished.put
        service.start()
        service.submit(Submission(solution=solution()))
        finished.get(timeout=60)
        blob.unlink(missing_ok=True)
        task_id = service.submit(Submission(solution=solution())).task_id
        wait_for(lambda: store.task(task_id).status == "completed")
        assert len(told) == runs


def test_work_that_was_running_at_the_servers_deaths_runs_alone_and_then_not_at_all(
    tmp_path, monkeypatch
):
    running, finished = {}, queue.SimpleQueue()

    def run(self, task_set, tell, **options):
        (kernel,) = task_set.solutions["double"]
        running[kernel.name] = sum(store.task(task_id).status == "running" for task_id in ids)
        tell(Skip("double", workload().workload, kernel.name, "evaluated"))

    monkeypatch.setattr(Coordinator, "start", lambda self: [])
    monkeypatch.setattr(Coordinator, "run", run)
    with closing(TaskStore(tmp_path / "t")) as store:
        ids = [store.add(Submission(solution=solution(name=name)), name, 9) for name in "abcd"]
    database(tmp_path / "t", "UPDATE work SET starts = 2 * (key = 'b') + 4 * (key = 'd')")
    with (
        closing(TaskStore(tmp_path / "t")) as store,
        closing(Service(dataset(tmp_path / "set"), kg.BenchmarkConfig(), store, 9)) as service,
    ):
        service.on_finish = finished.put
        service.start()
        assert [finished.get(timeout=60) for _ in ids] == [1, 2, 3, 4]
        assert running == dict.fromkeys("abc", 1) and "died 4 times" in store.task(ids[3]).error


def test_a_task_waits_while_no_device_is_in_service(tmp_path, monkeypatch):
    outages, finished = [UnavailableError("no GPU")] * 2, queue.SimpleQueue()

    def run(self, task_set, tell, **options):
        tell(result())
        if outages:
            raise outages.pop()

    monkeypatch.setattr(Coordinator, "start", lambda self: [])
    monkeypatch.setattr(Coordinator, "run", run)
    monkeypatch.setattr("kernelgauge.serving.service._RETRY_S", 0)
    with (
        closing(TaskStore(tmp_path / "t")) as store,
        closing(Service(dataset(tmp_path / "set"), kg.BenchmarkConfig(), store, 9)) as service,
    ):
        service.on_finish = finished.put
        service.start()
        task_id = service.submit(Submission(solution=solution())).task_id
        finished.get(timeout=60)
        assert (store.task(task_id).status, len(store.task(task_id).traces)) == ("completed", 1)


def test_a_result_keeps_its_hard_inputs_and_provenance(tmp_path):
    provenance = {"configs": [{"kernel": "k", "key": "[1]", "config": "A=1"}]}
    trace = timed(solution(), 1, version=2, variants=["a"], untested=["b"], provenance=provenance)
    with closing(TaskStore(tmp_path / "t")) as store:
        task_id = store.add(Submission(solution=solution()), "key", 9)
        store.finish(1, "key", Outcome(traces=[trace.model_dump(mode="json")]))
        assert kg.Trace(**store.task(task_id).traces[0]) == trace


def test_tasks_expire_by_age_and_by_size_the_oldest_first(tmp_path, monkeypatch):
    def kept():
        return [task_id for task_id in ids if is_known(task_id)]

    def is_known(task_id):
        with suppress(UnknownTask):
            return store.task(task_id)

    clock = SimpleNamespace(time=lambda: 1000.0)
    monkeypatch.setattr("kernelgauge.serving.store.time", clock)
    with closing(TaskStore(tmp_path / "t")) as store:
        for key in (ids := "abcde"):
            store.add(Submission(solution=solution()), key, 9, key)
        for number in (1, 2, 3, 4):
            clock.time = lambda now=1000.0 + number: now
            store.finish(number, None, Outcome(error="e" * 1_000_000))
        store.expire(None, 1)
        assert kept() == [*"abcde"]  # no client has had the time to read them
        clock.time = lambda: 2000.0
        store.expire(998.5, None)
        assert kept() == [*"bcde"]
        store.expire(None, 2_500_000)
        assert kept() == [*"cde"]
        store.expire(1, 1)
        assert kept() == ["e"]


def test_tasks_of_version_1_age_from_the_upgrade(tmp_path, monkeypatch):
    with closing(TaskStore(database(tmp_path / "t", VERSION_1.read_text()))) as store:
        store.expire(3600, None)
        assert store.task("done").traces and not store.cancel("cut-short")[1]
    later = SimpleNamespace(time=lambda: time.time() + 7200)
    monkeypatch.setattr("kernelgauge.serving.store.time", later)
    with closing(TaskStore(tmp_path / "t")) as store, pytest.raises(UnknownTask):
        store.expire(3600, None)
        store.task("done")
