"""The part of `run` that `--range` adds."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from kernelgauge.cli.console import show, tell
from kernelgauge.cli.progress import RunProgress
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.ranges import parse_bounds
from kernelgauge.formats import Trace
from kernelgauge.report.output import plain
from kernelgauge.report.run_table import render_ranges
from kernelgauge.runtime.capturing.bindings import Stored, read_bindings
from kernelgauge.runtime.choosing.decisions import decide, hardware_in
from kernelgauge.runtime.choosing.range_search import RangePlan, RangeSearch, plan_ranges
from kernelgauge.runtime.choosing.range_summary import range_lines, title_of
from kernelgauge.runtime.choosing.rows import LOCK_NAME
from kernelgauge.runtime.config import ApplyConfig, ApplyConfigRegistry


class RangeRun:
    """It is planned first, so that a bad range is refused before anything has run."""

    def __init__(
        self, arguments: Namespace, datasets: Sequence[TraceSet], config: BenchmarkConfig
    ) -> None:
        self._arguments, self._config = arguments, config
        self._plans = plan_ranges(datasets, parse_bounds(arguments.ranges), config)

    def run(self, coordinator: Coordinator, runs: Sequence[tuple[TraceSet, list[Trace]]]) -> None:
        """`runs` has each dataset with its results on its own workloads."""
        as_json, save = self._arguments.json, self._arguments.save_results
        progress, lines = RunProgress(as_json, prints_traces=as_json), list[Text]()
        notes: list[str] = []
        how = (progress.finished, progress.planned, save, self._arguments.resume)
        with progress.showing(render_ranges):
            for (dataset, results), plans in zip(runs, self._plans, strict=True):
                ranged = RangeSearch(coordinator, self._config, dataset, *how).run(plans, results)
                lines += _winners(ranged, {plan.definition.name for plan in plans})
                stored = read_bindings(dataset.root) if dataset.root and plans else []
                notes += (note for plan in plans for note in _size_one_notes(plan, stored))
        if not lines:
            tell("No range was checked: only a solution that passes its workloads is tried.")
        show(lines, sys.stderr if as_json else sys.stdout)
        for note in dict.fromkeys(notes):
            tell(note)
        for dataset, _ in runs if save else ():
            if dataset.root and (lock := dataset.root / LOCK_NAME).exists():
                tell(f'apply goes by {lock}; run "kernelgauge lock" to add the ranges to it.')


def _size_one_notes(plan: RangePlan, stored: Sequence[Stored]) -> Iterator[str]:
    """Code may branch on a size of 1, so each choice of axes that are 1 needs its own binding."""
    name, axes = plan.definition.name, plan.definition.var_axes
    bound = {binding.ones for one in stored if one.definition == name for binding in one.bindings}
    wanted = {(*(axis for axis in axes if load.axes.get(axis) == 1),) for load in plan.workloads}
    for ones in sorted(wanted - bound - {()}) if bound else ():
        sizes = " and ".join(f"{axis}=1" for axis in ones)
        yield (
            f'apply gives "{name}" no kernel at {sizes}, since code may branch on a size of 1; '
            "trace such a call too."
        )


def _winners(dataset: TraceSet, names: set[str]) -> Iterator[Text]:
    configs = ApplyConfigRegistry(per_definition=dict.fromkeys(names, ApplyConfig()))
    decisions = decide(dataset, hardware_in(dataset), configs)
    for title, group in groupby(decisions, key=lambda decision: title_of(decision.row)):
        listed = [*group]
        if lines := [*range_lines(dataset.definitions[listed[0].row.definition], listed)]:
            yield from (plain(f"\n{title}", "bold"), *lines)
