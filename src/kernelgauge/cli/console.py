"""What the commands share: messages on stderr, settings from flags, and following a run."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from pydantic import ValidationError
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from kernelgauge.cli.flags.common import FLAGS
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Trace
from kernelgauge.formats.reading import explain
from kernelgauge.report.plain_text import plain

_logger = logging.getLogger("kernelgauge")
_stderr = Console(stderr=True)
_PIPE_WIDTH = 200


def complain(words: str, style: str = "red") -> None:
    _stderr.print(plain(words, style), soft_wrap=True)


def show(parts: Iterable[RenderableType], file: TextIO) -> None:
    console = Console(file=file, width=None if file.isatty() else _PIPE_WIDTH)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"{record.levelname.lower()}: {record.getMessage()}", "yellow")


def show_notices(level: str) -> None:
    _logger.handlers, _logger.propagate = [_Notices()], False
    _logger.setLevel(level)


def config_from(arguments: Namespace) -> BenchmarkConfig:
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


class Follower:
    """Collects results under a progress bar, and with `as_json` prints each trace at once."""

    def __init__(self, as_json: bool, prints_traces: bool = True) -> None:
        self._as_json, self._prints_traces = as_json, as_json and prints_traces
        self.results: list[Trace | Skip] = []
        self.resumed = 0
        self._progress = Progress(
            *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=_stderr,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (_stderr.is_terminal and _logger.isEnabledFor(logging.INFO)),
        )
        self._task = self._progress.add_task("starting", total=None)

    @contextmanager
    def showing(
        self, render: Callable[[list[Trace | Skip]], Iterable[RenderableType]]
    ) -> Iterator[None]:
        """The results are shown at the end, also of a run that is cut short."""
        try:
            with self._progress:
                yield
        finally:
            parts = [*render(self.results)] if self.results else []
            parts += [plain(f"{self.resumed} results were up to date")] * bool(self.resumed)
            show(parts, sys.stderr if self._as_json else sys.stdout)

    def planned(self, owed: int, resumed: int) -> None:
        self.resumed += resumed
        self._progress.update(self._task, description="evaluating", total=len(self.results) + owed)

    def finished(self, result: Trace | Skip) -> None:
        self.results.append(result)
        self._progress.advance(self._task)
        if self._prints_traces and isinstance(result, Trace):
            sys.stdout.buffer.write(f"{result.model_dump_json()}\n".encode())
            sys.stdout.buffer.flush()

    def require_a_verdict(self, subject: object) -> None:
        if self.resumed or any(isinstance(result, Trace) for result in self.results):
            return
        reasons = [result.reason for result in self.results if isinstance(result, Skip)]
        reasons.append("no solution with a workload is selected; check the dataset and the names")
        raise InputError(f"{subject}: nothing was evaluated: {reasons[0]}")
