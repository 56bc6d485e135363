"""Takes each gauged call: makes it for the test, records it, times it and judges it."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import getpid
from types import FrameType
from typing import Any

from kernelgauge.formats import Measurement
from kernelgauge.gauging.diverting.targets import Target
from kernelgauge.gauging.diverting.trampolines import Args, Kwargs, recursing
from kernelgauge.gauging.options import Options
from kernelgauge.gauging.recording.call_recording import CallRecording
from kernelgauge.gauging.recording.call_sites import as_if_from, caller_of, site_of
from kernelgauge.gauging.recording.circumstances import (
    is_being_traced,
    is_in_backward,
    reason_not_to_repeat,
)
from kernelgauge.gauging.recording.invocation import Invocation
from kernelgauge.gauging.records import BEHAVIOR_MODE, Batch, GaugedCall, Run
from kernelgauge.gauging.repeating.side_effects import Refused, sparing_mocks
from kernelgauge.timing.measuring import repeating

__tracebackhide__ = True
_MOST_ALIKE, _MOST_PER_LINE = 3, 24
_now_ns = time.perf_counter_ns


@dataclass
class Owner:
    """A test, a shared fixture or a file being imported, and the calls that it has made."""

    name: str
    file: str = ""
    no_repeats: str | None = None
    thread: int = field(default_factory=threading.get_ident)
    process: int = field(default_factory=getpid)
    threads: int = field(default_factory=threading.active_count)
    calls: Counter[tuple[str, ...]] = field(default_factory=Counter)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[CallRecording] = []
        """The gauged calls that this thread is inside of."""
        self.is_ours = False
        """The running code is the plugin's, or a repeat."""


class Recorder:
    def __init__(self, options: Options, baseline: Run | None) -> None:
        self._options = options
        self._baseline = _by_key(baseline.calls if baseline else [])
        self._thread, self._lock = _Thread(), threading.Lock()
        self._is_repeating = False
        self.owner = Owner("the session")
        self.batch = Batch()

    def take(self) -> Batch:
        with self._lock:
            taken, self.batch = self.batch, Batch()
        return taken

    def handle(
        self, target: Target, function: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        return self.gauge(target, function, args, kwargs)[0]

    def gauge(
        self, target: Target, function: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> tuple[Any, Measurement | None]:
        """Returns or raises what the function does."""
        running, owner, entered_ns = self._thread.running, self.owner, _now_ns()
        is_ours = self._thread.is_ours or self._is_repeating or repeating.get()
        if is_ours or getpid() != owner.process:
            return function(*args, **kwargs), None
        if any(outer.target == target for outer in running):
            with recursing(function, is_alone=threading.active_count() <= owner.threads):
                return function(*args, **kwargs), None
        caller = caller_of(sys._getframe())
        run = as_if_from(caller, function, args, kwargs)
        recording = self._begin_or_pass_over(Invocation(target, function, args, kwargs), caller)
        if recording is None:
            return run(), None
        running.append(recording)
        try:
            once = recording.make(run)
        finally:
            running.pop()
        if not isinstance(once.error, KeyboardInterrupt):
            self._conclude(recording)
        if running:
            running[-1].overhead_ns += _now_ns() - entered_ns - recording.own_ns
        if once.error is None:
            return once.result, recording.measurement
        context = once.error.__context__
        try:
            raise once.error
        finally:
            once.error.__context__ = context
            once.error = context = None  # or their tracebacks would keep the arguments alive

    def _conclude(self, recording: CallRecording) -> None:
        with self._as_ours(exclusively=recording.record.once is None):
            recording.conclude(self._baseline.get(recording.record.key))
        with self._lock:
            self.batch.calls.append(recording.record)
            self.batch.errors += [recording.error] if recording.error else []

    def _begin_or_pass_over(
        self, call: Invocation, caller: FrameType | None
    ) -> CallRecording | None:
        why = "being traced, captured or profiled"
        try:
            with self._as_ours():
                if not is_being_traced((*call.args, *call.kwargs.values())):
                    return self._begin(call, caller)
        except Refused:
            why = "since the test has mocked what recording needs"
        except Exception as error:  # noqa: BLE001  # a test may have patched anything that we use
            why = f"after {type(error).__name__}: {error}"
        with self._lock:
            self.batch.passed_over.append((str(call.target), why))
        return None

    def _begin(self, call: Invocation, caller: FrameType | None) -> CallRecording:
        owner, target = self.owner, str(call.target)
        site = site_of(caller, owner.file, call.target.package, self._options.start)
        order = self._count(target, site.key)
        record = GaugedCall(
            target=target, test=owner.name, site=site.key, order=order, place=site.place
        )
        is_alone = threading.get_ident() == owner.thread or is_in_backward()
        recording = CallRecording(record, call, self._options, is_alone)
        record.once = self._why_once(recording, is_alone)
        return recording

    def _why_once(self, recording: CallRecording, is_alone: bool) -> str | None:
        """What is known before the call against repeating it."""
        line = recording.record.target, recording.record.site
        if self._options.mode == "behavior":
            return BEHAVIOR_MODE
        if not is_alone:
            return "it runs on a thread of the test's own"
        if reason := self.owner.no_repeats or reason_not_to_repeat():
            return reason
        if self._count(*line, recording.signature()) > _MOST_ALIKE:
            return f"this line's first {_MOST_ALIKE} calls like it stand for the rest"
        if self._count(*line, "repeated") > _MOST_PER_LINE:
            return f"{_MOST_PER_LINE} calls from this line have been repeated"
        return None

    def _count(self, *key: str) -> int:
        with self._lock:
            self.owner.calls[key] += 1
            return self.owner.calls[key]

    @contextmanager
    def _as_ours(self, exclusively: bool = False) -> Iterator[None]:
        """Repeats may hand work to other threads, whose calls are no calls of the test's."""
        self._thread.is_ours = True
        self._is_repeating |= exclusively
        try:
            with sparing_mocks():
                yield
        finally:
            self._thread.is_ours = False
            self._is_repeating &= not exclusively


def _by_key(calls: list[GaugedCall]) -> dict[tuple[str, str, str, int], GaugedCall]:
    """Only some of a line's calls are repeated. If one proved erratic, so may the others be."""
    erratic = {call.key[:3] for call in calls if call.behavior and call.behavior.erratic}
    for call in calls:
        if call.behavior and call.once and call.key[:3] in erratic:
            call.behavior.erratic = True
    return {call.key: call for call in calls}
