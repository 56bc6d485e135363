"""Which result stands for a solution on a workload, and which results may be compared."""

import functools
from collections.abc import Collection, Iterable
from operator import itemgetter
from typing import NamedTuple

from kernelgauge.dataset.imported_code import NO_PROVENANCE, ImportedCode, provenance_of
from kernelgauge.dataset.lazy_results import SlimRecord, slim
from kernelgauge.formats import (
    Definition,
    Evaluation,
    EvaluationStatus,
    Record,
    ScalarInput,
    Solution,
    Trace,
    Workload,
)
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.measurement import Speedup
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import axes_label

PASSED = EvaluationStatus.PASSED.value
IMPLAUSIBLE = "IMPLAUSIBLE"
"""Right, but in a time that the memory does not allow. It counts as a rejection."""
IMPLAUSIBLE_REASON = "its time is below what the memory allows, so it can't have done the work"

_COMPARISON_SETTINGS = {
    *("rule", "atol", "rtol", "required_matched_ratio", "max_error_cap"),
    *("allow_negative_inf", "precision"),
}
_CUT_SHORT = {"build_error", "exception", "crash", "exit", "timeout"}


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
        return axes_label(dict(self.axes)) or self.uuid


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
    limit_ms: float = 0.0
    limit_share: float = 0.0
    gated: bool | None = None
    """None where there was no gate to close, or none is recorded."""
    bound: str | None = None
    untested: tuple[str, ...] = ()
    speedup_interval: Speedup | None = None
    own_share: float | None = None
    """Of its device time, in kernels that it wrote."""

    @property
    def reason(self) -> str:
        """Why it was rejected. FlashInfer-Bench has only a log, which ends in the error."""
        if self.status == IMPLAUSIBLE:
            return IMPLAUSIBLE_REASON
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
    workloads: Iterable[Trace] = (),
) -> list[Result]:
    """One definition's results, in order of time. Those are left out that came before an edit of
    the definition, of one of these solutions or the code that it imports, or of their workload.
    """
    current_hash = definition_hash(definition) if definition else None
    hashes = {solution.name: solution_hash(solution) for solution in solutions}
    listed: dict[str, list[Workload]] = {}
    for trace in workloads:
        listed.setdefault(trace.workload.uuid, []).append(trace.workload)
    found, cases = [], dict[int, tuple[Case, str | None]]()
    for trace in traces:
        evaluation, solution, workload = trace.evaluation, trace.solution, trace.workload
        if evaluation is None or solution is None:
            continue
        if (known := cases.get(id(workload))) is None:
            known = cases[id(workload)] = _case(workload, listed.get(workload.uuid, []))
        (case, lineage), record, version = known, None, None
        if evaluation.kernelgauge is not None:
            record = slim(evaluation.kernelgauge)
            is_edited = hashes.get(solution) not in (None, record.solution_hash)
            if is_edited or lineage is None or current_hash not in (None, record.definition_hash):
                continue
            version = record.workload_hash
        result = _result(trace.definition, solution, case, evaluation, record)
        found.append((evaluation.timestamp, result, lineage, version, provenance_of(record)))
    found.sort(key=itemgetter(0))
    latest = {lineage: version for _, _, lineage, version, _ in found if version is not None}
    code = ImportedCode((result.solution, imported) for _, result, _, _, imported in found)
    return [
        result
        for _, result, lineage, version, imported in found
        if version in (None, latest.get(lineage))
        and not (result.solution in hashes and code.change(result.solution, imported))
    ]


def _case(workload: Workload, listed: list[Workload]) -> tuple[Case, str | None]:
    """And what its versions have in common; None if the dataset lists it with other numbers now.
    Other edits show only in the hashes of later results, because hashing blobs is slow.
    """
    case = Case(workload.uuid, tuple(sorted(workload.axes.items())))
    if not listed:
        return case, workload.uuid
    given = _numbers(workload)
    for numbers in map(_numbers, listed):
        if all(numbers.get(name, value) == value for name, value in given.items()):
            return case, repr(case)
    return case, None


def _numbers(workload: Workload) -> dict[str, str]:
    """As text, in which a NaN equals itself."""
    inputs = workload.inputs.items()
    scalars = {f"={key}": given.value for key, given in inputs if isinstance(given, ScalarInput)}
    return {name: repr(value) for name, value in {**workload.axes, **scalars}.items()}


def _result(
    definition: str,
    solution: str,
    case: Case,
    evaluation: Evaluation,
    record: Record | SlimRecord | None,
) -> Result:
    hardware, performance = evaluation.environment.hardware, evaluation.performance
    conditions = _conditions(hardware, None, None)
    if performance is None:
        return Result(definition, solution, case, conditions, evaluation.status.value, evaluation)
    status, gated, bound = PASSED, None, None
    low_ms = high_ms = limit_ms = share = None
    if record and (measurement := record.measurement):
        conditions = _conditions(hardware, measurement.clock, measurement.cache)
        latency = measurement.device or measurement.host
        low_ms, high_ms = latency.low_ms, latency.high_ms
        gated = measurement.gated if measurement.device else None
    if record and (limit := record.limit):
        limit_ms, share, bound = limit.time_ms, limit.share, limit.bound
        status = IMPLAUSIBLE if limit.implausible else PASSED
    figures = performance.latency_ms, performance.speedup_factor, low_ms, high_ms, limit_ms, share
    # No real time or speedup lies outside this range, and ratios of such values overflow.
    sane = [value if value and 1e-12 < value < 1e12 else 0.0 for value in figures]
    about = definition, solution, case, conditions, status, evaluation
    own_share = record.ownership.share if record and record.ownership else None
    notes = (record.untested, record.speedup, own_share) if record else ((), None, None)
    return Result._make((*about, *sane, gated, bound, *notes))


_conditions = functools.lru_cache(Conditions)


def standings(
    results: Iterable[Result], mix: Collection[str] = (), latest: bool = False
) -> dict[Conditions, dict[Key, Result]]:
    """The fastest pass, or with `latest` the last, unless a rejection stands.

    A rejection has no clock, so it stands in all the tables of its hardware that have its
    definition. `mix` names the conditions whose differences are to be ignored.
    """
    tables: dict[Conditions, dict[Key, Result]] = {}
    rejections: dict[tuple[str, Key], list[Result]] = {}
    for result in results:
        key, conditions = result[:3], _mixed(result.conditions, mix) if mix else result.conditions
        if result.status != PASSED:
            rejections.setdefault((conditions.hardware, key), []).append(result)
            continue
        if earlier := rejections.get((conditions.hardware, key)):
            earlier[:] = [old for old in earlier if not (latest or _overrules(result, old))]
        table = tables.setdefault(conditions, {})
        if latest or key not in table or result.latency_ms < table[key].latency_ms:
            table[key] = result
    timed = {conditions: {key[0] for key in table} for conditions, table in tables.items()}
    for (hardware, key), standing in rejections.items():
        if standing:
            alike = [conditions for conditions in timed if conditions.hardware == hardware]
            homes = [conditions for conditions in alike if key[0] in timed[conditions]]
            for conditions in homes or alike or [_mixed(standing[-1].conditions, mix)]:
                tables.setdefault(conditions, {})[key] = standing[-1]
    return tables


def _mixed(conditions: Conditions, mix: Collection[str]) -> Conditions:
    fields = conditions._asdict()
    if conditions.clock is None and "clock" in mix:
        fields["cache"] = "cold"  # FlashInfer-Bench's only policy
    return Conditions(**fields | dict.fromkeys(mix, "any"))


def _overrules(later: Result, rejection: Result) -> bool:
    """Only if a setting that bears on the rejection has changed. Else the pass proves nothing: the
    kernel is wrong now and again. Another tool's rejection was under its own rules.
    """
    passed, rejected = later.evaluation.kernelgauge, rejection.evaluation.kernelgauge
    if passed and rejected and clears(passed, rejected):
        return True
    if passed is None or rejection.status == IMPLAUSIBLE:
        return False
    if rejected is None:
        return True
    now, then = passed.settings, rejected.settings
    if not set(now.constants) <= set(then.constants):
        return True
    if rejected.phase == "hard inputs" and not now.hard_inputs:
        return passed.version >= rejected.version  # an older release had no choice
    if rejected.phase == "backward" and now.backward is False:
        return True
    if rejected.cause == "library_kernels":
        return (now.require_own_kernels or 0) < (then.require_own_kernels or 0)
    if rejected.cause == "no_backward":
        return not now.backward
    if rejection.status == EvaluationStatus.TIMEOUT:
        return now.timeout_seconds > then.timeout_seconds
    return rejection.status == EvaluationStatus.INCORRECT_NUMERICAL and any(
        getattr(now, name) != getattr(then, name) for name in _COMPARISON_SETTINGS
    )


def clears(passed: Record, rejected: Record) -> bool:
    """Whether a later pass on the same workload shows that a rejection no longer holds, with no
    setting loosened: a newer judge gave it, or the rejection came before an import had succeeded.
    """
    now, then = passed.settings, rejected.settings
    changed = {name for name in _COMPARISON_SETTINGS if getattr(now, name) != getattr(then, name)}
    is_default = now.rule == "default" and now.precision is None
    if (changed and not is_default) or not set(now.constants) <= set(then.constants):
        return False
    if passed.version > rejected.version:
        return True
    # A module that is missing, or that kills its process, leaves no hash to compare.
    is_early = rejected.phase in ("build", "first call") and rejected.cause in _CUT_SHORT
    return is_early and bool(_imported(passed) - _imported(rejected))


def _imported(record: Record) -> set[str]:
    return {file.sha256 for file in (record.provenance or NO_PROVENANCE).imports}
