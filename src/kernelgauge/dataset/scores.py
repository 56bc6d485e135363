"""Solution and author scores against a baseline author, as FlashInfer-Bench defines them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from kernelgauge.errors import InputError
from kernelgauge.formats import Solution, Trace
from kernelgauge.formats.base import Model


class SpeedupMetrics(Model):
    avg_speedup: float
    definitions: int
    workloads: int
    success_rate: float
    win_rate: float
    best_solutions: dict[str, str] | None = None


class TraceSetSummary(Model):
    total: int
    passed: int
    failed: int
    rankings: list[tuple[str, SpeedupMetrics]]


def baseline_among(solutions: Sequence[Solution], author: str) -> Solution:
    """The one solution by `author` among a definition's solutions."""
    found = [solution for solution in solutions if solution.author == author]
    if len(found) != 1:
        raise InputError(
            f'"{solutions[0].definition}" has {len(found)} solutions by the baseline author '
            f'"{author}"; keep exactly one, or name another baseline_author'
        )
    return found[0]


def solution_score(name: str, baseline: str, traces: Sequence[Trace]) -> SpeedupMetrics | None:
    """The mean speedup over the workloads that both ran. One failure makes it zero."""
    own = [trace for trace in traces if trace.solution == name and trace.evaluation]
    baseline_ms = _best_latencies(trace for trace in traces if trace.solution == baseline)
    shared = baseline_ms.keys() & set(map(_setting, own))
    if name == baseline or not shared:
        return None
    passed = all(trace.is_successful() for trace in own)
    own_ms = _best_latencies(own)
    speedups = [baseline_ms[key] / own_ms[key] if passed else 0.0 for key in sorted(shared)]
    return SpeedupMetrics(
        avg_speedup=fmean(speedups),
        definitions=1,
        workloads=len(shared),
        success_rate=float(passed),
        win_rate=fmean(speedup > 1 for speedup in speedups),
    )


def author_score(scores: Mapping[str, Mapping[str, SpeedupMetrics]]) -> SpeedupMetrics | None:
    """The mean of the best score for each definition; `scores` is by definition, then solution."""
    best = {
        definition: max(by_name.items(), key=lambda item: item[1].avg_speedup)
        for definition, by_name in scores.items()
        if by_name
    }
    if not best:
        return None
    chosen = [score for _, score in best.values()]
    return SpeedupMetrics(
        avg_speedup=fmean(score.avg_speedup for score in chosen),
        definitions=len(chosen),
        workloads=sum(score.workloads for score in chosen),
        success_rate=fmean(score.success_rate for score in chosen),
        win_rate=fmean(score.win_rate for score in chosen),
        best_solutions={definition: name for definition, (name, _) in best.items()},
    )


def _setting(trace: Trace) -> tuple[str, str]:
    """Times are only ever divided by those of the same workload on the same hardware."""
    return trace.workload.uuid, trace.evaluation.environment.hardware if trace.evaluation else ""


def _best_latencies(traces: Iterable[Trace]) -> dict[tuple[str, str], float]:
    best: dict[tuple[str, str], float] = {}
    for trace in traces:
        if trace.evaluation and (performance := trace.evaluation.performance):
            if performance.latency_ms <= 0:
                raise InputError(
                    f'"{trace.solution}" passed workload {trace.workload.uuid} with no latency; '
                    "remove that trace and run it again"
                )
            key = _setting(trace)
            best[key] = min(performance.latency_ms, best.get(key, math.inf))
    return best
