"""`run` and `demo`: progress on stderr, and a table or JSON lines on stdout."""

import logging
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from kernelgauge.cli.arguments import FLAGS
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.benchmark import Benchmark, Watcher, run_watched, uses_gpus
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.plan import Skip, unknown_names
from kernelgauge.formats import Trace
from kernelgauge.formats.reading import explain
from kernelgauge.report.table import plain, render

_logger = logging.getLogger("kernelgauge")
_stderr = Console(stderr=True)
_PIPE_WIDTH = 200


def complain(words: str, style: str = "red") -> None:
    _stderr.print(plain(words, style), soft_wrap=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"{record.levelname.lower()}: {record.getMessage()}", "yellow")


def run(arguments: Namespace) -> None:
    _show_notices(arguments.log_level)
    folders = [*arguments.datasets, *arguments.local]
    if not folders:
        raise InputError('no dataset was named; write "kernelgauge run DATASET", or try the demo')
    config = _config(arguments)
    datasets = [TraceSet.from_path(folder) for folder in folders]
    # One file of settings may serve many datasets, so a name in it that is absent only warns.
    flagged = {name: getattr(arguments, name) for name in ("definitions", "solutions", "constants")}
    if problems := unknown_names(BenchmarkConfig(**flagged), datasets):
        raise InputError("\n".join(problems))
    benchmarks = [Benchmark(dataset, config) for dataset in datasets]
    _evaluate(benchmarks, arguments.json, arguments.save_results, arguments.resume)


def demo(arguments: Namespace) -> None:
    from kernelgauge.starter.catalog import write_starter  # numpy is slow to import

    _show_notices(arguments.log_level)
    dataset = TraceSet()
    with (
        tempfile.TemporaryDirectory(prefix="kernelgauge-") as scratch,
        Benchmark(dataset, _config(arguments)) as benchmark,
    ):
        folder = arguments.output or Path(scratch)
        write_starter(folder, large=uses_gpus(benchmark))
        vars(dataset).update(vars(TraceSet.from_path(folder)))
        _evaluate([benchmark], arguments.json, save=True, resume=False)
    if arguments.output:
        complain(f"The dataset and its results are in {folder}", "")


def _show_notices(level: str) -> None:
    _logger.handlers, _logger.propagate = [_Notices()], False
    _logger.setLevel(level)


def _evaluate(benchmarks: Sequence[Benchmark], as_json: bool, save: bool, resume: bool) -> None:
    results: list[Trace | Skip] = []
    resumed = 0
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    progress = Progress(
        *columns,
        console=_stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (_stderr.is_terminal and _logger.isEnabledFor(logging.INFO)),
    )
    task = progress.add_task("starting", total=None)

    def planned(owed: int, done: int) -> None:
        nonlocal resumed
        resumed += done
        progress.update(task, description="evaluating", total=len(results) + owed)

    def finished(result: Trace | Skip) -> None:
        results.append(result)
        progress.advance(task)
        if as_json and isinstance(result, Trace):
            sys.stdout.buffer.write(f"{result.model_dump_json()}\n".encode())
            sys.stdout.buffer.flush()

    try:
        with progress:
            for benchmark in benchmarks:
                with benchmark:
                    run_watched(benchmark, Watcher(planned, finished), save, resume)
    finally:
        _show(results, resumed, sys.stderr if as_json else sys.stdout)
    if not resumed and not any(isinstance(result, Trace) for result in results):
        cause = "no solution with a workload is selected; check the dataset and the names given"
        raise InputError(
            f"{', '.join(str(b.get_trace_set().root) for b in benchmarks)}: nothing was evaluated: "
            + (results[0].reason if results and isinstance(results[0], Skip) else cause)
        )


def _show(results: Sequence[Trace | Skip], resumed: int, file: TextIO) -> None:
    console = Console(file=file, width=None if file.isatty() else _PIPE_WIDTH)
    for part in render(results) if results else ():
        console.print(part, soft_wrap=isinstance(part, Text))
    if resumed:
        console.print(plain(f"{resumed} results were up to date"))


def _config(arguments: Namespace) -> BenchmarkConfig:
    given = {
        name: value
        for name, value in vars(arguments).items()
        if name in BenchmarkConfig.model_fields and value is not None
    }
    try:
        if path := getattr(arguments, "config", None):
            return BenchmarkConfig.from_yaml(path, **given)
        return BenchmarkConfig(**given)
    except ValidationError as error:
        name, _, rest = explain(error).partition(":")
        raise InputError(f"{FLAGS.get(name, '--' + name.replace('_', '-'))}:{rest}") from None
