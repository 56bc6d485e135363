"""Loading a folder, and appending to it through kills, full disks and other writers."""

import multiprocessing
import os
import resource
import signal

import pytest
import torch
from making import dataset, definition, result, solution, wait_for, workload

import kernelgauge as kg
from kernelgauge.errors import InputError, StorageError

RESULTS = "traces/tests/test/double.jsonl"
FORK = multiprocessing.get_context("fork")


def stored(root):
    opened = kg.TraceSet.from_path(root)
    return [
        trace.workload.axes["rows"] for trace in opened.traces.get("double", [])
    ], opened.problems


def test_results_go_where_the_peer_puts_them(tmp_path):
    dataset(tmp_path).add_traces([result(rows=1), result(rows=2)])
    assert len((tmp_path / RESULTS).read_text().splitlines()) == 2
    assert stored(tmp_path) == ([1, 2], [])


def test_one_bad_file_or_line_is_reported_and_the_rest_loads(tmp_path, caplog):
    dataset(tmp_path)
    (tmp_path / "solutions/bad.json").write_text("{")
    (tmp_path / "solutions/twin.json").write_text(solution().model_dump_json())
    (tmp_path / "solutions/zorphan.json").write_text(
        solution(name="o", of="gone").model_dump_json()
    )
    lines = ["", workload(other=1).model_dump_json(), workload(rows=9).model_dump_json()]
    (tmp_path / "workloads/more.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    opened = kg.TraceSet.from_path(tmp_path)
    assert [trace.workload.axes for trace in opened.workloads["double"]] == [
        {"rows": 9},
        {"rows": 5},
    ]
    wanted = ["bad.json: is not valid JSON", '"sum" is taken by', '"gone" is not in definitions/']
    wanted += ["more.jsonl:2: workload.axes.rows: has no value"]
    assert [words in text for words, text in zip(wanted, opened.problems, strict=True)] == [
        True
    ] * 4
    assert caplog.messages == opened.problems


def test_a_folder_with_nothing_usable_is_an_error_and_an_empty_one_is_new(tmp_path):
    assert kg.TraceSet.from_path(tmp_path).definitions == {}
    with pytest.raises(InputError, match="is not a folder"):
        kg.TraceSet.from_path(tmp_path / "typo")
    dataset(tmp_path / "inner")
    assert kg.TraceSet.from_path(tmp_path).root == tmp_path / "inner"
    dataset(tmp_path / "other")
    with pytest.raises(InputError, match="name the folder that holds definitions/"):
        kg.TraceSet.from_path(tmp_path)


@pytest.mark.parametrize("cut", [1, 2, 50, 200_000])
def test_a_torn_last_line_is_skipped_and_set_aside_by_the_next_append(tmp_path, cut):
    opened, long = dataset(tmp_path), result(rows=2)
    long.evaluation.log = "é" * 200_000
    opened.add_traces([result(rows=1), long])
    path = tmp_path / RESULTS
    path.write_bytes(path.read_bytes()[:-cut])
    whole = [1, 2] if cut == 1 else [1]  # without its line end alone, the line is complete
    rows, problems = stored(tmp_path)
    assert rows == whole
    assert ["double.jsonl:2: the last line is torn" in text for text in problems] == [True] * (
        cut > 1
    )
    opened.add_traces([result(rows=3)])
    assert stored(tmp_path) == ([*whole, 3], [])
    assert path.with_suffix(".jsonl.torn").exists() == (cut > 1)


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
def test_other_line_ends_are_read_and_appended_to(tmp_path, ending):
    opened = dataset(tmp_path)
    opened.add_traces([result(rows=1), result(rows=2)])
    path = tmp_path / RESULTS
    path.write_bytes(path.read_bytes().strip().replace(b"\n", ending.encode()))
    opened.add_traces([result(rows=3)])
    assert stored(tmp_path) == ([1, 2, 3], [])


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path):
    opened = dataset(tmp_path)
    opened.add_traces([result(rows=1)])
    before = (tmp_path / RESULTS).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 40, limits[1]))
    try:
        with pytest.raises(StorageError, match="free space"):
            opened.add_traces([result(rows=2)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / RESULTS).read_bytes() == before
    assert len(opened.traces["double"]) == 1


def append_many(root, rows, done=None):
    opened = kg.TraceSet.from_path(root)
    for row in rows:
        trace = result(rows=row)
        trace.evaluation.log = "x" * 30_000
        opened.add_traces([trace])
        if done is not None:
            done.value = row


def test_writers_at_once_lose_nothing(tmp_path):
    dataset(tmp_path)
    writers = [FORK.Process(target=append_many, args=(tmp_path, range(i, 90, 3))) for i in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    rows, problems = stored(tmp_path)
    assert (sorted(rows), problems) == (list(range(90)), [])


def test_a_killed_writer_loses_nothing_that_it_finished_and_holds_no_lock(tmp_path):
    opened, done = dataset(tmp_path), FORK.Value("i", 0, lock=False)
    writer = FORK.Process(target=append_many, args=(tmp_path, range(1, 5000), done))
    writer.start()
    wait_for(lambda: done.value > 10)
    os.kill(writer.pid, signal.SIGKILL)
    writer.join()
    opened.add_traces([result(rows=0)])
    rows, problems = stored(tmp_path)
    assert (rows[: done.value], rows[-1], problems) == (list(range(1, done.value + 1)), 0, [])


@pytest.mark.parametrize("name", ["../../../out", "/abs", "..", "a/b", "x" * 400, "名前", "nul\0"])
def test_no_name_leads_outside_the_dataset(tmp_path, name):
    root = tmp_path / "a/b/c/dataset"
    opened = dataset(
        root, definition(name=name), solution(of=name, name=name, author=name), workload(name)
    )
    opened.add_traces([result(name).model_copy(update={"definition": name})])
    assert all(root in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert len(kg.TraceSet.from_path(root).traces[name]) == 1


def test_blobs_and_backups(tmp_path):
    opened = dataset(tmp_path)
    path = opened.add_workload_blob_tensor("double", "u", {"x": torch.eye(2).T})
    assert path == "blob/workloads/test/double/double_u.safetensors"
    assert opened.get_workload_blob_tensor(path)["x"].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="exists already"):
        opened.add_workload_blob_tensor("double", "u", {})
    opened.add_traces([result()])
    assert opened.to_dict()["traces"]["double"][0]["solution"] == "sum"
    opened.backup_traces()
    assert stored(tmp_path) == ([], [])
    assert len(list(tmp_path.glob("traces_bak_*/tests/test/double.jsonl"))) == 1
