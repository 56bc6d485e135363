"""Which result stands for a solution on a workload, and which results may be compared."""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernelgauge.dataset.briefs import Brief, BriefLimit, brief_of
from kernelgauge.formats import (
    Definition,
    Evaluation,
    EvaluationStatus,
    Record,
    Settings,
    Solution,
    Trace,
)
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.limit import Limit
from kernelgauge.formats.solution import solution_hash

PASSED = EvaluationStatus.PASSED.value
IMPLAUSIBLE = "IMPLAUSIBLE"
"""Right, but in a time that the memory does not allow. It counts as a rejection."""

_TIMING = {"clock", "cache", "warmup_runs", "iterations", "num_trials", "profile_baseline"}


class Conditions(NamedTuple):
    """Times compare only where these are equal. None is not recorded, as by FlashInfer-Bench."""

    hardware: str
    clock: str | None
    cache: str | None

    def __str__(self) -> str:
        method = f"{self.clock} clock, {self.cache} cache"
        return f"{self.hardware} ({method if self.clock else 'clock and cache not recorded'})"


class Case(NamedTuple):
    """A workload. Its axes count, because a file can be edited under the same uuid."""

    uuid: str
    axes: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in self.axes) or self.uuid


class Result(NamedTuple):
    definition: str
    solution: str
    case: Case
    conditions: Conditions
    status: str
    evaluation: Evaluation
    latency_ms: float = 0.0
    """0 where there is none, as for all of the following."""
    speedup: float = 0.0
    """Over the reference."""
    low_ms: float = 0.0
    high_ms: float = 0.0
    gated: bool | None = None
    """None where there was no gate to close, or none is recorded."""
    limit: Limit | BriefLimit | None = None

    @property
    def reason(self) -> str:
        """Why it was rejected. FlashInfer-Bench has only a log, which ends in the error."""
        if self.status == IMPLAUSIBLE:
            return "its time is below what the memory allows, so it can't have done the work"
        if self.status == PASSED:
            return ""
        record, errors = self.evaluation.kernelgauge, self.evaluation.correctness
        if record and record.reason:
            return record.reason
        if errors:
            absolute, relative = errors.max_absolute_error, errors.max_relative_error
            return f"largest errors: {absolute:.3g} absolute, {relative:.3g} relative"
        return self.evaluation.log.strip().rpartition("\n")[2]


Key = tuple[str, str, Case]
"""Definition, solution and workload."""


def results_of(
    traces: Iterable[Trace],
    definition: Definition | None = None,
    solutions: Iterable[Solution] = (),
) -> list[Result]:
    """One definition's results, in order of time. Those are left out that came before an edit of
    the definition, of one of these solutions, or of their workload.
    """
    own_hash = definition_hash(definition) if definition else None
    hashes = {solution.name: solution_hash(solution) for solution in solutions}
    found, cases, versions = [], dict[int, Case](), dict[str, str]()
    for trace in sorted(traces, key=lambda t: t.evaluation.timestamp if t.evaluation else ""):
        evaluation, solution, workload = trace.evaluation, trace.solution, trace.workload
        if evaluation is None or solution is None:
            continue
        record = evaluation.kernelgauge and brief_of(evaluation.kernelgauge)
        if record:
            is_edited = hashes.get(solution) not in (None, record.solution_hash)
            if is_edited or own_hash not in (None, record.definition_hash):
                continue
            versions[workload.uuid] = record.workload_hash
        if (case := cases.get(id(workload))) is None:
            case = cases[id(workload)] = Case(workload.uuid, tuple(sorted(workload.axes.items())))
        result = _result((trace.definition, solution, case), evaluation, record)
        found.append((result, record and record.workload_hash))
    return [own for own, version in found if version in (None, versions.get(own.case.uuid))]


def _result(key: Key, evaluation: Evaluation, record: Brief | Record | None) -> Result:
    hardware, performance = evaluation.environment.hardware, evaluation.performance
    if performance is None:
        return Result(*key, _conditions(hardware, None, None), evaluation.status.value, evaluation)
    latency_ms, speedup = _finite(performance.latency_ms), _finite(performance.speedup_factor)
    measurement, limit = (record.measurement, record.limit) if record else (None, None)
    status = IMPLAUSIBLE if limit and limit.implausible else PASSED
    if measurement is None:
        conditions = _conditions(hardware, None, None)
        return Result(*key, conditions, status, evaluation, latency_ms, speedup, limit=limit)
    conditions = _conditions(hardware, measurement.clock, measurement.cache)
    estimate = measurement.device or measurement.host
    times = latency_ms, speedup, _finite(estimate.low_ms), _finite(estimate.high_ms)
    gated = measurement.gated if measurement.device else None
    return Result(*key, conditions, status, evaluation, *times, gated, limit)


_conditions = functools.lru_cache(Conditions)


def _finite(value: float) -> float:
    """No clock gives a time, or a ratio of two, outside these ends. Ratios of those overflow."""
    return value if 1e-12 < value < 1e12 else 0.0


def standings(
    results: Iterable[Result], mix: Collection[str] = (), latest: bool = False
) -> dict[Conditions, dict[Key, Result]]:
    """The fastest pass, or with `latest` the last, unless a rejection stands.

    A rejection has no clock, so it stands in all the tables of its hardware that have its
    definition. `mix` names the conditions whose differences are to be ignored.
    """
    tables: dict[Conditions, dict[Key, Result]] = {}
    rejections: dict[tuple[str, Key], Result] = {}
    for result in results:
        key, conditions = result[:3], _mixed(result.conditions, mix) if mix else result.conditions
        if result.status != PASSED:
            rejections[conditions.hardware, key] = result
            continue
        rejection = rejections.get((conditions.hardware, key))
        if rejection and (latest or _overrules(result, rejection)):
            del rejections[conditions.hardware, key]
        table = tables.setdefault(conditions, {})
        if latest or key not in table or result.latency_ms < table[key].latency_ms:
            table[key] = result
    timed = {conditions: {key[0] for key in table} for conditions, table in tables.items()}
    for (hardware, key), result in rejections.items():
        alike = [conditions for conditions in timed if conditions.hardware == hardware]
        homes = [conditions for conditions in alike if key[0] in timed[conditions]]
        for conditions in homes or alike or [_mixed(result.conditions, mix)]:
            tables.setdefault(conditions, {})[key] = result
    return tables


def _mixed(conditions: Conditions, mix: Collection[str]) -> Conditions:
    own = conditions._asdict()
    if conditions.clock is None and "clock" in mix:
        own["cache"] = "cold"  # FlashInfer-Bench's only policy
    return Conditions(**own | dict.fromkeys(mix, "any"))


def _overrules(later: Result, rejection: Result) -> bool:
    """A pass under the same rules proves nothing: the kernel is then wrong now and again."""
    records = later.evaluation.kernelgauge, rejection.evaluation.kernelgauge
    if records[0] is None or records[1] is None or rejection.status == IMPLAUSIBLE:
        return False
    beside = _TIMING if rejection.status == "TIMEOUT" else _TIMING | {"timeout_seconds"}
    return any(
        getattr(records[0].settings, name) != getattr(records[1].settings, name)
        for name in Settings.model_fields.keys() - beside
    )
