"""A page of the host's memory through which a judge starts a held call and sees it end."""

import ctypes
import fcntl
import mmap
import os

QUEUED, OPEN, DONE = range(3)
WORD_BYTES = 4


def memory_file(size: int = 0) -> int:
    """A descriptor to share. A candidate that could shrink the file would crash the judge."""
    descriptor = os.memfd_create("kernelgauge", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor


class Signals:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = memory_file(mmap.PAGESIZE) if descriptor is None else descriptor
        self.words = (ctypes.c_uint32 * 3).from_buffer(mmap.mmap(self.descriptor, mmap.PAGESIZE))
        self.device_address: int | None = None
        """Set by a back end once its device can reach the page."""

    def clear(self) -> None:
        self.words[:] = [0, 0, 0]
