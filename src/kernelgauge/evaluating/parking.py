"""Lets the GPU go on with other solutions while one compiles in its own turn.

As a solution loads or makes its first call, its process counts its calls to CUDA on a page that it
shares with the judge. If it works for a second without one, the judge closes a barrier and *parks*
it. Its next such call then waits at the barrier until its job has the GPU again.
"""

import contextlib
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from kernelgauge.backends.signals import memory_file
from kernelgauge.building import cache
from kernelgauge.building.time_limit import TimeLimit, cpu_seconds
from kernelgauge.evaluating.precompiling.confinement import Confinement
from kernelgauge.evaluating.sandbox.entering import SHARED_CACHES
from kernelgauge.timing.cores import current_core, pinned_to

# Indices into the shared page. _INSIDE counts calls under way, and _WAITING holds the time at which
# the candidate reached a closed barrier. The judge writes only _CLOSED.
_ARMED, _SHARES_FILES, _CALLS, _INSIDE, _WAITING, _CLOSED = range(6)
_ARMING_S, _QUIET_S, _POLL_S = 0.5, 1.0, 0.002
_LEAST_WORK = 0.1  # of one core
_NICENESS = 19
_CACHES_AT_HOME = (".triton", ".cupy", ".tilelang")

WatchCalls = Callable[[Callable[[bool], None]], bool]
"""As `LaunchWatch.watch_calls`."""


class Parked(Exception):
    """The candidate still owes its reply, and can't reach the GPU."""


class Barrier:
    """The candidate's side."""

    def __init__(self, descriptor: int, folder: Path) -> None:
        self._words = _words_of(descriptor)
        caches = [Path(at) for name, at in os.environ.items() if SHARED_CACHES.fullmatch(name)]
        caches += [Path("~", name).expanduser() for name in _CACHES_AT_HOME]
        private = [folder, cache.cache_root(), *caches]
        system = ["/usr", "/bin", "/opt", sys.prefix, os.environ.get("CUDA_HOME") or "/usr"]
        Confinement(cache.sources_root(), private, self._forbid_parking, [*map(Path, system)])

    @contextlib.contextmanager
    def arming(self, watch_calls: WatchCalls) -> Iterator[None]:
        """Watching has a cost, so it begins only if the work within lasts."""

        def arm() -> None:
            self._words[_ARMED] = watch_calls(self._on_call)

        self._words[_INSIDE] = 0
        timer = threading.Timer(_ARMING_S, arm)
        # `start` and `join` block on the timer's thread, and this core would idle meanwhile.
        with pinned_to(current_core()):
            timer.start()
        try:
            yield
        finally:
            with pinned_to(current_core()):
                timer.cancel()
                timer.join()
            self._set_when_unparked(_ARMED, 0)

    def wait(self) -> None:
        """Block for as long as this process is parked."""
        self._set_when_unparked(_WAITING, 0)

    def _forbid_parking(self, reason: str) -> None:
        """Two solutions that build in one fixed folder at once could get each other's library."""
        self._set_when_unparked(_SHARES_FILES, 1)

    def _set_when_unparked(self, word: int, value: int) -> None:
        """Counts as a CUDA call, so that the judge can't park the process halfway through."""
        self._on_call(False)
        self._words[word] = value
        self._on_call(True)

    def _on_call(self, has_returned: bool) -> None:
        words = self._words
        words[_INSIDE] = max(0, words[_INSIDE] + (-1 if has_returned else 1))
        words[_CALLS] += 1
        if words[_CLOSED] and not has_returned:
            with cache.extensions_unlocked():  # whoever has the GPU may need the same ones
                words[_WAITING] = time.monotonic_ns()
                while words[_CLOSED]:
                    time.sleep(_POLL_S)
                words[_WAITING] = 0


class BarrierControl:
    """The judge's side. `descriptor` is for the candidate, and for the caller to close."""

    def __init__(self) -> None:
        self.descriptor = memory_file(mmap.PAGESIZE)
        self._words = _words_of(self.descriptor)
        self._calls: int | None = None
        self._sampled_s = self._cpu_s = 0.0
        self._is_working = False

    def try_to_park(self, pid: int, is_device_quiet: Callable[[], bool]) -> bool:
        """Ask again and again while the candidate owes a reply."""
        words = self._words
        calls = words[_CALLS]  # first, so that any later change to the others shows in it
        if not words[_ARMED] or words[_SHARES_FILES] or words[_INSIDE]:
            self._calls = None
        elif calls != self._calls:
            self._calls = calls
            self._sample_cpu(pid)
        elif (
            time.monotonic() - self._sampled_s >= _QUIET_S
            and self._sample_cpu(pid)
            and self._is_working
        ):
            words[_CLOSED] = 1
            # A call may have slipped through, and a kernel from an earlier one may still run.
            if is_device_quiet() and words[_CALLS] == calls:
                _renice_children(pid)
                return True
            self.open()
        return False

    def is_compiling(self, pid: int, limit: TimeLimit) -> bool:
        """Whether a parked candidate has no use for the GPU yet. Its work runs down its limit."""
        if time.monotonic() - self._sampled_s >= _QUIET_S:
            limit.spend(self._sample_cpu(pid))
        return self._is_working and not (self._words[_WAITING] or limit.is_used_up)

    def open(self) -> None:
        self._words[_CLOSED], self._calls = 0, None

    def _sample_cpu(self, pid: int) -> float:
        """The seconds that it has worked since the last sample."""
        now_s, cpu_s = time.monotonic(), cpu_seconds(pid)
        until_s = self._words[_WAITING] / 1e9 or now_s
        passed_s, worked_s = until_s - self._sampled_s, cpu_s - self._cpu_s
        self._sampled_s, self._cpu_s = now_s, cpu_s
        self._is_working = worked_s > _LEAST_WORK * passed_s
        return max(0, min(passed_s, worked_s))


def _words_of(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, mmap.PAGESIZE)).cast("Q")


def _renice_children(pid: int) -> None:
    """So that its compilers slow no timed call. Not itself: a priority can't be raised again."""
    with contextlib.suppress(psutil.Error):
        for compiler in psutil.Process(pid).children(recursive=True):
            compiler.nice(_NICENESS)
