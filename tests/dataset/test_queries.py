import pytest
from making import definition, result, solution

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
