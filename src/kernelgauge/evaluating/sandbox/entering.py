"""Puts a new process into the sandbox, in two steps.

Landlock binds only the threads that start after it, so it comes before CUDA does. CUDA's start
needs sockets, so the seccomp filter, which binds all threads at once, comes after.
"""

import contextlib
import ctypes
import faulthandler
import os
import re
import resource
import shutil
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from kernelgauge.building import bytecode, cache
from kernelgauge.evaluating.messages import Sandbox
from kernelgauge.evaluating.processes import own_folder
from kernelgauge.evaluating.sandbox import landlock, places, syscalls, warden

_PR_SET_PDEATHSIG, _PR_SET_NO_NEW_PRIVS = 1, 38
_NO_CAPABILITIES = struct.pack("Ii", 0x20080522, 0), bytes(24)
SHARED_CACHES = re.compile(r"(?!PYTHON).*CACHE.*(DIR|PATH|HOME)")
_libc = ctypes.CDLL(None, use_errno=True)
_last_steps: list[Callable[[], None]] = []
is_inside = False


def enter(
    limits: Sandbox, folder: Path, builds: Path, is_compiler: bool, given: Sequence[int]
) -> None:
    """Returns in a confined child, which must `seal` before it runs any of the solution.

    A compiler fills `builds`. A candidate only reads that, so that it can leave nothing there of
    the inputs that it has seen. `given` are the descriptors that the child is to have.
    """
    global is_inside
    home, work = builds if is_compiler else folder / "home", folder / "work"
    for made in (home, work):
        made.mkdir(exist_ok=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    link, theirs = socket.socketpair()
    if pid := os.fork():
        faulthandler.disable()
        inherited = {os.fstat(descriptor).st_ino for descriptor in given}
        for descriptor in (theirs.detach(), *given):
            os.close(descriptor)
        warden.watch(pid, link, limits, [folder, builds] if is_compiler else [folder], inherited)
    link.close()
    is_inside = True
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    shared = cache.cache_root()
    hidden = [*limits.hidden, shared]
    prepared = shared / "headers", shared / bytecode.KIND
    opened = places.listable(hidden), [*places.readable(hidden), *prepared, builds]
    own_folder.enter(str(work))
    _move_caches(home)
    cache.read_only_roots[:] = [shared] if is_compiler else [builds / "kernelgauge", shared]
    # A rule holds only while procfs keeps this folder in memory. CUDA names its threads there.
    process = Path(f"/proc/{os.getpid()}")
    os.open(process, os.O_PATH)
    writable = [folder, home, process, *map(Path, ("/dev/null", "/dev/zero"))]
    writable += [] if is_compiler else places.gpus()
    if _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or _libc.capset(*_NO_CAPABILITIES):
        raise OSError(ctypes.get_errno(), "its privileges can't be dropped")
    landlock.restrict(*opened, writable)

    def last_step() -> None:
        data_bytes = psutil.Process().memory_info().data + limits.memory_bytes
        _lower(resource.RLIMIT_DATA, data_bytes)
        _lower(resource.RLIMIT_FSIZE, limits.disk_bytes)
        starts = syscalls.install(landlock.version() >= landlock.SCOPES_SIGNALS)
        with theirs:
            socket.send_fds(theirs, [b"."], [starts])
        os.close(starts)
        if not is_compiler:  # Triton has no second cache to read from
            with contextlib.suppress(OSError):
                shutil.copytree(builds / "triton", home / "triton", dirs_exist_ok=True)

    _last_steps.append(last_step)


def seal() -> None:
    """Outside a sandbox, it does nothing."""
    while _last_steps:
        _last_steps.pop()()


def _move_caches(home: Path) -> None:
    """A cache that solutions share is a way to put code into one another."""
    for name in filter(SHARED_CACHES.fullmatch, [*os.environ]):
        del os.environ[name]
    os.environ |= {
        "HOME": str(home),
        "TRITON_HOME": str(home),
        "TRITON_CACHE_DIR": str(home / "triton"),
        "KERNELGAUGE_CACHE_PATH": str(home / "kernelgauge"),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of them needs /dev/shm
    }
    sys.dont_write_bytecode = True


def _lower(kind: int, value: int) -> None:
    most = resource.getrlimit(kind)[0]
    value = value if most == resource.RLIM_INFINITY else min(value, most)
    resource.setrlimit(kind, (value, value))
