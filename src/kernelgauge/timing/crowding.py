"""What has held this process up on the CPU, by the system's own account."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_THREADS = "/proc/self/task"


def watch_waiting() -> Callable[[], float]:
    """Returns a function that gives the largest share of the time since then that a thread waited.

    A parallel operator waits for its slowest thread, so that can make it a hundred times as slow.
    """
    before, started_ns = _waited_ns(), time.monotonic_ns()

    def share() -> float:
        waited_ns = [ns - before.get(thread, 0) for thread, ns in _waited_ns().items()]
        return max(waited_ns, default=0) / max(1, time.monotonic_ns() - started_ns)

    return share


def page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _waited_ns() -> dict[str, int]:
    waited = {}
    with suppress(OSError):  # another system keeps no such account
        for thread in os.listdir(_THREADS):  # noqa: PTH208
            with suppress(OSError):  # it has ended
                waited[thread] = int(Path(_THREADS, thread, "schedstat").read_bytes().split()[1])
    return waited
