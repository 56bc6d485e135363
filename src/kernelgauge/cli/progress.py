"""Follows a run: a progress bar, a line for each result of a long one, and a table at the end."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from kernelgauge.building import cache
from kernelgauge.cli.console import STDERR, show, tell
from kernelgauge.errors import InputError
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Trace
from kernelgauge.report.output import plain
from kernelgauge.report.run_table import render_line

_log = logging.getLogger(__name__)
_LONG_RUN_S = 5.0
_POLL_S, _REPORT_EVERY_S = 1.0, 10.0
_NOTHING_SELECTED = (
    "no selected definition has both a solution and a workload; "
    'add a solution with "kernelgauge pack", or check the names'
)


def _report_preparation(has_ended: threading.Event) -> None:
    """It goes on in a compiler's or a candidate's process, whose output nobody sees."""
    started_s, reports = None, 0
    while _log.isEnabledFor(logging.INFO) and not has_ended.wait(_POLL_S):
        if not cache.is_being_made("headers"):
            started_s, reports = None, 0
            continue
        started_s = started_s or time.monotonic()
        if (spent_s := time.monotonic() - started_s) >= reports * _REPORT_EVERY_S:
            reports += 1
            tell(f"precompiling torch's headers, once for this machine: {spent_s:.0f} s", "dim")


class RunProgress:
    """`planned` and `finished` are for the coordinator to call.

    With `as_json`, stdout is kept for traces, each printed as it finishes.
    """

    def __init__(self, as_json: bool, prints_traces: bool = True) -> None:
        self._as_json, self._prints_traces = as_json, as_json and prints_traces
        self._results: list[Trace | Skip] = []
        self._resumed = self._total = self._printed = 0
        self._prints_lines = prints_traces and not as_json and _log.isEnabledFor(logging.INFO)
        self._is_long, self._print_lock = False, threading.Lock()
        self._bar = Progress(
            *("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=STDERR,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (STDERR.is_terminal and _log.isEnabledFor(logging.INFO)),
        )
        self._task = self._bar.add_task("starting", total=None)

    @contextmanager
    def showing(
        self, render: Callable[[list[Trace | Skip]], Iterable[RenderableType]]
    ) -> Iterator[None]:
        """The results are shown at the end, also of a run that is cut short."""
        timer = threading.Timer(_LONG_RUN_S, self._print_new_results, [True])
        has_ended = threading.Event()
        watcher = threading.Thread(target=_report_preparation, args=[has_ended])
        timer.start()
        watcher.start()
        try:
            with nullcontext() if self._bar.disable else self._bar:  # rich 14.2 would print a line
                yield
        finally:
            timer.cancel()
            has_ended.set()
            timer.join()
            watcher.join()
            parts = [*render(self._results)] if self._results else []
            if self._resumed:
                parts.append(plain(f"{self._resumed} results were up to date"))
            show(parts, sys.stderr if self._as_json else sys.stdout)

    def planned(self, owed: int, resumed: int) -> None:
        self._resumed += resumed
        self._total = len(self._results) + owed
        self._bar.update(self._task, description="evaluating", total=self._total)

    def finished(self, result: Trace | Skip) -> None:
        self._results.append(result)
        self._bar.advance(self._task)
        if self._prints_traces and isinstance(result, Trace):
            sys.stdout.buffer.write(f"{result.model_dump_json()}\n".encode())
            sys.stdout.buffer.flush()
        self._print_new_results()

    def _print_new_results(self, is_long: bool = False) -> None:
        """A short run needs only its table, and so does a single result."""
        with self._print_lock:
            self._is_long |= is_long
            if not (self._prints_lines and self._is_long and self._total > 1):
                return
            for result in self._results[self._printed :]:
                self._printed += 1
                count = plain(f"[{self._printed}/{self._total}] ", "dim")
                STDERR.print(count + render_line(result), soft_wrap=True)

    def traces(self) -> list[Trace]:
        """The results so far that have a verdict."""
        return [result for result in self._results if isinstance(result, Trace)]

    def require_a_verdict(self, subject: object) -> None:
        if not (self._resumed or self.traces()):
            reasons = (result.reason for result in self._results if isinstance(result, Skip))
            reason = next(reasons, _NOTHING_SELECTED)
            raise InputError(f"{subject}: nothing was evaluated: {reason}")
