"""`run --range`, and what `apply` serves from its results."""

import itertools
import json
import math
import shutil

import making
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runtime import captured
from runtime.ranged import adding, constrained, double, planned, staged
from runtime.staging import DOUBLE, outcomes, result

import kernelgauge as kg
from kernelgauge.cli.main import main
from kernelgauge.errors import InputError
from kernelgauge.evaluating.ranges import parse_bounds, range_workloads, sizes_between
from kernelgauge.formats.reading import parse
from kernelgauge.runtime.capturing import size_one
from kernelgauge.runtime.choosing.range_search import midpoints

GRID = making.definition(
    inputs={"x": "float32 rows columns"}, outputs={"y": "float32 rows columns"}
)
SIZES = st.integers(1, 5000)


def added(*sizes, columns=64):
    """What the kernel that each size got has added; 0 for the fallback."""
    return [int(double(torch.zeros(rows, columns)).mean()) for rows in sizes]


@given(SIZES, SIZES, st.integers(0, 99))
def test_the_sizes_have_the_edges_and_leave_no_wide_gap(one, other, seed):
    low, high = sorted((one, other))
    sizes = sizes_between(low, high, seed)
    assert (sizes[0], sizes[-1], sizes) == (low, high, sizes_between(low, high, seed))
    awkward = {2**bits + step for bits in range(14) for step in (-1, 0, 1)}
    assert {size for size in awkward if low <= size <= high} <= {*sizes}
    assert all(b <= max(a + 1, 1.5 * a) for a, b in itertools.pairwise(sizes))
    assert len(sizes) <= 64


def test_the_seed_changes_the_random_sizes():
    assert sizes_between(1, 4096, 0) != sizes_between(1, 4096, 1)


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["rows"], "is not AXIS=LOW:HIGH"),
        (["rows=1:x"], "is not AXIS=LOW:HIGH"),
        (["rows=0:4"], "1 <= LOW <= HIGH"),
        (["rows=5:4"], "1 <= LOW <= HIGH"),
        (["rows=1:4", "rows=8:9"], "twice"),
    ],
)
def test_a_bad_range_is_refused(texts, words):
    with pytest.raises(InputError, match=words):
        parse_bounds(texts)


def test_sizes_follow_the_constraints_and_each_other_axis_has_its_own_range():
    of = constrained(GRID, "rows % 8 == 0", "columns == rows + 1")
    axes = [t.workload.axes for t in planned(of, making.workload(rows=8, columns=9), rows=(3, 100))]
    assert (axes[0], axes[-1]) == ({"rows": 8, "columns": 9}, {"rows": 96, "columns": 97})
    assert all(each["rows"] % 8 == 0 and each["columns"] == each["rows"] + 1 for each in axes)
    with pytest.raises(InputError, match="allow no size"):
        planned(of, making.workload(rows=8, columns=9), rows=(1, 7))
    bases = [making.workload(rows=r, columns=c).workload for r, c in [(1, 3), (2, 3), (1, 4)]]
    groups = range_workloads(GRID, bases, {"rows": (1, 9)}, 0)
    assert [str(group[0].range) for group in groups] == [f"rows=1:9 columns={n}" for n in (3, 4)]


def test_two_ranges_have_the_corners_and_each_ones_sizes():
    workloads = planned(GRID, making.workload(rows=1, columns=1), rows=(1, 99), columns=(5, 300))
    points = {tuple(trace.workload.axes.values()) for trace in workloads}
    assert {(1, 5), (1, 300), (99, 5), (99, 300)} <= points
    assert {columns for _, columns in points} == {*sizes_between(5, 300, 0)}
    assert {rows for rows, _ in points} == {*sizes_between(1, 99, 0)}


@given(st.integers(2, 4096))
def test_three_rounds_find_where_the_winner_changes(change):
    sizes = {*sizes_between(1, 4096, 0)}
    for _ in range(3):
        found = midpoints([({"n": size}, size < change) for size in sorted(sizes)], ["n"])
        assert len(found) <= 1
        sizes |= {middle["n"] for middle, _ in found}
    below, above = max(n for n in sizes if n < change), min(n for n in sizes if n >= change)
    assert above <= max(below + 1, math.ceil(1.07 * below))


def test_every_size_of_a_range_gets_its_winner_and_no_other_size_does(tmp_path):
    """The first wins up to 64, the second up to 192, and then the reference."""
    times = [(adding(1), lambda n: 10 if n <= 64 else 500), (adding(2), lambda n: 20 if n <= 192 else 500)]  # fmt: skip
    staged(tmp_path, planned(rows=(3, 400)), times)
    assert main(["lock", str(tmp_path), "--output", str(tmp_path / "pinned.json")]) == 0
    for lock in (None, tmp_path / "pinned.json"):
        with kg.enable_apply(tmp_path, lock=lock) as runtime:
            assert added(*range(1, 193)) == [0] * 2 + [1] * 62 + [2] * 128
            assert added(300, 401) == [0, 0]
        assert outcomes(runtime) == {"adds1": 62, "adds2": 128, "untested size": 3, "no winner": 1}


def test_a_range_that_was_cut_short_serves_only_its_passed_sizes(tmp_path, capsys):
    """Nor does such a solution take the sizes around it from one that passed them all."""
    times = [(adding(1), lambda rows: 10 * (rows != 400))]
    staged(tmp_path / "alone", planned(rows=(3, 400)), times)
    staged(tmp_path / "both", planned(rows=(3, 400)), [*times, (adding(2), lambda rows: 20)])
    for folder, other in ("alone", 0), ("both", 2):
        with kg.enable_apply(tmp_path / folder):
            assert added(96, 97, 400) == [1, other, other]
    main(["explain", str(tmp_path / "alone")])
    assert "adds1 (only the sizes that it passed) from 3 to 399" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("odd", "served"),
    [
        ({"status": "RUNTIME_ERROR"}, [0, 0]),
        ({"error": 1.0}, [1, 0]),
        ({"omitted_outputs": ["y"]}, [1, 0]),
        ({"constants": ["x"]}, [1, 0]),
        ({}, [1, 1]),
    ],
)
def test_a_fault_at_one_size_loses_the_range(tmp_path, odd, served):
    *usual, last = planned(rows=(3, 400))
    dataset = staged(tmp_path, usual, [(adding(1), lambda rows: 10)])
    dataset.add_traces([result(adding(1), None, last, **odd)])
    with kg.enable_apply(tmp_path, kg.ApplyConfig(max_atol=0.5)):
        assert added(96, 97) == served


def test_a_range_holds_for_its_own_axes_scalars_and_constraints(tmp_path):
    inputs = {"x": "float32 rows columns", "scale": "float32"}
    of = making.definition("def run(x, scale): return x * 2", inputs, {"y": "float32 rows columns"})
    of = constrained(of, "rows % 2 == 0")
    base = making.workload(inputs={"scale": kg.ScalarInput(value=0.5)}, rows=2, columns=7)
    staged(tmp_path, planned(of, base, rows=(1, 400)), [(adding(1), lambda rows: 10)], of)
    calls = [(98, 7, 0.5), (99, 7, 0.5), (98, 8, 0.5), (98, 7, 0.25)]
    with kg.enable_apply(tmp_path):
        found = [double(torch.zeros(rows, columns), scale).mean() for rows, columns, scale in calls]
    assert found == [1, 0, 0, 0]


def test_a_kernel_that_refuses_a_size_within_its_range_falls_back(tmp_path):
    picky = making.solution("def run(x):\n    assert len(x) != 98\n    return x + 1", "picky")
    staged(tmp_path, planned(rows=(3, 400)), [(picky, lambda rows: 10)])
    with kg.enable_apply(tmp_path):
        assert added(97, 98, 99) == [1, 0, 1]
        compiled = torch.compile(double, backend="aot_eager", dynamic=False, fullgraph=True)
        assert [compiled(torch.zeros(rows, 64)).mean() for rows in (97, 401, 98)] == [1, 0, 0]


def test_results_between_the_checked_sizes_are_dense_and_of_the_right_shape(tmp_path):
    source = """
    def run(x):
        odd = {97: x[:96] + 1, 98: (x.t().contiguous() + 1).t(), 99: [x + 1]}
        return odd.get(len(x), x + 1)
    """
    staged(tmp_path, planned(rows=(3, 400)), [(making.solution(source), lambda rows: 10)])
    with kg.enable_apply(tmp_path):
        found = [double(torch.zeros(rows, 64)) for rows in (97, 98, 99, 100)]
    assert [(y.mean(), y.is_contiguous()) for y in found] == [(0, True), *[(1, True)] * 3]


def test_a_later_releases_range_is_refused():
    stored = planned(rows=(1, 2))[0].workload.model_dump(mode="json")
    stored["range"]["version"] = 2
    with pytest.raises(InputError, match="upgrade kernelgauge"):
        parse(kg.Workload, json.dumps(stored).encode(), "a.jsonl")


def test_run_checks_a_range_and_apply_serves_it(tmp_path, capsys):
    slow = "import time\ndef run(x):\n    time.sleep(0.001)\n    return x + x"
    solutions = [
        making.solution(slow, "slow", author="baseline"),
        making.solution(name="right"),
        making.solution("def run(x): return x + x if len(x) != 33 else x", "wrong"),
        making.solution("def run(x): return x", "never"),
    ]
    making.dataset(tmp_path, DOUBLE, *solutions, making.workload())
    run = ["run", str(tmp_path), "--device", "cpu", "--iterations", "10", "--num-trials", "1"]
    run += ["--solutions", "right", "wrong", "never", "--range"]
    assert main([*run, "row=1:4"]) == 2
    assert 'varies in "row"; name one of rows' in capsys.readouterr().err
    assert main([*run, "rows=30:60"]) == 0
    printed = capsys.readouterr().out
    assert "wrong: right on" in printed and "rows=33: " in printed
    traces = kg.TraceSet.from_path(tmp_path).traces["double"]
    checked = [trace for trace in traces if trace.workload.range]
    assert {trace.solution for trace in checked} == {"slow", "right", "wrong"}
    between = {*range(30, 61)} - {trace.workload.axes["rows"] for trace in traces}
    with kg.enable_apply(tmp_path) as runtime:
        assert all(double(torch.ones(rows, 64)).mean() == 2 for rows in range(29, 62))
    assert between and outcomes(runtime) == {"right": 31, "untested size": 2}


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.tanh() if x.shape[0] > 1 else x.sin()


class Indexing(torch.nn.Module):
    def forward(self, x):
        return x[[0]].tanh() + x


@pytest.mark.parametrize(
    ("kind", "is_served"), [(torch.nn.Tanh, True), (Branching, False), (Indexing, False)]
)
def test_a_captured_targets_range_has_size_one_unless_its_code_differs_there(
    tmp_path, capsys, kind, is_served
):
    model = kind()
    captured.trace(tmp_path, lambda: model(torch.ones(3, 8)), kind)
    captured.stand_in(tmp_path)
    run = ["run", str(tmp_path), "--device", "cpu", "--iterations", "10", "--num-trials", "1"]
    assert main([*run, "--range", "rows=1:2"]) == 0
    assert ("no kernel at rows=1" in capsys.readouterr().err) != is_served
    shutil.rmtree(tmp_path / "traces")  # so that the stand-in wins at size 1, whatever its time
    (file,) = tmp_path.glob("workloads/*/*.jsonl")
    traced = kg.Trace.model_validate_json(file.read_text().splitlines()[0])
    traced.workload.axes["rows"] = 1
    file.write_text(traced.model_dump_json())
    row, expected = torch.ones(1, 8), model(torch.ones(1, 8))
    with kg.enable_apply(captured.stand_in(tmp_path)) as runtime, torch.no_grad():
        assert torch.equal(model(row), expected)
    assert captured.totals(runtime) == {"hits" if is_served else captured.UNLIKE: 1}


@pytest.mark.parametrize(("dilation", "is_tried"), [(1, True), ((1, 2), False), (2, False)])
def test_a_dilated_pool_is_never_tried_at_size_one(tmp_path, monkeypatch, dilation, is_tried):
    """Torch's backward pass would write out of bounds, in the user's own program."""
    tried = []
    monkeypatch.setattr(size_one, "_shortened", lambda sizes, x: (tried.append(sizes), x)[1])
    pool = torch.nn.MaxPool2d(3, padding=1, dilation=dilation, ceil_mode=True)
    captured.trace(tmp_path, lambda: pool(torch.ones(2, 6, 9)), type(pool))
    assert captured.definitions(tmp_path) and bool(tried) == is_tried
