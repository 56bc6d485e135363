"""`summary`, `best` and `visualize`, against figures worked out by hand."""

import csv
import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import dataset, result, solution, workload
from ranked import (
    BASE,
    BROKEN,
    DOUBLE,
    FAST,
    RESULTS,
    SLOW,
    SOLUTIONS,
    report,
    rows_of,
    stored,
    timed,
)

import kernelgauge as kg
from kernelgauge.cli.console import show
from kernelgauge.dataset.lazy_results import ResultReader, SlimRecord, slim
from kernelgauge.dataset.scores import shares_above, sol_score
from kernelgauge.dataset.standings import results_of
from kernelgauge.formats import Trace
from kernelgauge.report import views
from kernelgauge.report.boards import Choices, boards_of, check_choices
from kernelgauge.report.output import Report, Section, as_text, write_csv
from kernelgauge.report.run_table import render

PINNED = Path(__file__).parent / "reports_v1"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("ranked"))


def pick(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def rounded(text):
    return re.sub(r"\d+\.\d+", lambda number: f"{float(number[0]):.9g}", text)


def in_memory(results):
    return kg.TraceSet(None, {"double": DOUBLE}, {"double": SOLUTIONS}, {}, {"double": results})


def foreign(trace):
    """As FlashInfer-Bench writes it."""
    trace.evaluation.kernelgauge = None
    return trace


def inexact(**more):
    return timed(FAST, status="INCORRECT_NUMERICAL", **more)


def winners(results, **choices):
    rows = views.best({"": boards_of(in_memory(results), Choices(**choices))}).rows()
    return pick(rows, "solution", "latency_ms")


def test_the_scores_of_solutions(root, capsys):
    rows = rows_of(capsys, "summary", root, "--by", "solution")
    assert pick(rows, "rank", "solution", "passed", "workloads", "fastest", "ungated") == [
        (1, "fast", 3, 3, 1, 1),
        (2, "base", 3, 3, 0, 0),
        (3, "slow", 2, 2, 1, 0),
        (4, "broken", 1, 2, 1, 0),
    ]
    fast, base, _, broken = rows
    assert (fast["score"], fast["win_rate"]) == pytest.approx(((4 + 0.5 + 2) / 3, 2 / 3))
    assert fast["sol_score"] == pytest.approx((1 + 1 / (1 + 14 / 6) + 1 / (1 + 3 / 9)) / 3)
    assert fast["speedup"] == pytest.approx((12 * 0.75 * 2) ** (1 / 3))
    assert fast["limit_share"] == pytest.approx((1 * 0.125 * 0.5) ** (1 / 3))
    assert pick([fast], "fast_0", "fast_0.8", "fast_2", "win@0.5", "win@2") == [
        (0.75, 0.5, 0.25, 2 / 3, 1 / 3)
    ]
    assert pick([base, broken], "score", "sol_score", "win@1") == [(1, 0.5, 0), (0, 0.5, 0.5)]


def test_an_author_has_their_best_time_on_each_workload(root, capsys):
    ann, baseline, bob = rows_of(capsys, "summary", "--local", root, "--p", "1,1.25")
    assert pick([ann, bob, baseline], "author", "fast_1.25", "win@1", "win@1.25") == [
        ("ann", 0.75, 1, 2 / 3),
        ("bob", 0.25, 0.5, 0.5),
        ("baseline", 0.5, 0, 0),
    ]
    assert (ann["score"], bob["score"], baseline["score"]) == (pytest.approx(6.5 / 3), 0, None)


@given(st.randoms(use_true_random=False))
def test_the_report_and_the_python_names_agree_whatever_the_order(chooser):
    results = [
        timed(
            chooser.choice(SOLUTIONS), chooser.choice([None, 1, 2, 3, 5, 8]), chooser.randint(1, 3)
        )
        for _ in range(10)
    ]
    dataset = in_memory(results)
    expected = [(name, pytest.approx(score.avg_speedup)) for name, score in dataset.rank_authors()]
    random.Random(0).shuffle(results)
    rows = views.summary({"": boards_of(dataset, Choices())}, "author", None).rows()
    found = [pair for pair in pick(rows, "author", "score") if pair[1] is not None]
    assert sorted(found, key=lambda pair: (-pair[1], pair[0])) == expected


def test_the_formulas_at_their_edges():
    assert shares_above([1, 2, 0.5], 4, [0, 0.5, 1, 2]) == [0.75, 0.5, 0.25, 0]
    assert [sol_score(ms, 4, 2) for ms in (0.001, 2, 4, 8)] == [1, 1, 0.5, 0.25]
    assert [sol_score(ms, 2, 3) for ms in (3, 3.1)] == [1, 0]


@pytest.mark.parametrize(
    ("flags", "baseline", "speedup"),
    [((), "base", 4), (("--baseline", "slow"), "slow", 8), (("--baseline", "bob"), "broken", None), (("--baseline", "reference"), None, 12)],
)  # fmt: skip
def test_the_baseline_can_be_named(root, capsys, flags, baseline, speedup):
    first = rows_of(capsys, "best", root, *flags)[0]
    assert (first["baseline"], first["baseline_speedup"], first["speedup"]) == (
        baseline,
        speedup,
        12,
    )


def summary_of(results, by="solution", solutions=SOLUTIONS, ps=None, **choices):
    dataset = kg.TraceSet(None, {"double": DOUBLE}, {"double": solutions}, {}, {"double": results})
    return list(views.summary({"": boards_of(dataset, Choices(**choices))}, by, ps).rows())


def test_without_a_baseline_the_fastest_stands_in():
    rows = summary_of(RESULTS[3:], "author", SOLUTIONS[1:], [0.9])
    assert pick(rows, "author", "score", "win@0.9") == [("ann", None, 2 / 3), ("bob", None, 0.5)]


def test_the_reference_can_be_the_baseline():
    rows = summary_of([timed(BASE, 4), timed(FAST, 2), timed(SLOW, 24)], baselines=["reference"])
    assert pick(rows, "score", "win@2") == [(6, 1), (3, 1), (0.5, 0)]


@pytest.mark.parametrize(("other", "score"), [("ann", 4), ("baseline", 2)])
def test_the_former_baseline_author_counts_where_there_is_no_other(other, score):
    authors = {BASE: "flashinfer", SLOW: other, FAST: "bob"}
    solutions = [each.model_copy(update={"author": author}) for each, author in authors.items()]
    results = [timed(BASE, 4), timed(SLOW, 2), timed(FAST, 1)]
    dataset = kg.TraceSet(None, {"double": DOUBLE}, {"double": solutions}, {}, {"double": results})
    check_choices([dataset], Choices(["baseline"]))
    assert pick(summary_of(results, solutions=solutions), "solution", "score")[0] == ("fast", score)
    assert dataset.get_solution_score("fast").avg_speedup == score
    assert dataset.summary().rankings[0][1].avg_speedup == score


def test_a_rejected_solution_ranks_below_a_right_one_without_a_score():
    results = [timed(BASE, 4), timed(BROKEN), timed(FAST, 1, rows=2)]
    assert pick(summary_of(results), "solution", "score") == [("base", 1), ("fast", None), ("broken", 0)]  # fmt: skip
    rows = summary_of([timed(BASE, 4), timed(BROKEN, 8), timed(FAST, 1)], "author")
    assert pick(rows, "author") == [("ann",), ("baseline",), ("bob",)]


def test_a_workload_that_nobody_passed_has_a_sol_score_of_zero():
    results = [timed(FAST, 1, limit_ms=1), timed(FAST, rows=2), timed(BROKEN, rows=2)]
    assert pick(summary_of(results), "sol_score") == [(0.5,), (0,)]
    assert pick(summary_of([timed(FAST, 1), *results[1:]]), "sol_score") == [(None,), (None,)]


def test_the_winner_of_each_size(root, capsys):
    assert pick(rows_of(capsys, "best", root), "axes", "solution", "runner_up", "tied", "rejected_elsewhere") == [
        ({"rows": 1}, "fast", "base", False, False),
        ({"rows": 2}, "slow", "base", True, False),
        ({"rows": 3}, "broken", "fast", False, True),
    ]  # fmt: skip
    assert winners([timed(FAST)]) == [(None, None)]


def test_the_text_labels_ungated_times_and_gives_reasons(root, capsys):
    lines = report(capsys, "visualize", root)[1].splitlines()
    assert lines[0] == "double on Chip (cupti clock, cold cache), against base"
    assert (
        " ".join(lines[2].split()) == "rows=1 fast PASSED 1.00 ms 4.00x +-3% 12.00x 100% memory 0"
    )
    assert [line.split()[1] for line in lines if line.endswith("ungated")] == ["fast"]
    assert [line.split()[1] for line in lines if line.endswith("it raised")] == ["broken"]
    title, _, _, second, *_ = report(capsys, "summary", root)[1].splitlines()
    assert title.endswith("10 results, 9 passed, 1 rejected")
    assert re.match(r" +2 +baseline +3/3 +0 +1.00x .* baseline$", second)


@pytest.mark.parametrize(
    ("condition", "other"), [("hardware", "Big chip"), ("clock", "events"), ("cache", "warm")]
)
def test_other_conditions_are_ranked_apart_unless_mixed(condition, other):
    results = [timed(SLOW, 5), timed(BASE, 6), timed(FAST, 1, **{condition: other})]
    assert winners(results) == [("slow", 5), ("fast", 1)]
    assert winners(results, mix=[condition]) == [("fast", 1)]
    assert in_memory(results).get_solution_score("fast") is None


def test_results_without_a_recorded_clock_are_apart_too():
    results = [timed(SLOW, 5, 5), timed(BASE, 6, 5), result("fast", 1)]
    assert winners(results) == [("slow", 5), ("fast", 1)]
    assert winners(results, mix=["clock"]) == [("fast", 1)]


@pytest.mark.parametrize(
    ("results", "is_right"),
    [
        ([timed(FAST, None), timed(FAST, 1, day=2)], False),
        ([timed(FAST, 1), timed(FAST, None, day=2, settings={"cache": "warm"})], False),
        ([timed(FAST, None), timed(FAST, 1, day=2, settings={"iterations": 5, "timeout_seconds": 9})], False),
        ([inexact(), timed(FAST, 1, day=2, settings={"precision": "tf32"})], True),
        ([inexact(day=2), timed(FAST, 1, settings={"precision": "tf32"})], False),
        ([timed(FAST, None), timed(FAST, 1, day=2, settings={"rule": "sol", "atol": 1})], False),
        ([inexact(), timed(FAST, 1, day=2, settings={"constants": ["x"]})], True),
        ([inexact(settings={"constants": ["x"]}), timed(FAST, 1, day=2)], False),
        ([timed(FAST, None, status="TIMEOUT"), timed(FAST, 1, day=2, settings={"timeout_seconds": 9})], False),
        ([timed(FAST, None, status="TIMEOUT"), timed(FAST, 1, day=2, settings={"timeout_seconds": 900})], True),
        ([timed(FAST, None, hardware="Other"), timed(FAST, 1)], True),
        ([timed(FAST, 1, limit={"implausible": True})], False),
        ([inexact(), inexact(day=2, settings={"precision": "tf32"}), timed(FAST, 1, day=3)], False),
        ([foreign(timed(FAST, None)), timed(FAST, 1, day=2)], True),
        ([foreign(timed(FAST, None, day=2)), timed(FAST, 1)], False),
    ],
)  # fmt: skip
def test_a_rejection_stands_until_a_setting_that_bears_on_it_changes(results, is_right):
    assert winners([*results, timed(BASE, 4)])[0] == (("fast", 1) if is_right else ("base", 4))


def test_a_rejection_never_gives_way_silently(tmp_path, capsys):
    results = [inexact(), timed(FAST, 1, day=2, settings={"precision": "tf32"}), timed(BROKEN)]
    errors = report(capsys, "best", stored(tmp_path, results))[2]
    assert '1 rejections, such as one of "fast", gave way' in errors


def test_results_from_before_an_edit_are_left_out_with_a_warning(tmp_path, capsys):
    results = [
        timed(FAST, 1, solution_hash="older"),
        timed(SLOW, 1, definition_hash="older"),
        timed(BROKEN, 1, workload_hash="older"),
        timed(BASE, 4, day=2),
    ]
    status, out, errors = report(capsys, "best", stored(tmp_path, results), "--json")
    assert (status, pick(json.loads(out)["rows"], "solution")) == (0, [("base",)])
    assert "3 results are left out" in errors


def test_the_workload_that_is_listed_now_counts(tmp_path, capsys):
    """One uuid was edited and edited back. The other is listed twice, with different sizes."""
    results = [timed(FAST, rows, rows, day=rows) for rows in (1, 2, 3, 4)]
    listed = [workload(rows=rows) for rows in (1, 3, 4)]
    for trace in results + listed:
        trace.workload.uuid = "edited" if trace.workload.axes["rows"] < 3 else "twice"
    dataset(tmp_path, FAST, *listed).add_traces(results)
    assert pick(rows_of(capsys, "best", tmp_path), "latency_ms") == [(1,), (3,), (4,)]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("change", [{}, {"device": None}, {"gated": False, "cache": "warm"}])
def test_a_slim_record_ranks_as_a_whole_one(separators, change):
    decoy = '"measurement":null,"clock":"host","limit":null,"solution_hash":"a"'
    limits = [{}, {"limit_ms": 1e-7}, {"limit_ms": 2, "limit": {"implausible": True}}]
    traces = [timed(FAST, 3e-5, reason=decoy, **limit) for limit in limits]
    newer = {"version": 2, "variants": [decoy], "untested": [decoy]}
    imported = {"module": decoy, "path": decoy, "found_by": "name", "sha256": "0"}
    provenance = {"imports": [imported], "configs": [{"kernel": "k", "key": decoy, "config": ""}]}
    traces += [timed(FAST, 1, version=2), timed(FAST, 1, **newer)]
    traces += [timed(FAST, time, provenance=provenance, **newer) for time in (1, None)]
    for trace in [*traces, timed(FAST, reason=decoy), timed(FAST, 1, limit={"note": decoy})]:
        data = trace.model_dump(mode="json")
        record = data["evaluation"]["kernelgauge"]
        if record["measurement"]:
            record["measurement"] |= change | {"warnings": [decoy]}
        line = json.dumps(data, separators=separators).encode() + b"\n"
        lazy, whole = ResultReader().read(line, "", 1), Trace.model_validate(data)
        found, expected = results_of([lazy]), results_of([whole])
        few = slim(lazy.evaluation.kernelgauge)
        assert type(few) is SlimRecord  # ranking has left the record unparsed
        assert found == expected != []
        for name in ("version", "solution_hash", "definition_hash", "workload_hash", "provenance"):
            assert getattr(few, name) == getattr(whole.evaluation.kernelgauge, name)


def test_odd_results_break_no_report(tmp_path, capsys):
    stored(tmp_path, [result("fast", 1e-300), result("slow", float("inf")), result("base", 1, error=float("nan")), result("broken", status="TIMEOUT"), timed(FAST, 1, reference_ms=0)])  # fmt: skip
    (tmp_path / "traces/more.jsonl").write_text(result("stranger", 2).model_dump_json())
    for view in ("summary", "best", "visualize"):
        assert report(capsys, view, tmp_path)[0] == 0
        assert "NaN" not in report(capsys, view, tmp_path, "--json")[1]
    status, _, errors = report(capsys, "html", tmp_path, "--output", tmp_path / "page.html")
    assert (status, "2 passes are left out" in errors) == (0, True)
    assert ("(unknown)", 0.2) in pick(rows_of(capsys, "summary", tmp_path), "author", "fast_0")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["best"], "no dataset was named"),
        (["best", "ROOT", "--definitions", "doubel"], 'did you mean "double"'),
        (["best", "ROOT", "--baseline", "slo"], 'did you mean "slow"'),
        (["best", "ROOT", "--baseline", "ann"], 'has 2 solutions by "ann"'),
        (["html", "ROOT", "EMPTY", "--output", "page.html"], "a page shows one dataset"),
        (["html", "EMPTY", "--output", "page.html"], "has no results"),
    ],
)
def test_bad_input_is_named(root, tmp_path, capsys, arguments, words):
    status, out, errors = report(
        capsys, *({"ROOT": root, "EMPTY": tmp_path}.get(a, a) for a in arguments)
    )
    assert (status, out, words in errors) == (2, "", True)


def test_a_page_never_takes_the_place_of_a_folder(root, capsys):
    status, _, errors = report(capsys, "html", root, "--output", root)
    assert (status, "is a folder" in errors) == (1, True)


def test_each_of_several_datasets_is_ranked_by_itself(root, tmp_path, capsys):
    rows = rows_of(capsys, "best", "--local", root, "--local", stored(tmp_path, [timed(SLOW, 0.1)]))
    assert pick(rows, "dataset", "solution")[::3] == [(str(root), "fast"), (str(tmp_path), "slow")]


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@SUM(A1)", " =1", "dec-4", "$7", "(5)", "3 PM", "#N/A", "\N{FULLWIDTH EQUALS SIGN}1", "1e5", "007", "3-4", "true", "'x"])  # fmt: skip
def test_text_that_a_spreadsheet_would_convert_is_marked_as_text(text):
    file = io.StringIO()
    write_csv(
        Report("", ["a", "b", "c"], [Section("", (), [{"a": text, "b": -1.5, "c": 'x;=1,"\n@y'}])]),
        file,
    )
    assert file.getvalue() == f'"a","b","c"\n"\'{text}",-1.5,"x;\'=1,""\n\'@y"\n'


def test_a_runs_table_has_the_share_of_the_limit():
    results = [
        timed(BASE, 4, limit_ms=1),
        timed(FAST, 1, limit={"implausible": True}),
        timed(SLOW, 2, limit={"note": "it is sparse"}),
    ]
    file = io.StringIO()
    show(render(results), file)
    lines = [" ".join(line.split()) for line in file.getvalue().splitlines()]
    assert [line.partition(" - ")[2] for line in lines[2:5]] == ["25% memory", "implausible", "-"]
    assert "never applied" in lines[5] and lines[6].endswith("is unknown: it is sparse")


def test_names_are_never_markup_or_control_codes(tmp_path, capsys):
    hostile = solution(name="[red]\x1b[2J\t=cmd|x\r:smile:", author="=1+1")
    stored(tmp_path, [timed(hostile, 1)], [hostile])
    assert "[red]?[2J?=cmd|x?:smile:" in report(capsys, "summary", tmp_path)[1]
    (row,) = csv.DictReader(io.StringIO(report(capsys, "best", tmp_path, "--csv")[1]))
    assert (row["author"], row["axes"], row["latency_ms"]) == ("'=1+1", "rows=1", "1.0")
    assert rows_of(capsys, "best", tmp_path)[0]["solution"] == hostile.name


@pytest.mark.parametrize("form", ["json", "csv"])
def test_version_1_of_the_output_is_kept(root, capsys, monkeypatch, form):
    monkeypatch.chdir(root)
    commands = [
        "summary .",
        "summary . --by solution",
        "best .",
        "visualize .",
        "compare base fast --local .",
    ]
    found = [report(capsys, *command.split(), f"--{form}")[1] for command in commands]
    assert rounded("".join(found)) == rounded((PINNED / f"all.{form}").read_text())


def test_reports_import_no_torch(root, tmp_path):
    views = [
        ["summary"],
        ["html", "--output", f"{tmp_path}/page.html"],
        ["merge", "--output", f"{tmp_path}/all"],
    ]
    script = f"""
import sys
from kernelgauge.cli.main import main
sys.modules["torch"] = None
sys.exit(sum(main(["report", *view, {str(root)!r}]) for view in {views!r}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr, f"{len(RESULTS)} results" in done.stdout) == (0, "", True)


def test_a_speedup_has_its_interval_in_the_text():
    base, near, far = (solution(f"def run(x): return x + x  # {n}", n) for n in ("base", "near", "far"))  # fmt: skip
    base = base.model_copy(update={"author": "baseline"})
    results = [timed(base, 2), timed(near, 1.98), timed(far, 1, speedup=[12, 11.4, 12.3])]
    dataset = in_memory(results)
    dataset.solutions["double"] = [base, near, far]
    report = views.visualize({"": boards_of(dataset, Choices())})
    _, _, *lines = "\n".join(map(str, as_text(report))).splitlines()
    assert [re.findall(r"~?[\d.]+x(?: \+-\d+%)?", line) for line in lines[:3]] == [
        ["2.00x +-3%", "12.00x +-5%"],
        ["~1.01x +-3%", "6.06x"],
        ["1.00x", "6.00x"],
    ]
    assert lines[-1].startswith("~ Its 95% interval includes 1")
