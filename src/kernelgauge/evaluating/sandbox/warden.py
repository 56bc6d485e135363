"""The unconfined parent of a confined process, which holds its whole family to the limits.

Linux's own limits are for one process or one file, and root has none on processes.
"""

import contextlib
import math
import os
import select
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from kernelgauge.evaluating.messages import Sandbox
from kernelgauge.evaluating.sandbox import syscalls

_POLL_S = 0.2
_LEAST_FILE_BYTES = 4096
_MEMORY, _DISK = 121, 122


def breach_of(status: int) -> str | None:
    """The limit for which a warden with this exit status ended its child, if it did."""
    kind = {_MEMORY: "memory", _DISK: "disk"}.get(status)
    return (
        kind and f"took more {kind} than the sandbox allows; use less, or raise sandbox_{kind}_gb"
    )


def watch(
    pid: int, link: socket.socket, limits: Sandbox, folders: Sequence[Path], given: set[int]
) -> NoReturn:
    """`link` brings the descriptor of the child's seccomp filter. `given` has the inodes of files
    that are not of its making.
    """
    poll, ended = select.poll(), os.pidfd_open(pid)
    poll.register(ended, select.POLLIN)
    for descriptor in socket.recv_fds(link, 1, 1)[1]:
        poll.register(descriptor, select.POLLIN)
    most_tasks, due_s = limits.processes, time.monotonic() + _POLL_S
    while ended not in (ready := dict(poll.poll(1000 * max(0, due_s - time.monotonic())))):
        for descriptor in (found for found, events in ready.items() if events & select.POLLIN):
            if most_tasks >= limits.processes:  # counting is slow, so only when it may matter
                most_tasks = _count_tasks()
            syscalls.answer(descriptor, most_tasks < limits.processes)
            most_tasks += 1
        if time.monotonic() >= due_s:
            family = _family()
            if _takes_more_memory(family, limits.memory_bytes):
                _end(_MEMORY)
            if _disk_bytes(family, folders, given) > limits.disk_bytes:
                _end(_DISK)
            due_s = time.monotonic() + _POLL_S
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    _end(status)


def _end(status: int) -> NoReturn:
    """No start is answered any more, so the family can't grow meanwhile."""
    for member in _family():
        with contextlib.suppress(psutil.Error):
            member.kill()
    os._exit(status)


def _family() -> list[psutil.Process]:
    """With its orphans, which Linux hands to the warden."""
    return psutil.Process().children(recursive=True)


def _count_tasks() -> int:
    count = 0
    for member in _family():
        with contextlib.suppress(psutil.Error):
            count += member.num_threads()
    return count


def _takes_more_memory(family: Sequence[psutil.Process], most_bytes: int) -> bool:
    """Forks share most of their pages. Sharing those out is slow, so it comes second."""
    sizes = {}
    for member in family:
        with contextlib.suppress(psutil.Error):
            sizes[member] = member.memory_info().rss
    for member in sizes if sum(sizes.values()) > most_bytes else ():
        with contextlib.suppress(psutil.AccessDenied):
            try:
                sizes[member] = member.memory_full_info().pss
            except psutil.NoSuchProcess:
                sizes[member] = 0
    return sum(sizes.values()) > most_bytes


def _disk_bytes(
    family: Sequence[psutil.Process], folders: Sequence[Path], given: set[int]
) -> float:
    nameless = (status for status in _nameless_files(family) if status.st_ino not in given)
    try:
        files = {(s.st_dev, s.st_ino): s for s in (*_files_in(folders), *nameless)}
    except OSError:  # a folder that can't be listed, or that is too deep, may hold anything
        return math.inf
    return sum(max(512 * status.st_blocks, _LEAST_FILE_BYTES) for status in files.values())


def _files_in(folders: Sequence[Path]) -> Iterator[os.stat_result]:
    pending = [*map(str, folders)]
    while pending:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for entry in [*os.scandir(pending.pop())]:
                with contextlib.suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                    pending += [entry.path] * entry.is_dir(follow_symlinks=False)


def _nameless_files(family: Sequence[psutil.Process]) -> Iterator[os.stat_result]:
    """Those that are open but removed, and memory files."""
    for member in family:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{member.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if (status := link.stat()).st_nlink == 0:
                        yield status
