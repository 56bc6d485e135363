"""Keeps threads that take turns on one core, so that the core never falls idle between them.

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


def allow_cores(thread: int, cores: Collection[int]) -> None:
    """`thread` is the system's id of it, or 0 for this one."""
    with suppress(OSError, ValueError):
        os.sched_setaffinity(thread, cores)


@contextmanager
def on_core(core: int | None, *threads: int) -> Iterator[None]:
    """Pin this thread and those others, if there is a core. New threads inherit the pin."""
    with ExitStack() as pins:
        if core is not None:
            for thread in (0, *threads):
                with suppress(OSError):
                    pins.callback(allow_cores, thread, os.sched_getaffinity(thread))
                    allow_cores(thread, {core})
        yield


def stay_awake(connection: socket.socket, seconds: float) -> None:
    """Until there is something to read, for at most so long. It gives way to any other work."""
    deadline_s = time.monotonic() + seconds
    while time.monotonic() < deadline_s and not select.select([connection], [], [], 0)[0]:
        os.sched_yield()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None)
