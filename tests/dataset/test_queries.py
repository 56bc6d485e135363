import pytest
from making import definition, result, solution, workload
from ranked import BASE, DOUBLE, FAST, SLOW, SOLUTIONS, timed

import kernelgauge as kg


def with_results(*results):
    authors = {"base": "baseline", "fast": "ann", "slow": "ann", "broken": "bob"}
    solutions = [solution(name=name, author=author) for name, author in authors.items()]
    return kg.TraceSet(
        None, {"double": definition()}, {"double": solutions}, {}, {"double": [*results]}
    )


SCORED = with_results(
    *(result("base", 4, rows) for rows in (1, 2)),
    result("base", 8, 1),
    result("fast", 1, 1, error=0.5),
    result("fast", 8, 2),
    result("fast", 0.01, 2, hardware="Another chip", error=0.5),
    result("slow", 2, 1),
    result("broken", 3, 1),
    result("broken", rows=2, status="TIMEOUT"),
)


def test_the_best_trace_has_no_error_limit_unless_given_one():
    assert SCORED.get_best_trace("double", {"rows": 1}).solution == "fast"
    assert SCORED.get_best_trace("double", {"rows": 1}, max_abs_error=0.01).solution == "slow"
    assert SCORED.get_best_trace("double", {"rows": 3}) is None
    assert len(SCORED.filter_traces("double")) == 8
    assert len(SCORED.filter_traces("double", rtol=0.01)) == 6


def test_a_solutions_score_uses_the_best_times_on_the_same_hardware():
    score = SCORED.get_solution_score("fast")
    assert (score.avg_speedup, score.workloads, score.win_rate) == ((4 + 0.5) / 2, 2, 0.5)
    assert SCORED.get_solution_score("broken").avg_speedup == 0
    assert SCORED.get_solution_score("base") is None
    with pytest.raises(ValueError, match="0 solutions by the baseline author"):
        SCORED.get_solution_score("fast", baseline_author="nobody")


def test_authors_are_ranked_by_their_best_solutions():
    assert SCORED.get_author_score("ann").best_solutions == {"double": "fast"}
    summary = SCORED.summary()
    assert (summary.total, summary.passed, summary.failed) == (9, 8, 1)
    assert [(name, score.avg_speedup) for name, score in summary.rankings] == [
        ("ann", 2.25),
        ("bob", 0),
    ]
    assert summary.rankings == SCORED.rank_authors()
    assert SCORED.summary(baseline_author="nobody").rankings == []


def test_a_result_of_an_unknown_solution_is_refused_whole():
    opened = with_results()
    with pytest.raises(ValueError, match="no solution 'stranger'"):
        opened.add_traces([result("fast"), result("stranger")])
    assert opened.traces == {"double": []}


def test_an_implausible_time_is_never_the_best():
    results = [timed(FAST, 1, limit={"implausible": True}), timed(SLOW, 2)]
    opened = kg.TraceSet(None, {"double": DOUBLE}, {"double": SOLUTIONS}, {}, {"double": results})
    assert opened.filter_traces("double") == [opened.get_best_trace("double")] == results[1:]


def test_results_for_a_workload_that_was_edited_since_count_in_no_query():
    edited = workload(rows=9)
    edited.workload.uuid = "rows1"
    parts = DOUBLE, SOLUTIONS, [edited], [timed(BASE, 4), timed(FAST, 1)]
    opened = kg.TraceSet(None, *({"double": part} for part in parts))
    assert (opened.get_best_trace("double"), opened.rank_authors()) == (None, [])


def test_an_unknown_definition_is_named():
    for ask in (
        lambda: SCORED.rank_authors(definition_name="doubel"),
        lambda: SCORED.add_workload_traces([workload("doubel")]),
    ):
        with pytest.raises(kg.KernelgaugeError, match=r'^the dataset .* mean "double"') as raised:
            ask()
        assert isinstance(raised.value, KeyError) and isinstance(raised.value, ValueError)


def test_a_default_dataset_that_is_a_file_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIB_DATASET_PATH", str(tmp_path / "file"))
    with pytest.raises(kg.KernelgaugeError, match="set FIB_DATASET_PATH"):
        kg.TraceSet.from_path()


def test_the_folders_have_flashinfer_benchs_names(tmp_path):
    opened = kg.TraceSet(tmp_path)
    for folder in ("definitions", "solutions", "workloads", "traces", "blob", "blob/workloads"):
        assert getattr(opened, f"{folder.replace('/', '_')}_path") == tmp_path / folder
