"""`run --range`: checks sizes all over a range, then times more wherever the winner changes."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelgauge.dataset.scores import BASELINE, solutions_by
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.ranges import (
    Bounds,
    group_of,
    nearest_allowed,
    range_workloads,
    resized,
)
from kernelgauge.evaluating.stress import passing_solutions
from kernelgauge.formats import Definition, Solution, Trace, Workload
from kernelgauge.formats.definition import is_sized_by_running
from kernelgauge.formats.workload import is_of_a_range
from kernelgauge.runtime.adapters.operators import library_solution
from kernelgauge.runtime.choosing.decisions import decide_for, hardware_in
from kernelgauge.runtime.choosing.evidence import Evidence, workloads_of
from kernelgauge.runtime.choosing.rows import MODES, Row
from kernelgauge.runtime.config import ApplyConfig
from kernelgauge.runtime.sizes_and_scalars import call_key

_log = logging.getLogger(__name__)
_ROUNDS = 3
"""Each halves a gap, which is at most a factor of 3/2 at first."""
_CLOSE_ENOUGH = 1.06
_MOST_IN_A_ROUND = 8
"""Where two solutions tie, noise changes the winner at every other size."""


@dataclass(frozen=True)
class RangePlan:
    """One range of one definition: the workloads that a solution must all pass."""

    definition: Definition
    bounds: Bounds
    workloads: Sequence[Workload]


def plan_ranges(
    datasets: Sequence[TraceSet], bounds: Bounds, config: BenchmarkConfig
) -> list[list[RangePlan]]:
    """For each dataset. Raises InputError for an axis that none of the selected definitions has."""
    selected = [[*_selected(dataset, config)] for dataset in datasets]
    known = sorted({axis for group in selected for each in group for axis in each.var_axes})
    for axis in bounds:
        if axis not in known:
            remedy = f"name one of {', '.join(known)}" if known else "select another definition"
            raise InputError(f'--range: no selected definition varies in "{axis}"; {remedy}')
    plans, problems = [list[RangePlan]() for _ in datasets], list[str]()
    for dataset, group, found in zip(datasets, selected, plans, strict=True):
        for definition in group:
            try:
                found += _plans(dataset, definition, bounds, config)
            except InputError as error:
                problems.append(f'--range: "{definition.name}" gets no range: {error}')
    if problems and not any(plans):
        raise InputError("\n".join(problems))
    for problem in problems:
        _log.warning("%s", problem)
    return plans


def _selected(dataset: TraceSet, config: BenchmarkConfig) -> Iterator[Definition]:
    for name, definition in dataset.definitions.items():
        is_named = config.definitions is None or name in config.definitions
        if is_named and _candidates(dataset, name, config) and not is_sized_by_running(definition):
            yield definition


def _candidates(dataset: TraceSet, name: str, config: BenchmarkConfig) -> list[Solution]:
    listed = dataset.solutions.get(name, ())
    return [s for s in listed if config.solutions is None or s.name in config.solutions]


def _plans(
    dataset: TraceSet, definition: Definition, bounds: Bounds, config: BenchmarkConfig
) -> list[RangePlan]:
    if not (varied := {axis: bounds[axis] for axis in definition.var_axes if axis in bounds}):
        return []
    groups = range_workloads(
        definition, workloads_of(dataset, definition), varied, config.seed or 0
    )
    return [RangePlan(definition, varied, workloads) for workloads in groups]


@dataclass(frozen=True)
class RangeSearch:
    """Runs a dataset's ranges. `finished` and `planned` are as the coordinator calls them."""

    coordinator: Coordinator
    config: BenchmarkConfig
    dataset: TraceSet
    finished: Callable[[Trace | Skip], None]
    planned: Callable[[int, int], None]
    save: bool
    resume: bool

    def run(self, plans: Sequence[RangePlan], results: Sequence[Trace]) -> TraceSet:
        """Returns the dataset with the new results, saved or not.

        `results` are those on the dataset's own workloads: only what passed them is tried.
        """
        dataset, tried = self.dataset, dict[str, list[Solution]]()
        passing = passing_solutions([t for t in results if not is_of_a_range(t.workload)])
        for name in {plan.definition.name for plan in plans}:
            if chosen := [s for s in _candidates(dataset, name, self.config) if s.name in passing]:
                rivals = _replaced(name, dataset.solutions[name])
                tried[name] = [*{s.name: s for s in (*chosen, *rivals)}.values()]
        traces = {name: [*listed] for name, listed in dataset.traces.items()}
        ranged = TraceSet(dataset.root, dataset.definitions, dataset.solutions, traces=traces)
        plans = [plan for plan in plans if plan.definition.name in tried]
        owed = timed = [self._timed_before(plan) for plan in plans]
        self._evaluate(ranged, tried, zip(plans, owed, strict=True))
        for _ in range(_ROUNDS):
            owed = [_between_winners(ranged, *pair) for pair in zip(plans, timed, strict=True)]
            if not any(owed):
                break
            self._evaluate(ranged, tried, zip(plans, owed, strict=True))
            timed = [[*old, *new] for old, new in zip(timed, owed, strict=True)]
        return ranged

    def _timed_before(self, plan: RangePlan) -> list[Workload]:
        """With the sizes that earlier runs added, or their winners would keep those."""
        stored = (trace.workload for trace in self.dataset.traces.get(plan.definition.name, ()))
        earlier = [each for each in stored if group_of(each) == group_of(plan.workloads[0])]
        return [*{each.uuid: each for each in (*earlier, *plan.workloads)}.values()]

    def _evaluate(
        self,
        ranged: TraceSet,
        tried: Mapping[str, list[Solution]],
        owed: Iterable[tuple[RangePlan, Sequence[Workload]]],
    ) -> None:
        part = TraceSet(ranged.root, ranged.definitions, traces=ranged.traces)
        for plan, workloads in owed:
            name = plan.definition.name
            if listed := [Trace(definition=name, workload=workload) for workload in workloads]:
                part.solutions[name] = tried[name]
                part.workloads.setdefault(name, []).extend(listed)
        config = self.config.model_copy(update={"solutions": None, "definitions": None})
        keep = functools.partial(self._keep, ranged)
        self.coordinator.run(part, keep, self.planned, resume=self.resume, config=config)

    def _keep(self, ranged: TraceSet, result: Trace | Skip) -> None:
        try:
            if isinstance(result, Trace):
                ranged.traces.setdefault(result.definition, []).append(result)
                if self.save:
                    self.dataset.add_traces([result])
        finally:  # a result that can't be stored is at least shown
            self.finished(result)


def _replaced(name: str, solutions: Sequence[Solution]) -> list[Solution]:
    """What a kernel has to beat. It needs a time at each size, selected or not."""
    libraries = [s for s in solutions if s.name.startswith(library_solution(name, ""))]
    return [*solutions_by(solutions, BASELINE), *libraries]


def _between_winners(
    ranged: TraceSet, plan: RangePlan, timed: Sequence[Workload]
) -> list[Workload]:
    definition, winners = plan.definition, dict[object, set[tuple[object, ...]]]()
    for hardware in hardware_in(ranged):
        for decision in decide_for([Evidence(ranged, definition, hardware)], [], ApplyConfig()):
            row = decision.row
            winners.setdefault(call_key(definition, row.workload), set()).update(_winners(row))
    judged = [
        (workload.axes, frozenset(winners[key]))
        for workload in timed
        if (key := call_key(definition, workload)) in winners
    ]
    base, known = plan.workloads[0], [workload.axes for workload in timed]
    found = []
    for sizes, axis in midpoints(judged, [*plan.bounds]):
        axes = nearest_allowed(definition, base, sizes, axis, plan.bounds)
        if axes and axes not in known:
            known.append(axes)
            found.append(resized(definition, base, axes))
    return found[:_MOST_IN_A_ROUND]


def _winners(row: Row) -> list[tuple[object, ...]]:
    picks = ((mode, row.pick(mode)) for mode in MODES)
    return [(row.hardware, row.caller, mode, pick.solution) for mode, pick in picks if pick]


def midpoints(
    judged: Sequence[tuple[Mapping[str, int], object]], axes: Sequence[str]
) -> list[tuple[dict[str, int], str]]:
    """The sizes between neighbours whose winners differ, the widest gap first, each with the axis
    along which it is widest. Two are neighbours if no other is nearer to both than they are apart.
    """
    places = [[math.log(sizes[axis]) for axis in axes] for sizes, _ in judged]
    gaps = [[math.dist(one, other) for other in places] for one in places]
    found = []
    for a, b in itertools.combinations(range(len(judged)), 2):
        (one, winner), (other, rival), gap = judged[a], judged[b], gaps[a][b]
        if winner == rival or gap <= math.log(_CLOSE_ENOUGH):
            continue
        if not any(max(pair) < gap for pair in zip(gaps[a], gaps[b], strict=True)):
            middle = {axis: round(math.sqrt(one[axis] * other[axis])) for axis in axes}
            widest = max(axes, key=lambda axis: abs(math.log(one[axis] / other[axis])))
            if all(middle[widest] != end[widest] for end in (one, other)):
                found.append((gap, middle, widest))
    return [(middle, axis) for _, middle, axis in sorted(found, key=lambda each: -each[0])]
