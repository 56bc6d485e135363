"""CPU affinity: threads that wait for each other are pinned to one core, so that it never idles.

A core that has been idle for even a millisecond can run Python 1.6 times slower for the next ten.
That slows the harness, and reads as host time. Failing to move a thread is never an error.
"""

import ctypes
import functools
import os
import select
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress


def current_core() -> int:
    return int(_libc().sched_getcpu())


def set_affinity(thread: int, cores: Collection[int]) -> None:
    """`thread` is a native thread id, or 0 for the calling thread."""
    with suppress(OSError, ValueError):
        os.sched_setaffinity(thread, cores)


@contextmanager
def pinned_to(core: int | None, *threads: int) -> Iterator[None]:
    """Pin the calling thread and `threads`, unless `core` is None. New threads inherit the pin."""
    with ExitStack() as pins:
        if core is not None:
            for thread in (0, *threads):
                with suppress(OSError):
                    pins.callback(set_affinity, thread, os.sched_getaffinity(thread))
                    set_affinity(thread, {core})
        yield


def spin_until_readable(connection: socket.socket, seconds: float) -> None:
    """Busy-wait for at most `seconds`, so that the core does not idle. Yields to other work."""
    deadline_s = time.monotonic() + seconds
    while time.monotonic() < deadline_s and not select.select([connection], [], [], 0)[0]:
        os.sched_yield()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None)
