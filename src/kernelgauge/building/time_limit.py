"""A time limit for a build or a solution, which does not run down while it waits for a core."""

import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

_T = TypeVar("_T")
_Progress = dict[psutil.Process, tuple[float, str]]
"""For a process and each descendant, its CPU time and its status."""
_POLL_S = 0.25
_LONGEST_POLL_S = 2 * _POLL_S  # in a longer one, this process was stopped too, as by `docker pause`


class TimeLimit:
    def __init__(self, seconds: float, stop: threading.Event | None = None) -> None:
        """Setting `stop` uses it up at once."""
        self.seconds, self._left_s, self._stop = seconds, seconds, stop or threading.Event()
        self.was_stopped = False
        """Some of the time went by while a signal had stopped one of the processes."""

    @property
    def is_used_up(self) -> bool:
        return self._left_s <= 0

    def spend(self, seconds: float) -> None:
        """For work that nobody waited for."""
        self._left_s -= seconds

    def wait(self, pid: int, attempt: Callable[[float], _T]) -> _T:
        """For a process and its descendants. `attempt` waits for at most so many seconds, and
        then raises as on a timeout. Raises TimeoutError once the limit is used up.
        """
        polled_s, before = time.monotonic(), _Progress()  # a short wait never looks at them
        while not self._stop.is_set():
            with suppress(TimeoutError, subprocess.TimeoutExpired):
                result = attempt(min(_POLL_S, max(0.0, self._left_s) + 0.01))
                self._left_s -= min(time.monotonic() - polled_s, _LONGEST_POLL_S)
                return result
            now_s, now = time.monotonic(), _progress(pid)
            spent_s = min(now_s - polled_s, _LONGEST_POLL_S)
            # What a short-lived process has used can't be known, so it earns no time.
            lasting = now.keys() & before.keys()
            statuses = {now[member][1] for member in lasting}
            self.was_stopped |= psutil.STATUS_STOPPED in statuses
            if psutil.STATUS_RUNNING in statuses:
                spent_s = min(spent_s, sum(now[m][0] - before[m][0] for m in lasting))
            self._left_s, polled_s, before = self._left_s - spent_s, now_s, now
            if self.is_used_up:
                break
        raise TimeoutError


def cpu_seconds(pid: int) -> float:
    """What a process and its descendants have used."""
    return sum(cpu_s for cpu_s, _ in _progress(pid).values())


def _progress(pid: int) -> _Progress:
    found = _Progress()
    with suppress(psutil.Error, PermissionError):  # the sandbox shows no processes
        root = psutil.Process(pid)
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                cpu_s = sum(member.cpu_times()[:4])  # with those of its children that have ended
                found[member] = cpu_s, member.status()
    return found
