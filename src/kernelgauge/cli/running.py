"""`run` and `demo`."""

import tempfile
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kernelgauge.cli.console import Follower, complain, config_from
from kernelgauge.cli.stressing import stress
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import unknown_names
from kernelgauge.formats import Trace
from kernelgauge.report.run_table import render


def run(arguments: Namespace) -> None:
    folders = [*arguments.datasets, *arguments.local]
    if not folders:
        raise InputError('no dataset was named; write "kernelgauge run DATASET", or try the demo')
    config, follower = config_from(arguments), Follower(arguments.json)
    datasets = [TraceSet.from_path(folder) for folder in folders]
    # One file of settings may serve many datasets, so a name in it that is absent only warns.
    flagged = {name: getattr(arguments, name) for name in ("definitions", "solutions", "constants")}
    if problems := unknown_names(BenchmarkConfig(**flagged), datasets):
        raise InputError("\n".join(problems))
    save, resume, runs = arguments.save_results, arguments.resume, []
    with follower.showing(render), closing(Coordinator(config)) as coordinator:
        for dataset in datasets:
            stored = [t for own in dataset.traces.values() for t in own] if resume else []
            done = len(follower.results)
            coordinator.run(dataset, follower.finished, follower.planned, save, resume)
            runs.append(
                (dataset, stored + [r for r in follower.results[done:] if isinstance(r, Trace)])
            )
    follower.require_a_verdict(", ".join(map(str, folders)))
    if arguments.stress:
        stress(runs, config, arguments.json, save)


def demo(arguments: Namespace) -> None:
    from kernelgauge.starter.catalog import SLOW_TO_BUILD, write_starter  # numpy is slow to import

    config, follower = config_from(arguments), Follower(arguments.json)
    with (
        tempfile.TemporaryDirectory(prefix="kernelgauge-") as scratch,
        follower.showing(render),
        closing(Coordinator(config)) as coordinator,
    ):
        folder = arguments.output or Path(scratch)
        write_starter(folder, large=coordinator.uses_gpus())
        dataset = TraceSet.from_path(folder)
        names = [solution.name for own in dataset.solutions.values() for solution in own]
        config.solutions = [name for name in names if name not in SLOW_TO_BUILD]
        coordinator.run(dataset, follower.finished, follower.planned, save=True)
    follower.require_a_verdict("the starter dataset")
    if arguments.output:
        left = ", ".join(SLOW_TO_BUILD)
        complain(f"The dataset and its results are in {folder}; run it for {left} too", "")
