"""`summary`, `best` and `visualize`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernelgauge.dataset.standings import PASSED, Case, Result
from kernelgauge.formats.measurement import Speedup, format_time
from kernelgauge.report import ranking
from kernelgauge.report.boards import Board, Contest
from kernelgauge.report.comparing import verdict_on
from kernelgauge.report.output import Column, Report, Row, Section

Boards = Mapping[str, Sequence[Board]]
"""By the name of their dataset."""

_factor, _percent = "{:.2f}x".format, "{:.0%}".format

_WHERE = ("dataset", "hardware", "clock", "cache")
_SCORES = (
    *("workloads", "passed", "fastest", "ungated", "score", "success_rate", "win_rate"),
    *("sol_score", "speedup", "limit_share"),
)
_FACTS = {
    "author": ("author", "definitions", "solutions"),
    "solution": ("definition", "solution", "author", "baseline"),
}
_RESULT = (
    *("definition", "workload", "axes", "solution", "author", "status", "latency_ms", "low_ms"),
    *("high_ms", "gated", "speedup", "baseline", "baseline_speedup", "limit_ms", "limit_share"),
    *("bound", "max_absolute_error", "max_relative_error", "reason"),
)
_FIGURES = ("latency_ms", "low_ms", "high_ms", "speedup", "limit_ms", "limit_share", "bound")
_TIMES = (
    Column("latency_ms", "time", format_time),
    Column("over_baseline", "vs baseline", str),
    Column("over_reference", "vs reference", str),
    Column("limit_share", "of limit", _percent),
    Column("bound", "bound"),
    Column("own_share", "own", _percent),
)
_LEGEND = (
    "fastest: the workloads that it wins.",
    "score: the mean speedup over the baseline, and 0 after any rejection.",
    "SOL: the speed-of-light score; 0.5 at the baseline's time, and 1 at the hardware's limit.",
    "of limit: the least time that the hardware allows, as a share of the time taken.",
    "fast_p: the share of all workloads on which it is over p times as fast as the reference.",
    "win@p: the share of those it tried on which it is over p times as fast as the baseline.",
)


def summary(boards: Boards, by: str, ps: Sequence[float] | None) -> Report:
    """The text has both rankings, and p = 1 unless others are asked for."""
    ps, shown = (ps, ps) if ps else (ranking.THRESHOLDS, [1])
    curves = [f"{name}{p:g}" for name in ("fast_", "win@") for p in ps]
    report = Report("summary", [*_WHERE, "rank", *_FACTS[by], *_SCORES, *curves])
    report.facts["totals"] = []
    for title, where, board in _each(boards):
        statuses = Counter(r.status for contest in board.contests for r in contest.results())
        passed, total = statuses[PASSED], statuses.total()
        totals = {"total": total, "passed": passed, "failed": total - passed}
        report.facts["totals"].append(where | totals)
        title += f": {total} results, {passed} passed, {total - passed} rejected"
        solutions = ranking.solutions_on(board)
        entrants = {"author": ranking.authors_among(solutions, board), "solution": solutions}
        for kind in ("author", "solution"):
            rows = [where | row for row in _ranked_rows(entrants[kind], ps)]
            report.sections.append(Section(title, _score_columns(kind, shown), rows, kind == by))
            title = ""
    report.notes = [*_LEGEND]
    return _finished(report)


def _ranked_rows(entrants: Sequence[ranking.Entrant], ps: Sequence[float]) -> Iterator[Row]:
    """Solutions are ranked within their definition. The last three keys are for the text alone."""
    ranks: Counter[str | None] = Counter()
    for entrant in entrants:
        row, group = entrant.row(ps), entrant.facts.get("definition")
        ranks[group] += 1
        is_baseline = entrant.is_baseline or row.get("solution", "") == row.get("baseline")
        ungated = f"{row['ungated']} ungated" if row["ungated"] else ""
        yield row | {
            "rank": ranks[group],
            "tally": f"{row['passed']}/{row['workloads']}",
            "shown_score": 1.0 if entrant.is_baseline else row["score"],
            "note": _joined("baseline" if is_baseline else "", ungated),
        }


def _score_columns(kind: str, ps: Sequence[float]) -> list[Column]:
    names = ("definition", "solution", "author") if kind == "solution" else ("author",)
    return [
        Column("rank", "#", str),
        *(Column(name, name) for name in names),
        Column("tally", "passed", str),
        Column("fastest", "fastest", str),
        Column("shown_score", "score", _factor),
        Column("sol_score", "SOL", "{:.2f}".format),
        Column("speedup", "vs reference", _factor),
        Column("limit_share", "of limit", _percent),
        *(Column(f"{n}{p:g}", f"{n}{p:g}", _percent) for n in ("fast_", "win@") for p in ps),
        Column("note", "note"),
    ]


def best(boards: Boards) -> Report:
    report = Report("best", [*_WHERE, *_RESULT, "runner_up", "lead", "tied", "rejected_elsewhere"])
    columns = [Column("size", "workload"), Column("solution", "winner"), *_TIMES]
    columns += [Column("runner_up", "runner-up"), Column("lead", "lead", _factor)]
    for title, where, board in _each(boards):
        for contest in board.contests:
            rows = [where | row for row in winners(board, contest)]
            heading = f"{contest.definition} on {title}{_against(contest)}"
            report.sections.append(Section(heading, [*columns, Column("note", "note")], rows))
    return _finished(report)


def winners(board: Board, contest: Contest) -> Iterator[Row]:
    """A row for each workload, with no solution in it if none has passed."""
    rejected = {result.solution for result in contest.results() if result.status != PASSED}
    for case, results in contest.cases.items():
        passes = [result for result in results.values() if result.status == PASSED]
        if not passes:
            yield _workload(contest, case) | {"note": "no solution passed"}
            continue
        first, *rest = passes
        row = _row(board, contest, first)
        row["rejected_elsewhere"] = first.solution in rejected
        if rest:
            row["runner_up"], row["lead"] = rest[0].solution, rest[0].latency_ms / first.latency_ms
            row["tied"] = verdict_on(rest[0], first) != "faster"
        tied = "too close to tell" if row.get("tied") else ""
        elsewhere = "rejected on another workload" if row["rejected_elsewhere"] else ""
        yield row | {"note": _joined(row["note"], tied, elsewhere)}


def visualize(boards: Boards) -> Report:
    report = Report("visualize", [*_WHERE, *_RESULT])
    columns = [Column("size", "workload"), Column("solution", "solution")]
    columns += [Column("status", "verdict"), *_TIMES]
    columns += [Column("max_absolute_error", "error", "{:.2g}".format), Column("note", "note")]
    for title, where, board in _each(boards):
        for contest in board.contests:
            rows = [where | _row(board, contest, result) for result in contest.results()]
            heading = f"{contest.definition} on {title}{_against(contest)}"
            report.sections.append(Section(heading, columns, rows))
    return _finished(report)


def _workload(contest: Contest, case: Case) -> Row:
    place = {"definition": contest.definition, "baseline": contest.baseline}
    return place | {"workload": case.uuid, "axes": dict(case.axes), "size": str(case)}


def _row(board: Board, contest: Contest, result: Result) -> Row:
    row, errors = _workload(contest, result.case), result.evaluation.correctness
    row |= {"solution": result.solution, "author": board.author_of(result.solution)}
    row |= {"status": result.status, "gated": result.gated, "reason": result.reason or None}
    row["note"] = row["reason"] or _joined(
        "ungated" if result.gated is False else "",
        *(f"not tested: {words}" for words in result.untested),
    )
    if errors:
        row["max_absolute_error"] = errors.max_absolute_error
        row["max_relative_error"] = errors.max_relative_error
    if result.status == PASSED:
        figures: dict[str, Any] = {key: getattr(result, key) for key in _FIGURES}
        figures["baseline_speedup"] = contest.baseline_ms[result.case] / result.latency_ms
        row |= {key: value or None for key, value in figures.items()}
        row["own_share"] = result.own_share
        over_baseline = _between(contest.cases[result.case].get(contest.baseline or ""), result)
        row["over_baseline"] = _shown(row["baseline_speedup"], over_baseline)
        row["over_reference"] = _shown(row["speedup"], result.speedup_interval)
    return row


def _between(baseline: Result | None, result: Result) -> Speedup | None:
    if baseline is None or baseline is result:
        return None
    old, new = ((each.latency_ms, each.low_ms, each.high_ms) for each in (baseline, result))
    return Speedup.between(old, new) if all(old + new) else None


def _shown(factor: float | None, interval: Speedup | None) -> Speedup | str | None:
    """For the text alone. FlashInfer-Bench's results have no interval."""
    return (interval if interval and interval.factor > 0 else _factor(factor)) if factor else None


def _joined(*notes: str) -> str:
    return ", ".join(filter(None, notes))


def _against(contest: Contest) -> str:
    return f", against {contest.baseline}" if contest.baseline else ""


def _each(boards: Boards) -> Iterator[tuple[str, Row, Board]]:
    for dataset, group in boards.items():
        for board in group:
            title = f"{board.conditions} in {dataset}" if len(boards) > 1 else str(board.conditions)
            yield title, {"dataset": dataset, **board.conditions._asdict()}, board


def _finished(report: Report) -> Report:
    rows = [row for section in report.sections for row in section.rows]
    if any(row.get("own_share") is not None for row in rows):
        report.keys = [*report.keys, "own_share"]
    if not rows:
        report.notes = ['There are no results; "kernelgauge run" makes them.']
    if any(row.get("ungated") or row.get("gated") is False for row in rows):
        report.notes.append("An ungated time includes the gaps between launches.")
    shown = (row.get(key) for row in rows for key in ("over_baseline", "over_reference"))
    if any(isinstance(speedup, Speedup) and not speedup.differs for speedup in shown):
        report.notes.append("~ Its 95% interval includes 1, so no difference is shown.")
    if any((row.get("limit_share") or 0) > 1.005 for row in rows):
        report.notes.append("A share can pass 100%, as when a kernel's last writes end in L2.")
    return report
