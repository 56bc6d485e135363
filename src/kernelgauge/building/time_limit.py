"""A build's time limit, which does not run down while its compilers wait for a core."""

import subprocess
import threading
import time
from contextlib import suppress

import psutil

_POLL_S = 0.25


class TimeLimit:
    def __init__(self, seconds: float, stop: threading.Event | None = None) -> None:
        """Setting `stop` uses it up at once."""
        self._left_s, self._stop = seconds, stop or threading.Event()

    def wait(self, process: subprocess.Popen[bytes]) -> int:
        """Its exit status. Raises TimeoutError once the limit is used up."""
        polled_s, (cpu_s, _) = time.monotonic(), _progress(process.pid)
        while self._left_s > 0 and not self._stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(_POLL_S, self._left_s + 0.01))
            now_s, (cpu_now_s, wants_core) = time.monotonic(), _progress(process.pid)
            spent_s = now_s - polled_s
            self._left_s -= min(spent_s, max(0.0, cpu_now_s - cpu_s)) if wants_core else spent_s
            polled_s, cpu_s = now_s, cpu_now_s
        raise TimeoutError


def _progress(pid: int) -> tuple[float, bool]:
    """The CPU time of a process and its descendants, and whether any of them is ready to run."""
    cpu_s, wants_core = 0.0, False
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                cpu_s += sum(member.cpu_times()[:4])  # with those of its children that have ended
                wants_core |= member.status() == psutil.STATUS_RUNNING
    return cpu_s, wants_core
