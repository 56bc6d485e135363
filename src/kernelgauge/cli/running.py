"""`run` and `demo`."""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from kernelgauge.cli.console import tell
from kernelgauge.cli.progress import RunProgress
from kernelgauge.cli.settings import benchmark_config
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import unknown_names
from kernelgauge.evaluating.stress import run_stress
from kernelgauge.formats import Trace
from kernelgauge.report.run_table import render, render_stress


def run(arguments: Namespace) -> None:
    folders = [*arguments.datasets, *arguments.local]
    if not folders:
        raise InputError('no dataset was named; write "kernelgauge run DATASET", or try the demo')
    config, progress = benchmark_config(arguments), RunProgress(arguments.json)
    datasets = [TraceSet.from_path(folder) for folder in folders]
    _require_known_names(arguments, datasets)
    ranges = None
    if arguments.ranges:
        from kernelgauge.cli.ranges import RangeRun  # numpy is slow to import

        ranges = RangeRun(arguments, datasets, config)
    save, resume = arguments.save_results, arguments.resume
    runs: list[tuple[TraceSet, list[Trace]]] = []
    with closing(Coordinator(config)) as coordinator:
        with progress.showing(render):
            for dataset in datasets:
                stored = [t for group in dataset.traces.values() for t in group] if resume else []
                earlier = len(progress.traces())
                coordinator.run(dataset, progress.finished, progress.planned, save, resume)
                runs.append((dataset, stored + progress.traces()[earlier:]))
        progress.require_a_verdict(", ".join(map(str, folders)))
        if ranges:
            ranges.run(coordinator, runs)
    if arguments.stress:
        progress = RunProgress(arguments.json, prints_traces=False)
        with progress.showing(render_stress):
            run_stress(runs, config, progress.finished, progress.planned, save)


def demo(arguments: Namespace) -> None:
    # numpy is slow to import
    from kernelgauge.starter.writing import SLOW_TO_BUILD, WRONG_ON_PURPOSE, write_starter

    config, progress = benchmark_config(arguments), RunProgress(arguments.json)
    with (
        tempfile.TemporaryDirectory(prefix="kernelgauge-") as scratch,
        progress.showing(render),
        closing(Coordinator(config)) as coordinator,
    ):
        folder = arguments.output or Path(scratch)
        write_starter(folder, large=coordinator.uses_gpus())
        dataset = TraceSet.from_path(folder)
        names = [solution.name for group in dataset.solutions.values() for solution in group]
        config.solutions = [name for name in names if name != SLOW_TO_BUILD]
        coordinator.run(dataset, progress.finished, progress.planned, save=True)
    progress.require_a_verdict("the starter dataset")
    tell(f"{WRONG_ON_PURPOSE} is wrong on purpose, to show a rejection.")
    if arguments.output:
        tell(f'The dataset and its results are in {folder}; "kernelgauge report" reads them.')


def _require_known_names(arguments: Namespace, datasets: Sequence[TraceSet]) -> None:
    """Only those in flags: one settings file may serve many datasets, so a name there warns."""
    flagged = {name: getattr(arguments, name) for name in ("definitions", "solutions", "constants")}
    if problems := unknown_names(BenchmarkConfig(**flagged), datasets):
        raise InputError("\n".join(problems))
