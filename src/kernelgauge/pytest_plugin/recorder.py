"""Takes each gauged call: decides whether to record and repeat it, and makes it for the test.

A `CallRecording` is one such call, from the copy of its arguments to its verdict.
"""

import functools
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import getpid
from types import BuiltinFunctionType, FrameType
from typing import Any

from kernelgauge import torch_internals
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats import Estimate, Measurement
from kernelgauge.pytest_plugin import records
from kernelgauge.pytest_plugin.behavior import FirstCall, Observed, sameness
from kernelgauge.pytest_plugin.call_sites import as_if_from, callers, site_of
from kernelgauge.pytest_plugin.cells import Contents
from kernelgauge.pytest_plugin.gradients import Gradients
from kernelgauge.pytest_plugin.objects import CACHED_FUNCTION, exact_value, is_a
from kernelgauge.pytest_plugin.options import Options
from kernelgauge.pytest_plugin.patching import Args, Kwargs, Target, recursing
from kernelgauge.pytest_plugin.records import (
    BEHAVIOR_MODE,
    Batch,
    GaugedCall,
    Run,
    Sameness,
    Verdict,
)
from kernelgauge.pytest_plugin.repeats import (
    REMEMBERED,
    Refused,
    Unrepeatable,
    repeat,
    sparing_mocks,
)
from kernelgauge.pytest_plugin.speed import SpeedVerdict, compare_speed, timing_of
from kernelgauge.timing.driver import active_gpu
from kernelgauge.timing.frameworks import finish, gpu_of
from kernelgauge.timing.measuring import repeating
from kernelgauge.timing.once import Once, measure_once

__tracebackhide__ = True

_MOST_ALIKE, _MOST_PER_LINE = 3, 24
_now_ns = time.perf_counter_ns


class CallRecording:
    """An error in the plugin is stored in the record's `fault`, and never fails the test."""

    def __init__(
        self, record: GaugedCall, call: FirstCall, options: Options, is_alone: bool
    ) -> None:
        self.record, self.call, self._options = record, call, options
        self.measurement: Measurement | None = None
        self.error: str | None = None
        """Why a baseline could not be read or written."""
        self.overhead_ns = 0
        """The time spent recording calls that are nested in this one."""
        self._gpu: int | None = None
        self._gradients: Gradients | None = None
        self._hits = _cache_hits(call.function)
        with self._contained():
            finish()
            call.look_before()
            # The timer makes a GPU the current one, which the function must not notice.
            gpu = gpu_of(call.before.seen.values())
            self._gpu = gpu if is_alone and active_gpu() in (gpu, None) else None

    def signature(self) -> str:
        """Equal for calls that differ only in their floats and in what their arrays hold."""
        leaves = self.call.before.leaves.values()
        return str(
            [str(x) if isinstance(x, Contents) else x.kind == "exact" and x.text for x in leaves]
        )

    def expect_gradients(self) -> None:
        with self._contained():
            self._gradients = Gradients(self.call)

    def make(self, run: Callable[[], Any]) -> Once:
        """Makes the call for the test, timed if possible."""
        self._once = once = Once(run)
        if _clocks_are_patched():
            self.record.once = "the test has replaced the clock"
        else:
            with self._contained():
                self.measurement = measure_once(once, self._gpu, self._options.method.clock)
        if not once.called_ns:
            once.make()
        return once

    @property
    def self_time_ns(self) -> int:
        return self._once.returned_ns - self._once.called_ns - self.overhead_ns

    def conclude(self, old: GaugedCall | None) -> None:
        """Complete the record. `old` is the same call in the baseline."""
        record, folder, observed = self.record, self._options.save, None
        with self._contained():
            if self.measurement and self.overhead_ns:
                self.measurement = _on_host(self.self_time_ns)
            if self.measurement:
                record.timing = timing_of(self.measurement, self._gpu, None)
            if record.fault is None:
                observed = self._observe_and_repeat(old)
                record.behavior = observed.behavior
            if folder and observed:
                for digest, array in observed.arrays.items():
                    records.write_array(folder, digest, array.data.data)
        if observed is None:
            record.once = record.once or "it could not be recorded"
        if old is not None:
            record.verdict = self._verdict(old, observed)

    def _verdict(self, old: GaugedCall, observed: Observed | None) -> Verdict:
        behavior: tuple[Sameness, str | None] = "can't tell", "it could not be recorded"
        if observed and old.behavior and self._options.compare:
            load = functools.partial(records.read_array, self._options.compare)
            with self._contained():
                behavior = sameness(old.behavior, load, observed, self._options.precision)
        speed = _speed_verdict(old, self.record)
        return Verdict(
            behavior=behavior[0],
            behavior_reason=behavior[1],
            speed=speed.speed,
            speed_reason=speed.reason,
            ratio=speed.ratio,
        )

    def _observe_and_repeat(self, old: GaugedCall | None) -> Observed:
        record, once, call = self.record, self._once, self.call
        call.look_after(once)
        if once.error is not None:
            record.once = f"it raised {type(once.error).__name__}"
        elif self._hits is not None and _cache_hits(call.function) == self._hits:
            record.once = record.once or REMEMBERED
        if record.once is None:
            seconds, old_timing = self.self_time_ns / 1e9, old.timing if old else None
            try:
                record.timing, self.measurement = repeat(
                    call, seconds, self._options.method, old_timing
                )
            except Unrepeatable as reason:
                record.once = exact_value(str(reason).partition("\n")[0]).text
        if self._options.save or self._options.compare:
            call.note_inputs()
        if self._gradients and once.error is None:
            self._gradients.record()
        return call.observed

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, StorageError) as error:
            self.record.fault = self.error = str(error)
        except Refused:
            self.record.fault = self.record.fault or "the test has mocked what recording needs"
        except Exception as error:  # noqa: BLE001  # reading the user's objects runs their code
            fault = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.record.fault = self.record.fault or fault


def _cache_hits(function: Any) -> int | None:
    """A call that `functools.cache` did not know would be timed as a look-up from then on."""
    return function.cache_info().hits if type(function) is CACHED_FUNCTION else None


def _on_host(time_ns: int) -> Measurement:
    time_ms = time_ns / 1e6
    host = Estimate(median_ms=time_ms, low_ms=time_ms, high_ms=time_ms, samples_ms=(time_ms,))
    return Measurement(device=None, host=host, clock="host", cache="warm", gated=False)


def _speed_verdict(old: GaugedCall, new: GaugedCall) -> SpeedVerdict:
    if new.once or old.once or not (old.timing and new.timing):
        return SpeedVerdict(
            "can't tell", reason="timed once" + ("" if new.once else " in the baseline")
        )
    return compare_speed(old.timing, new.timing)


def _clocks_are_patched() -> bool:
    clocks = (time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
    return not all(type(clock) is BuiltinFunctionType for clock in (*clocks, time.sleep))


@dataclass
class Scope:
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
        self.scope = Scope("the session")
        self.batch = Batch()

    def take(self) -> Batch:
        with self._lock:
            taken, self.batch = self.batch, Batch()
        return taken

    def gauge(
        self, target: Target, function: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> tuple[Any, Measurement | None]:
        """Returns or raises what the function does."""
        running, scope, entered_ns = self._thread.running, self.scope, _now_ns()
        is_ours = self._thread.is_ours or self._is_repeating or repeating.get()
        if is_ours or getpid() != scope.process:
            return function(*args, **kwargs), None
        if any(outer.call.target == target for outer in running):
            with recursing(function, is_alone=threading.active_count() <= scope.threads):
                return function(*args, **kwargs), None
        caller = next(callers(sys._getframe()), None)
        run = as_if_from(caller, function, args, kwargs)
        recording = self._begin_or_skip(target, function, args, kwargs, caller)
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
            running[-1].overhead_ns += _now_ns() - entered_ns - recording.self_time_ns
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
            if recording.error:
                self.batch.errors.append(recording.error)

    def _begin_or_skip(
        self, target: Target, function: Any, args: Args, kwargs: Kwargs, caller: FrameType | None
    ) -> CallRecording | None:
        why = "being traced, captured or profiled"
        try:
            with self._as_ours():
                if not is_being_traced((*args, *kwargs.values())):
                    return self._begin(FirstCall(target, function, args, kwargs), caller)
        except Refused:
            why = "since the test has mocked what recording needs"
        except Exception as error:  # noqa: BLE001  # a test may have patched anything that we use
            why = f"after {type(error).__name__}: {error}"
        with self._lock:
            self.batch.passed_over.append((str(target), why))
        return None

    def _begin(self, call: FirstCall, caller: FrameType | None) -> CallRecording:
        scope, target = self.scope, str(call.target)
        site = site_of(caller, scope.file, call.target.package, self._options.start)
        order = self._count(target, site.key)
        record = GaugedCall(
            target=target, test=scope.name, site=site.key, order=order, place=site.place
        )
        is_alone = threading.get_ident() == scope.thread or is_in_backward()
        recording = CallRecording(record, call, self._options, is_alone)
        record.once = self._why_once(recording, is_alone)
        if is_alone and self._wants_gradients(recording):
            recording.expect_gradients()
        return recording

    def _wants_gradients(self, recording: CallRecording) -> bool:
        """Only for a baseline, and of a line's calls that are alike only for the first few."""
        if not (self._options.save or self._options.compare) or "torch" not in sys.modules:
            return False
        if self.scope.no_repeats or reason_not_to_repeat() or is_in_backward():
            return False
        line = recording.record.target, recording.record.site
        return self._count(*line, "gradients", recording.signature()) <= _MOST_ALIKE

    def _why_once(self, recording: CallRecording, is_alone: bool) -> str | None:
        """What is known before the call against repeating it."""
        line = recording.record.target, recording.record.site
        if self._options.mode == "behavior":
            return BEHAVIOR_MODE
        if not is_alone:
            return "it runs on a thread of the test's own"
        if reason := self.scope.no_repeats or reason_not_to_repeat():
            return reason
        if self._count(*line, recording.signature()) > _MOST_ALIKE:
            return f"this line's first {_MOST_ALIKE} calls like it stand for the rest"
        if self._count(*line, "repeated") > _MOST_PER_LINE:
            return f"{_MOST_PER_LINE} calls from this line have been repeated"
        return None

    def _count(self, *key: str) -> int:
        with self._lock:
            self.scope.calls[key] += 1
            return self.scope.calls[key]

    @contextmanager
    def _as_ours(self, exclusively: bool = False) -> Iterator[None]:
        """Stops recording. `exclusively` covers all threads, since a repeat may use others."""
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


def is_being_traced(arguments: Iterable[object]) -> bool:
    """Whether a graph, trace or profile is being recorded, which our copies would end up in."""
    jax, torch = sys.modules.get("jax._src.core"), sys.modules.get("torch")
    if jax is not None and not jax.trace_state_clean():
        return True
    if "cupy" in sys.modules and active_gpu() is not None:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():
            return True
    if torch is None:
        return False
    return bool(
        torch_internals.is_transformed()
        or torch_internals.is_dynamo_on()
        or torch_internals.has_tangents()
        or torch_internals.is_profiling()
        or torch_internals.is_capturing()
        or (torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode())
        or any(is_a(argument, "torch.fx", "Proxy") for argument in arguments)
    )


def is_in_backward() -> bool:
    """On a GPU, autograd works on another thread while the test's thread waits."""
    return "torch" in sys.modules and torch_internals.is_in_backward()


def reason_not_to_repeat() -> str | None:
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    ranks = torch.distributed
    if ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return "other ranks would not repeat it"
    if torch_internals.has_saved_tensor_hooks():
        return "hooks such as checkpointing's count the tensors that it saves"
    return None
