"""One measurement at a time on each device, across threads, processes and users."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from kernelgauge.errors import UnavailableError
from kernelgauge.timing.driver import gpu_uuid

_log = logging.getLogger(__name__)
_PATIENCE_S = 5
_POLL_S = 0.002
_covered = threading.Event()


@contextlib.contextmanager
def device_lock(gpu: int | None) -> Iterator[None]:
    """Hold a GPU, or with None the CPU. Reentrant; a killed holder frees it."""
    if _covered.is_set():
        yield
        return
    # Not TMPDIR, which differs between users and jobs that share a GPU.
    folder = Path(os.environ.get("KERNELGAUGE_LOCK_PATH") or "/tmp/kernelgauge-locks")
    name = "cpu" if gpu is None else gpu_uuid(gpu)
    try:
        lock = _lock(folder / f"{name}.lock", os.getpid())
        try:
            lock.acquire(timeout=_PATIENCE_S, poll_interval=_POLL_S)
        except Timeout:
            _log.warning("waiting for another measurement on the same device to finish")
            lock.acquire(poll_interval=_POLL_S)
    except OSError as error:
        raise UnavailableError(
            f"can't lock the device ({error}); set KERNELGAUGE_LOCK_PATH to a writable folder"
        ) from None
    try:
        yield
    finally:
        lock.release()


def trust_callers_lock() -> None:
    """For a process that works only while another holds the lock on its behalf."""
    _covered.set()


@functools.cache
def _lock(path: Path, pid: int) -> FileLock:
    """One object per process, which is what makes the lock reentrant."""
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o777)
    return FileLock(path, mode=0o666)
