"""Which kernel each tested call gets, and why each other one does not.

A kernel wins if a call of it costs a model less than what it replaces, beyond the noise.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from kernelgauge.dataset.scores import BASELINE, solutions_by
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Estimate, Evaluation, Measurement, Solution, Workload
from kernelgauge.formats.measurement import format_time
from kernelgauge.formats.workload import check_fit
from kernelgauge.runtime.adapters.operators import library_solution
from kernelgauge.runtime.choosing.evidence import (
    Evidence,
    constants_of,
    joint_provenance,
    workloads_of,
)
from kernelgauge.runtime.choosing.rows import Mode, Pick, Row, modes_on
from kernelgauge.runtime.config import ApplyConfig, ApplyConfigRegistry
from kernelgauge.runtime.sizes_and_scalars import CallKey, call_key

DISPATCH_MS = 0.003
"""Added to a candidate's host time: choosing it, and shaping or allocating its tensors."""

# Rivals are timed in separate processes, so an interval alone understates the noise.
_SMALLEST_GAIN = 1.03
_SMALLEST_GAIN_WITHOUT_SAMPLES = 1.05

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cost:
    median_ms: float
    low_ms: float
    high_ms: float
    method: str | None
    """The clock and the cache. None for a bare latency, as FlashInfer-Bench stores it."""


def cost_of(timed: Measurement | float, mode: Mode, extra_host_ms: float = 0.0) -> Cost:
    """A graph's replay takes the device's time; eager code runs at the slower side's pace."""
    if not isinstance(timed, Measurement):
        return Cost(timed, timed, timed, None)

    def side(estimate: Estimate, extra_ms: float) -> Cost:
        times = (estimate.median_ms, estimate.low_ms, estimate.high_ms)
        median, low, high = (time + extra_ms for time in times)
        return Cost(median, low, high, f"{timed.clock} clock, {timed.cache} cache")

    host, device = side(timed.host, extra_host_ms), timed.device and side(timed.device, 0.0)
    return device if device and (mode == "graph" or device.median_ms > host.median_ms) else host


def solution_time(evaluation: Evaluation) -> Measurement | float:
    record, performance = evaluation.kernelgauge, evaluation.performance
    return (record and record.measurement) or (performance.latency_ms if performance else 0.0)


def reference_time(evaluation: Evaluation) -> Measurement | float:
    record, performance = evaluation.kernelgauge, evaluation.performance
    bare_ms = performance.reference_latency_ms if performance else 0.0
    return (record and record.reference) or bare_ms


def kernels_alone(timed: Measurement | float) -> Measurement | float:
    """A planned library call as a model makes it. Its stored form must first read the page tables
    back, to see whether the plan still holds; the model's call does not wait for that.
    """
    if isinstance(timed, Measurement) and timed.kernels and not timed.gated:
        time_ms = sum(kernel.total_ms for kernel in timed.kernels if kernel.name != "memcpy")
        work = Estimate(median_ms=time_ms, low_ms=time_ms, high_ms=time_ms)
        return timed.model_copy(update={"device": work, "host": work})
    return timed


def mean_cost(costs: Sequence[Cost]) -> Cost:
    columns = zip(*((cost.median_ms, cost.low_ms, cost.high_ms) for cost in costs), strict=True)
    median, low, high = (sum(column) / len(costs) for column in columns)
    return Cost(median, low, high, costs[0].method)


def why_not_faster(new: Cost, replaced: Cost) -> str | None:
    """None if `new` is the lower by more than the noise."""
    if not (new.median_ms > 0 and replaced.median_ms > 0):
        return "was not timed, or what it replaces was not; run both again"
    if new.method and replaced.method and new.method != replaced.method:
        return f"was timed in another way ({new.method}) than what it replaces; run both again"
    times = f"{format_time(new.median_ms)} against {format_time(replaced.median_ms)}"
    gain = _SMALLEST_GAIN if new.method and replaced.method else _SMALLEST_GAIN_WITHOUT_SAMPLES
    if new.high_ms < replaced.low_ms and new.median_ms * gain < replaced.median_ms:
        return None
    if new.median_ms > replaced.median_ms:
        return f"is slower: {times}"
    return f"is not faster beyond the noise: {times}"


@dataclass
class Decision:
    row: Row
    measured_on: str
    has_gpu_times: bool
    by_name: bool = False
    """A pick rests on results that have no content hash."""
    reasons: dict[str, dict[Mode, str]] = field(default_factory=dict)
    """For each solution, why it is not picked."""
    without_hard_inputs: set[str] = field(default_factory=set)
    """The picked solutions whose passes had only the workload's inputs."""
    untested: dict[str, list[str]] = field(default_factory=dict)
    """For each picked solution, what its passes do not vouch for."""


def hardware_in(dataset: TraceSet) -> list[str]:
    results = (trace.evaluation for traces in dataset.traces.values() for trace in traces)
    return sorted({result.environment.hardware for result in results if result})


def decide(
    dataset: TraceSet, hardware: Collection[str], configs: ApplyConfigRegistry
) -> list[Decision]:
    decisions: list[Decision] = []
    others, outdated = hardware_in(dataset), dict[str, str]()
    for name, definition in sorted(dataset.definitions.items()):
        if config := configs.get(name):
            workloads = workloads_of(dataset, definition)
            for target in hardware:
                borrowed = [other for other in others if other != target and config.other_hardware]
                evidence = [Evidence(dataset, definition, each) for each in (target, *borrowed)]
                decisions += decide_for(evidence, workloads, config)
                outdated |= evidence[0].outdated()
    for name in sorted(outdated):
        _log.warning('solution "%s" %s; "kernelgauge run --resume" checks it', name, outdated[name])
    if count := sum(decision.by_name for decision in decisions):
        _log.warning(
            "%d choices rest on results that FlashInfer-Bench wrote, which have no content hash "
            'or samples and count by name; "kernelgauge run" replaces them',
            count,
        )
    return decisions


def decide_for(
    evidence: Sequence[Evidence], workloads: Sequence[Workload], config: ApplyConfig
) -> Iterator[Decision]:
    """`evidence` begins with the hardware to choose for."""
    target, definition = evidence[0], evidence[0].definition
    by_key = {call_key(definition, workload): (target, workload) for workload in workloads}
    for source in reversed(evidence):
        by_key |= {key: (source, workload) for key, workload in source.workloads.items()}
    for caller, replaced in _baselines_by_caller(definition, target.solutions).items():
        for key, (source, workload) in sorted(by_key.items(), key=lambda item: item[0]):
            try:
                check_fit(definition, workload)
            except InputError:  # a result from before the definition had its present axes
                continue
            yield _Selection(target, source, key, replaced, config).decide(caller, workload)


def _baselines_by_caller(
    definition: Definition, solutions: Sequence[Solution]
) -> dict[str | None, list[Solution]]:
    """What a kernel has to beat; an empty list is the reference. None is any other caller."""
    common = solutions_by(solutions, BASELINE)
    found: dict[str | None, list[Solution]] = {None: common}
    prefix = library_solution(definition.name, "")
    for solution in solutions:
        if solution.name.startswith(prefix) and [s.name for s in common] != [solution.name]:
            found[solution.name.removeprefix(prefix)] = [solution]
    return found


@dataclass
class _Selection:
    """All solutions against what they would replace, for one size and set of scalars."""

    target: Evidence
    """The results of the hardware to choose for."""
    source: Evidence
    """Where the times come from: `target`, unless other hardware's results are allowed."""
    key: CallKey
    replaced: list[Solution]
    config: ApplyConfig

    def decide(self, caller: str | None, workload: Workload) -> Decision:
        names = [solution.name for solution in self.replaced]
        row = Row(
            definition=self.target.definition.name,
            definition_hash=self.target.definition_hash,
            hardware=self.target.hardware,
            caller=caller,
            workload=workload,
            replaces=", ".join(names) or "the reference",
        )
        decision = Decision(row, self.source.hardware, self.source.has_gpu_times)
        candidates = {s.name: s for s in self.target.solutions if s.name not in names}
        for mode in modes_on(decision.has_gpu_times):
            outcomes = {name: self._judge(solution, mode) for name, solution in candidates.items()}
            picks = [outcome for outcome in outcomes.values() if isinstance(outcome, Pick)]
            best = min(picks, key=lambda p: (p.time_ms / p.replaced_ms, p.solution), default=None)
            setattr(row, mode, best)
            for name, outcome in outcomes.items():
                if isinstance(outcome, str):
                    decision.reasons.setdefault(name, {})[mode] = outcome
                elif best and outcome is not best:
                    decision.reasons.setdefault(name, {})[mode] = f"is behind {best.solution}"
                else:
                    self._note_gaps(decision, candidates[name], outcome)
                    self._add_ranges(decision, candidates[name], outcome, mode)
        return decision

    def _add_ranges(self, decision: Decision, solution: Solution, pick: Pick, mode: Mode) -> None:
        """A range counts if nothing rules the solution out at any of its sizes."""
        for checked, passes in self.source.ranges(solution, decision.row.workload):
            if len(passes) < checked.sizes:
                gap = f"has passed only {len(passes)} of its {checked.sizes} sizes"
            elif pick.constants or any(map(constants_of, passes.values())):
                gap = "keeps constants, which would need a copy for each size"
            elif not (gap := self._fault(solution, (), [*passes.values()], mode) or ""):
                pick.ranges += (checked,)
                continue
            gaps = decision.untested.setdefault(solution.name, [])
            if (words := f"the other sizes of {checked}, as it {gap}") not in gaps:
                gaps.append(words)

    def _note_gaps(self, decision: Decision, solution: Solution, pick: Pick) -> None:
        records = [each.kernelgauge for each in self.source.passes(solution, self.key).values()]
        decision.by_name |= not all(records)
        if not all(record and record.settings.hard_inputs for record in records):
            decision.without_hard_inputs.add(solution.name)
        gaps = [words for record in records if record for words in record.untested]
        if pick.provenance is None:
            gaps.append("its results record neither imported code nor autotuners' configurations")
        for path in self.source.code.missing(pick.provenance)[:1]:
            gaps.append(f"it imported {path}, which is not found here; apply checks what it loads")
        if gaps:
            decision.untested[solution.name] = list(dict.fromkeys(gaps))

    def _judge(self, solution: Solution, mode: Mode) -> Pick | str:
        passes = self.source.passes(solution, self.key)
        constants = tuple(sorted({name for e in passes.values() for name in constants_of(e)}))
        if fault := self._fault(solution, constants, [*passes.values()], mode):
            return fault
        rivals = {uuid: self._replaced_cost(uuid, result, mode) for uuid, result in passes.items()}
        shared = {uuid: cost for uuid, cost in rivals.items() if cost}
        if not shared:
            return "can't be compared, as what it replaces has no pass for this size"
        cost = mean_cost([cost_of(solution_time(passes[u]), mode, DISPATCH_MS) for u in shared])
        replaced = mean_cost([*shared.values()])
        return why_not_faster(cost, replaced) or Pick(
            solution=solution.name,
            solution_hash=self.target.hashes[solution.name],
            constants=constants,
            time_ms=float(f"{cost.median_ms:.4g}"),
            replaced_ms=float(f"{replaced.median_ms:.4g}"),
            provenance=joint_provenance(passes.values()),
        )

    def _fault(
        self, solution: Solution, constants: tuple[str, ...], passes: list[Evaluation], mode: Mode
    ) -> str | None:
        """What rules a solution out, however fast it is."""
        definition = self.target.definition
        if hidden := definition.var_axes - definition.var_axes_bindings.keys():
            return f'can\'t be matched to a call, as no input shows the axis "{min(hidden)}"'
        for evidence in (self.target, self.source):
            if failure := evidence.failure(solution, constants):
                return failure
        for evaluation in passes:
            if excess := _beyond_tolerance(evaluation, self.config):
                return excess
            if evaluation.kernelgauge and (omitted := evaluation.kernelgauge.omitted_outputs):
                return f'leaves out the output "{omitted[0]}", which a caller may read'
            if evaluation.kernelgauge and (lost := evaluation.kernelgauge.overwritten_inputs):
                return f'writes over the input "{lost[0]}", which a caller may read'
            timed = solution_time(evaluation)
            waits = isinstance(timed, Measurement) and timed.device and not timed.gated
            if waits and mode == "graph":
                return "waits for the GPU, so it can't be captured"
        return None if passes else self.source.absence(solution)

    def _replaced_cost(self, uuid: str, candidate: Evaluation, mode: Mode) -> Cost | None:
        if not self.replaced:
            return cost_of(reference_time(candidate), mode)
        planned = library_solution(self.target.definition.name, "flashinfer")
        found = []
        for solution in self.replaced:
            if result := self.source.passes(solution, self.key).get(uuid):
                timed = solution_time(result)
                timed = kernels_alone(timed) if solution.name == planned else timed
                found.append(cost_of(timed, mode))
        return min(found, key=lambda cost: cost.median_ms, default=None)


def _beyond_tolerance(evaluation: Evaluation, config: ApplyConfig) -> str | None:
    errors = evaluation.correctness
    assert errors is not None, "a pass has them"
    for name, limit, error in (
        ("max_atol", config.max_atol, errors.max_absolute_error),
        ("max_rtol", config.max_rtol, errors.max_relative_error),
    ):
        if limit is not None and not error <= limit:
            return f"has an error of {error:.3g}, above {name}"
    return None
