"""Cases, sizes and neighbours, and the commands that take them."""

import re
from contextlib import closing

import pytest
from dialects import write
from making import cli, dataset, definition, json_lines, solution, workload

import kernelgauge as kg
from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.packing import solution_from
from kernelgauge.authoring.publishing import add_to_dataset
from kernelgauge.authoring.references import read_reference
from kernelgauge.authoring.sizes import parse_sizes, with_constants
from kernelgauge.cli.main import main
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats.definition import definition_hash

REFERENCE = """import torch
from constants import FACTOR
WIDTH = 8
CASES = [{"rows": n, "dtype": d} for d in (torch.float32, torch.bfloat16) for n in (2, 5)]
def run(x, w): return x[:, :WIDTH] * w[:1] * FACTOR
def get_inputs(rows, dtype, mode="plain"):
    return [torch.randn(rows, WIDTH, dtype=dtype), torch.ones(rows + 1, dtype=dtype) * (mode == "plain")]
"""
FILES = {
    "ref.py": REFERENCE,
    "constants.py": "FACTOR = 2",
    "k.py": "import constants\ndef run(x, w): return x * w[0] * constants.FACTOR",
    "old/k.py": "import constants\ndef run(x, w): return (x * w[0]).float() * constants.TWO",
    "old/constants.py": "TWO = 2",
}
PROBLEM = """import torch
from shapes import DEPTH
class Model(torch.nn.Module):
    def forward(self, x): return x.relu()
rows = width = 1 << 20
shape = (rows, width, DEPTH)
def get_inputs(): return [torch.randn(shape)]
"""


def uuids(verdict):
    assert verdict, verdict
    return [trace.workload.uuid for trace in verdict.traces]


def test_sizes_override_keywords_defaults_and_constants(checker, tmp_path):
    write(tmp_path, FILES)
    kernel = (
        "def run(x, w):\n    assert x.shape[1] == 3 and x.element_size() == 8\n    return x * 0"
    )
    sizes = {"WIDTH": 3, "dtype": "float64", "mode": "zeros"}
    assert uuids(checker.check(kernel, tmp_path / "ref.py", sizes=sizes)) == [
        f"WIDTH=3,rows={rows},dtype=float64,mode=zeros" for rows in (2, 5)
    ]
    with pytest.raises(kg.KernelgaugeError, match='"many" is no value; write one like 2'):
        checker.check(kernel, tmp_path / "ref.py", sizes={"rows": "many"})
    with pytest.raises(
        kg.KernelgaugeError, match=r"ref.py:7: .*\(in the case rows=-1,dtype=float32"
    ):
        checker.check(kernel, tmp_path / "ref.py", sizes={"rows": -1})


def test_a_kernelbench_problem_has_sizes_and_neighbours_of_its_own(checker, tmp_path):
    kernel = """import torch, shapes
class ModelNew(torch.nn.Module):
    def forward(self, x): return x.view(shapes.MINE).relu()
"""
    write(tmp_path, {"p.py": PROBLEM, "shapes.py": "DEPTH = 2", "k/k.py": kernel, "k/shapes.py": "MINE = 3, 7, 2"})  # fmt: skip
    paths = tmp_path / "k/k.py", tmp_path / "p.py"
    assert uuids(checker.check(*paths, sizes={"rows": 3, "width": 7})) == ["rows=3,width=7"]
    with pytest.raises(kg.KernelgaugeError, match='no size "row"; name one of rows, width, shape'):
        checker.check(*paths, sizes={"row": 3})


def test_an_edit_of_a_references_neighbour_counts(checker, tmp_path):
    write(tmp_path, FILES)
    sizes, kernel = {"rows": 2, "dtype": "float32"}, "def run(x, w): return x * w[0] * 2"
    assert checker.check(kernel, tmp_path / "ref.py", sizes=sizes)
    write(tmp_path, {"constants.py": "FACTOR = 3"})
    assert not checker.check(kernel, tmp_path / "ref.py", sizes=sizes)


def test_several_kernels_are_shown_side_by_side(tmp_path):
    write(tmp_path, FILES)
    done = cli(
        "check", "k.py", "old/k.py", "--reference", "ref.py", "--device", "cpu", cwd=tmp_path
    )
    rows = [
        re.sub(r"[\d.]+ .?s +~?[\d.]+x \+->?\d+%", "", line).split()
        for line in done.stdout.splitlines()
    ]
    assert done.returncode == 1 and rows[1:6] == [
        ["workload", "k.py", "old/k.py"],
        ["rows=2", "dtype=float32", "PASSED", "PASSED"],
        ["rows=5", "dtype=float32", "PASSED", "PASSED"],
        ["rows=2", "dtype=bfloat16", "PASSED", "INCORRECT_DTYPE"],
        ["rows=5", "dtype=bfloat16", "PASSED", "INCORRECT_DTYPE"],
    ], done.stdout + done.stderr


def test_pack_makes_a_dataset_that_runs_without_the_files(tmp_path, monkeypatch, capfd):
    write(files := tmp_path / "files", FILES)
    monkeypatch.chdir(files)
    command = ["pack", "k.py", "--reference", "ref.py", "--device", "cpu", "--output", "../set"]
    assert main(command) == 0
    packed = kg.TraceSet.from_path(tmp_path / "set")
    task = packed.definitions["ref_bfloat16"]
    assert [spec.shape for spec in task.inputs.values()] == [["rows", "x_1"], ["w_0"]]
    assert [t.workload.axes for t in packed.workloads[task.name]] == [{"rows": n, "w_0": n + 1} for n in (2, 5)]  # fmt: skip
    assert definition_hash(task) != definition_hash(task.model_copy(update={"reference_files": {}}))

    packed.add_workload_traces([workload(task.name, rows=9, w_0=10)])
    assert main([*command, "--size", "rows=3,4"]) == 0
    other = kg.TraceSet(None, {task.name: definition(name=task.name)}, {task.name: [solution()]})
    with pytest.raises(kg.KernelgaugeError, match="another definition called"):
        add_to_dataset(packed, other, "ref")
    assert main([*command[:-1], "old"]) == 2 and "is not empty" in capfd.readouterr().err
    done = cli("run", "set", "--device", "cpu", "--json", cwd=tmp_path)
    found = [(t["solution"], t["workload"]["axes"]["rows"], t["evaluation"]["status"]) for t in json_lines(done.stdout)]  # fmt: skip
    assert sorted(found) == [(f"k_{dtype}", rows, "PASSED") for dtype, all_rows in (("bfloat16", (3, 4, 9)), ("float32", (3, 4))) for rows in all_rows]  # fmt: skip


def test_sizes_override_a_definitions_axes(tmp_path):
    task = definition(inputs={"x": "float32 rows width", "ends": "float32 more"})
    task.constraints = ["more == rows + 1"]
    dataset(tmp_path, task, workload(rows=5, more=6), workload(rows=7, more=8))
    write(tmp_path, {"k.py": "def run(x, ends): return x + x"})
    lookup, kernel = Lookup(tmp_path), solution_from(tmp_path / "k.py", definition="double")

    def sized(*flags):
        found = lookup.dataset_for([kernel], None, parse_sizes(flags))
        return {name: (found.definitions[name].const_axes["width"], [t.workload.axes for t in listed]) for name, listed in found.workloads.items()}  # fmt: skip

    assert sized("rows=2,3") == {"double": (64, [{"rows": 2, "more": 3}, {"rows": 3, "more": 4}])}
    assert sized("rows=2", "width=1", "width=9") == {
        f"double_width_{n}": (n, [{"rows": 2, "more": 3, "width": n}]) for n in (1, 9)
    }
    for flags, words in (
        (["row=2"], "no such axis to set; name one of rows, width, more"),
        (["rows=-1"], '"-1" is no size'),
        (["rows"], "is not NAME=VALUE"),
        (["rows=2", "more=2"], 'breaks "more == rows \\+ 1"'),
    ):
        with pytest.raises(kg.KernelgaugeError, match=words):
            sized(*flags)


def test_sizes_of_a_packed_definition_come_from_its_reference(tmp_path):
    write(tmp_path, FILES)
    kernel = solution_from(tmp_path / "k.py", definition="ref_bfloat16")
    with closing(Coordinator(kg.BenchmarkConfig(devices=["cpu"]))) as coordinator:
        made = Lookup(None, coordinator).dataset_for([kernel], read_reference(tmp_path / "ref.py"))
        add_to_dataset(kg.TraceSet(tmp_path / "set"), made, "ref")
        found = Lookup(tmp_path / "set", coordinator).dataset_for([kernel], None, {"rows": ["7"]})
    (task,) = found.definitions.values()
    assert (task.name, task.get_input_shapes()) == ("ref_bfloat16", [[7, 8], [8]])


def test_a_constant_changes_where_it_is_assigned():
    source = "a, b = 1, 2  # é\nif a: pass\nc: int = (a +\n  b); d = c * 2\r\né = 'é'; e = 5"
    changed = with_constants(
        source, {"a": "10", "c": "7", "e": parse_sizes(["e=(1, 2),3"])["e"][0]}
    )
    exec(changed, names := {})
    assert [names[name] for name in "abcde"] == [10, 2, 7, 14, (1, 2)]
    assert changed.count("\n") == source.count("\n")
