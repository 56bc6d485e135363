"""A board's solutions and authors, with their scores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelgauge.dataset import scores
from kernelgauge.dataset.scores import SpeedupMetrics
from kernelgauge.dataset.standings import PASSED, Case, Result
from kernelgauge.report.boards import Board, Contest

Row = dict[str, Any]

THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
"""KernelBench's values of p."""

# A right kernel counts for fast_0 even if the reference was not timed.
_UNTIMED = math.ulp(0)


@dataclass
class Entrant:
    """A solution, or an author with their fastest pass on each workload."""

    facts: Row
    workloads: int
    """All that it could have tried."""
    results: list[tuple[Contest, Result]] = field(default_factory=list)
    score: SpeedupMetrics | None = None
    sol_score: float | None = None

    def fast(self, ps: Sequence[float]) -> list[float]:
        """Over the reference, as a share of all workloads."""
        speedups = [own.speedup or _UNTIMED for _, own in self.results if own.status == PASSED]
        return scores.shares_above(speedups, self.workloads, ps)

    def win(self, ps: Sequence[float]) -> list[float]:
        """Over the baseline, as a share of the workloads tried."""
        return scores.shares_above(self.over_rivals(), len(self.results), ps)

    def over_rivals(self) -> list[float]:
        """The speedup of each pass over the baseline, or else the fastest solution."""
        return [
            (contest.baseline_ms(own.case) or _winner(contest, own.case).latency_ms)
            / own.latency_ms
            for contest, own in self.results
            if own.status == PASSED
        ]

    def row(self, ps: Sequence[float]) -> Row:
        passes = [(contest, own) for contest, own in self.results if own.status == PASSED]
        return self.facts | {
            "workloads": len(self.results),
            "passed": len(passes),
            "fastest": sum(_winner(contest, own.case) is own for contest, own in passes),
            "ungated": sum(own.gated is False for _, own in passes),
            "score": self.score and self.score.avg_speedup,
            "success_rate": self.score and self.score.success_rate,
            "win_rate": self.score and self.score.win_rate,
            "sol_score": self.sol_score,
            "speedup": _geometric_mean(own.speedup for _, own in passes),
            "limit_share": _geometric_mean(own.limit and own.limit.share for _, own in passes),
            **{f"fast_{p:g}": share for p, share in zip(ps, self.fast(ps), strict=True)},
            **{f"win@{p:g}": share for p, share in zip(ps, self.win(ps), strict=True)},
        }


def solutions_on(board: Board) -> list[Entrant]:
    """By definition, and within each the best first."""
    return [
        entrant for contest in board.contests for entrant in _ranked(_solutions(board, contest))
    ]


def _solutions(board: Board, contest: Contest) -> Iterator[Entrant]:
    by_name: dict[str, list[Result]] = {}
    for results in contest.cases.values():
        for name, result in results.items():
            by_name.setdefault(name, []).append(result)
    anchors = {case: _anchor(contest, case) for case in contest.cases}
    for name, own in by_name.items():
        facts = {"definition": contest.definition, "solution": name}
        facts |= {"author": board.author_of(name)}
        pairs = [(result, contest.cases[result.case].get(contest.baseline or "")) for result in own]
        sol_scores = [
            scores.sol_score(result.latency_ms, *anchor) if result.status == PASSED else 0.0
            for result in own
            if (anchor := anchors[result.case])
        ]
        yield Entrant(
            {**facts, "baseline": contest.baseline},
            board.workloads[contest.definition],
            [(contest, result) for result in own],
            scores.score_of(pairs),
            _mean(sol_scores),
        )


def _anchor(contest: Contest, case: Case) -> tuple[float, float] | None:
    """The times of the baseline, or else the reference, and of the limit."""
    passes = [result for result in contest.cases[case].values() if result.status == PASSED]
    limit_ms = next((own.limit.time_ms for own in passes if own.limit and own.limit.time_ms), 0)
    baseline_ms = contest.baseline_ms(case) or reference_ms(passes)
    return (baseline_ms, limit_ms) if baseline_ms and limit_ms else None


def reference_ms(results: Iterable[Result]) -> float:
    """The best of the reference's times on one workload; 0 if it was never timed."""
    return min((own.speedup * own.latency_ms for own in results if own.speedup), default=0.0)


def authors_among(solutions: Sequence[Entrant], board: Board) -> list[Entrant]:
    """The best first. An author's scores are those of their best solution of each definition."""
    by_author: dict[str, dict[str, list[Entrant]]] = {}
    for entrant in solutions:
        own = by_author.setdefault(entrant.facts["author"], {})
        own.setdefault(entrant.facts["definition"], []).append(entrant)
    workloads = sum(board.workloads.values())
    return _ranked(_author(name, own, workloads) for name, own in by_author.items())


def _author(name: str, by_definition: dict[str, list[Entrant]], workloads: int) -> Entrant:
    best: dict[tuple[str, Case], tuple[Contest, Result]] = {}
    scored: dict[str, dict[str, SpeedupMetrics]] = {}
    sol_scores = []
    for definition, entrants in by_definition.items():
        contest, names = entrants[0].results[0][0], {own.facts["solution"] for own in entrants}
        for case in {result.case for own in entrants for _, result in own.results}:
            first = next(own for solution, own in contest.cases[case].items() if solution in names)
            best[definition, case] = contest, first
        scored[definition] = {
            own.facts["solution"]: own.score
            for own in entrants
            if own.score and own.facts["solution"] != contest.baseline
        }
        known = [own.sol_score for own in entrants if own.sol_score is not None]
        sol_scores += [max(known)] if known else []
    facts = {"author": name, "definitions": len(by_definition)}
    facts["solutions"] = sum(map(len, by_definition.values()))
    return Entrant(
        facts, workloads, [*best.values()], scores.author_score(scored), _mean(sol_scores)
    )


def _ranked(entrants: Iterable[Entrant]) -> list[Entrant]:
    """By score. Those without one follow, by their share of passes and then their speed."""

    def merit(entrant: Entrant) -> tuple[object, ...]:
        score, name = entrant.score, entrant.facts.get("solution", entrant.facts["author"])
        if score:
            return 0, -score.avg_speedup, name
        speedups = entrant.over_rivals()
        return 1, -len(speedups) / len(entrant.results), -(_geometric_mean(speedups) or 0), name

    return sorted(entrants, key=merit)


def _winner(contest: Contest, case: Case) -> Result:
    return next(iter(contest.cases[case].values()))


def _mean(values: Sequence[float]) -> float | None:
    return math.fsum(values) / len(values) if values else None


def _geometric_mean(values: Iterable[Any]) -> float | None:
    mean = _mean([math.log(value) for value in values if value and 0 < value < math.inf])
    return None if mean is None else math.exp(mean)
