"""Datasets as people really have them: other dialects, older spellings, and editors' habits."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from dialects import MODEL, MODEL_NEW, counts, kernelbench, oldest, sol_problem, sol_solution, write
from hypothesis import given
from hypothesis import strategies as st
from making import dataset, definition, result, solution, workload

import kernelgauge as kg
from kernelgauge.dataset.loading import load
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats import Record
from kernelgauge.formats.text import MOST_BYTES

STORED = Path(__file__).parents[1] / "evaluating/stored_v1"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def opened(root):
    return kg.TraceSet.from_path(root)


def test_the_oldest_spelling(tmp_path):
    found = opened(oldest(tmp_path))
    assert (counts(found), found.problems) == ([1, 2, 1, 2], [])
    assert found.definitions["scale"].op_type == "elementwise"
    assert found.get_solution("divides").spec.entry_point == "main.py::run"
    trace = found.traces["scale"][0]
    assert trace.workload.uuid == found.workloads["scale"][0].workload.uuid
    assert (trace.evaluation.environment.hardware, trace.evaluation.log) == ("Chip", "see a.log")


def test_sol_problems_at_any_depth_and_repeated(tmp_path):
    sol_problem(tmp_path / "L1/a")
    write(sol_problem(tmp_path / "L1/b"), {"solution.json": sol_solution("other", "def run(): 1")})
    for twin in ("solution_near.json", "more/far.json"):
        (tmp_path / "L1/b" / twin).unlink()
    found = opened(tmp_path)
    assert (counts(found), found.problems) == ([1, 4, 2, 0], [])
    assert found.definitions["halves"].get_input_shapes({"rows": 3}) == [[6, 64], None]
    assert counts(opened(tmp_path / "L1/a")) == [1, 3, 2, 0]


def test_dialects_side_by_side_and_a_solution_that_carries_its_problem(tmp_path):
    sol_problem(tmp_path / "sol")
    found = opened(write(kernelbench(tmp_path), {"whole.py": MODEL + MODEL_NEW}))
    assert (counts(found), found.problems) == ([4, 9, 5, 0], [])
    assert [kernel.name for kernel in found.solutions["whole"]] == ["whole"]


def test_sol_languages_and_packed_fp4(tmp_path):
    packed = {"x": {"shape": ["twice", "64"], "dtype": "float4_e2m1fn_x2"}}
    sol_problem(tmp_path, inputs=packed, custom_inputs_entrypoint=None)
    native = sol_solution("native", "int x;", languages=["cutlass", "cuda_cpp"])
    found = opened(write(tmp_path, {"solution.json": native}))
    assert found.definitions["halves"].get_input_shapes({"rows": 3}) == [[6, 32]]
    spec = found.get_solution("native").spec
    assert (spec.language, spec.binding, spec.dependencies) == ("cuda", "torch", ["cutlass"])
    assert spec.compile_options.cuda_cflags == ["-O3", "--use_fast_math"]
    assert 'is custom; give "halves" a custom_inputs_entrypoint' in found.problems[1]


def test_kernelbench_loads_without_running_any_of_it(tmp_path):
    write(kernelbench(tmp_path), {"level1/8_Loud.py": "raise SystemExit(9)\n" + MODEL})
    script = f"import sys, kernelgauge as k; k.TraceSet.from_path({str(tmp_path)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    found = opened(tmp_path)
    assert (counts(found), list(found.solutions)) == ([3, 5, 3, 0], ["7_Layers"])
    assert found.definitions["7_Layers"].description == "Two layers."
    assert counts(opened(tmp_path / "level1/7_Other.py")) == [1, 0, 1, 0]
    write(tmp_path, {"mine/7_Other_fast.py": MODEL_NEW, "mine/stray.py": MODEL_NEW})
    found = opened(tmp_path)
    assert [kernel.name for kernel in found.solutions["7_Other"]] == ["7_Other_fast"]
    assert ["stray.py: solves no problem here" in text for text in found.problems] == [True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them_load_and_take_more_results(tmp_path, encoding):
    plain = dataset(tmp_path, solution(author="Zoë 名"))
    plain.add_traces([result()])
    for path in tmp_path.rglob("*.json*"):
        text = path.read_text("utf-8")
        for word in ("float32", "python", "var", "const"):
            text = text.replace(f'"{word}"', f'"{word.upper()}"')
        text = text.replace("PASSED", "Passed").replace("\n", "\r\n\r\n")
        path.write_bytes(text.encode(encoding))
    saved = opened(tmp_path)
    assert (saved, saved.problems) == (plain, [])
    saved.add_traces([result(rows=6)])
    assert (counts(opened(tmp_path)), opened(tmp_path).problems) == ([1, 1, 1, 2], [])


def test_workloads_and_results_in_any_kind_of_file(tmp_path):
    dataset(tmp_path, definition(), definition(name="other"))
    line = result().model_dump(mode="json")
    files = {
        "workloads/x/double/one.json": {"axes": {"rows": 1}},
        "workloads/double.json": json.dumps([{"axes": {"rows": 2}}, {"axes": {"rows": 3}}]),
        "workloads/double.workload.JSONL": [{"axes": {"rows": 4}, "uuid": 4}],
        "workloads/nobodys.jsonl": [{"axes": {"rows": 4}}],
        "traces/indented.jsonl": line,
        "traces/lines.json": [line, line | {"solution": "absent"}],
    }
    found = opened(write(tmp_path, files))
    assert sorted(t.workload.axes["rows"] for t in found.workloads["double"]) == [1, 2, 3, 4, 5]
    assert len(found.traces["double"]) == 3
    assert ["nobodys.jsonl:1: is a workload of no known" in p for p in found.problems] == [True]


def test_solutions_of_one_name_all_load_and_keep_their_results(tmp_path):
    dataset(tmp_path, definition(), definition(name="other"))
    line = result().model_dump(mode="json") | {"definition": "other"}
    twin = solution(of="other").model_dump(mode="json")
    found = opened(write(tmp_path, {"solutions/z.json": twin, "traces/t.jsonl": [line]}))
    renamed = found.solutions["other"][0].name
    assert (renamed[:4], found.traces["other"][0].solution) == ("sum_", renamed)
    assert f'it loads as "{renamed}"' in found.problems[0]


@pytest.mark.parametrize(
    ("reference", "runs"), [("def forward(x): return x * 2", True), (None, False)]
)
def test_a_reference_by_another_name_or_none(tmp_path, reference, runs):
    data = definition().model_dump(mode="json") | {"reference": reference}
    exec(opened(write(tmp_path, {"definitions/d.json": data})).definitions["double"].reference, scope := {})  # fmt: skip
    assert (scope["run"](4) if "run" in scope else None) == (8 if runs else None)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("definitions/p.json", POINTER, 'p.json: is a Git LFS pointer; run "git lfs pull"'),
        ("traces/p.jsonl", POINTER, "p.jsonl: is a Git LFS pointer"),
        ("definitions/deep.json", "[" * 100_000, "nested more than 200 levels"),
        ("workloads/w.jsonl", [{"axes": {"rows": 2**50}}], "w.jsonl:1: workload.axes: one call's tensors take more than"),
        ("workloads/w.jsonl", '\n\n{"axes": {"rows": "many"}}\n', "w.jsonl:3: workload.axes.rows: should be a valid integer"),
    ],
    ids=range(5),
)  # fmt: skip
def test_what_does_not_load_is_named(tmp_path, name, content, words):
    dataset(tmp_path)
    found = opened(write(tmp_path, {name: content}))
    assert (counts(found), [words in text for text in found.problems]) == ([1, 1, 1, 0], [True])


@pytest.mark.parametrize("place", ["definitions/double.json", "problem/definition.json"])
def test_a_definition_that_repeats_a_key_loads_and_says_so(tmp_path, place):
    text = definition().model_dump_json()
    first = '"inputs":{"x":{"shape":null,"dtype":"int8"},'
    (tmp_path / place).parent.mkdir()
    (tmp_path / place).write_text(text.replace('"inputs":{', first))
    opened = kg.TraceSet.from_path(tmp_path)
    assert opened.definitions["double"].inputs == definition().inputs
    assert [problem.split(": ", 1)[1] for problem in opened.problems] == [
        '"x" is a key twice in one object, and only the last counts; rename or remove one'
    ]


@pytest.mark.parametrize(
    ("place", "record", "key", "first"),
    [
        ("solutions/more.json", solution(name="more"), "author", '"me"'),
        ("workloads/more.jsonl", workload(rows=7), "rows", 3),
        ("workloads/more.json", workload(rows=7), "rows", 3),
    ],
)
def test_a_solution_or_workload_that_repeats_a_key_says_so(tmp_path, place, record, key, first):
    before = counts(dataset(tmp_path))
    text = record.model_dump_json().replace(f'"{key}":', f'"{key}":{first},"{key}":')
    (tmp_path / place).write_text(text + "\n")
    opened = kg.TraceSet.from_path(tmp_path)
    [problem] = opened.problems
    assert place in problem and f'"{key}" is a key twice' in problem
    assert sum(counts(opened)) == sum(before) + 1


def test_huge_files_pipes_and_loops_are_refused_without_reading_them(tmp_path):
    dataset(tmp_path)
    for name in ("solutions/huge.json", "workloads/huge.jsonl"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(1000 * MOST_BYTES)
    os.mkfifo(tmp_path / "definitions/pipe.json")
    (tmp_path / "solutions/loop").symlink_to(tmp_path / "solutions")
    found = opened(tmp_path)
    assert counts(found) == [1, 1, 1, 0]
    assert [text.split(": ")[1][:17] for text in found.problems] == ["is not a regular "] + ["is over the limit"] * 2  # fmt: skip


def test_links_never_lead_a_write_or_a_source_outside(tmp_path):
    outside = write(tmp_path / "outside", {"secret.py": "def run(): 1"})
    found = dataset(tmp_path / "data")
    (tmp_path / "data/traces").symlink_to(outside)
    with pytest.raises(StorageError, match="leads out of the dataset"):
        found.add_traces([result()])
    assert os.listdir(outside) == ["secret.py"]  # noqa: PTH208
    (sol_problem(tmp_path / "sol") / "k.py").unlink()
    (tmp_path / "sol/k.py").symlink_to(outside / "secret.py")
    assert (
        "def run" not in opened(tmp_path / "sol").get_solution("adds_to_zeros").sources[0].content
    )


def test_a_record_that_is_read_late_is_like_one_read_at_once():
    def late():
        return [trace for traces in opened(STORED).traces.values() for trace in traces]

    eager = [trace for traces in load(STORED, lazily=False).traces.values() for trace in traces]
    assert all(type(trace.evaluation.kernelgauge) is not Record for trace in late())
    assert late() == eager
    assert eager == late()
    assert [t.model_dump_json() for t in late()] == [t.model_dump_json() for t in eager]
    assert pickle.loads(pickle.dumps(late())) == copy.deepcopy(late()) == eager
    assert repr(late()) == repr(eager)


def test_a_damaged_record_is_named_and_counts_as_out_of_date(tmp_path, caplog):
    root = shutil.copytree(STORED, tmp_path / "copy")
    assert opened(root).filter_traces("double")
    for path in root.glob("traces/**/*.jsonl"):
        path.write_text(path.read_text().replace('"seed":', '"sed":'))
    assert opened(root).filter_traces("double") == []
    assert ".jsonl:1: evaluation.kernelgauge: seed: is missing" in caplog.messages[0]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(["expr", "custom", "run", "64", "cuda_cpp"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "path", "shape", "x", "expression"]), inner, max_size=3),
    max_leaves=5,
)  # fmt: skip


def places_in(data):
    for key in (
        range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ()
    ):
        yield data, key
        yield from places_in(data[key])


@pytest.mark.parametrize("make", [oldest, sol_problem])
@given(data=st.data())
def test_any_damage_gives_a_dataset_or_our_own_error(make, data):
    with tempfile.TemporaryDirectory() as folder:
        root = make(Path(folder))
        for path in sorted(root.rglob("*.json*")):
            text = path.read_text()
            record = json.loads(text if path.suffix == ".json" else text.splitlines()[0])
            damage = data.draw(st.sampled_from(["none", "value", "value", "bytes"]))
            if damage == "value":
                owner, key = data.draw(st.sampled_from(list(places_in(record))))
                owner[key] = data.draw(JSON)
                path.write_text(json.dumps(record))
            elif damage == "bytes":
                at = data.draw(st.integers(0, len(text)))
                path.write_bytes(text[:at].encode() + data.draw(st.binary(max_size=4)))
        try:
            found = opened(root)
        except InputError as error:
            assert folder in str(error)
        else:
            assert any(counts(found))
            assert all(text.startswith(folder) for text in found.problems)
