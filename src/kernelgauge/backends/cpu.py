"""The CPU as a device. Its shared memory is a memory file."""

import contextlib
import ctypes
import itertools
import mmap
import os
from collections.abc import Iterator, Sequence

import torch

from kernelgauge.backends import host_memory
from kernelgauge.backends.base import BYTE_VALUES, Backend, Block, Copy
from kernelgauge.torch_internals import cpu_allocations

_MOST_USABLE_BYTES = 16 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = -1
# As far as glibc raises it by itself. Holes between larger blocks would grow with every call.
_LARGEST_KEPT_BYTES = 32 << 20

# PyDLL keeps the interpreter's lock, so a thread that a call left behind gets no turn in a copy.
_libc = ctypes.PyDLL(None)
_libc.memcpy.argtypes = _libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memcpy, _memcmp = _libc.memcpy, _libc.memcmp


class CpuBackend(Backend):
    device = torch.device("cpu")

    @classmethod
    def find(cls, name: str) -> dict[str, str]:
        return {name: ""}

    def claim(self) -> None:
        """Have the C library keep freed memory for the next call, as torch does on a GPU.

        Otherwise a process's past decides whether each call's temporaries are new pages, whose
        faults can take several times as long as the work.
        """
        if hasattr(_libc, "mallopt"):  # not every C library has it
            _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
            _libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)

    def free_bytes(self) -> int:
        return host_memory.available_bytes()

    def usable_bytes(self) -> int:
        return min(self.free_bytes(), _MOST_USABLE_BYTES)

    def release_memory(self, beyond_bytes: int = 0) -> None:
        if hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[list[int]]:
        peak = list[int]()
        with cpu_allocations() as sizes:
            yield peak
        peak.append(max(itertools.accumulate(sizes, initial=0)))

    def share(self, descriptor: int, size: int) -> tuple[torch.Tensor, str]:
        length = max(size, os.fstat(descriptor).st_size)
        os.ftruncate(descriptor, length)
        mapping = mmap.mmap(descriptor, length)
        with contextlib.suppress(OSError):  # gives the old pages back, where the kernel can
            mapping.madvise(mmap.MADV_REMOVE)
        return torch.frombuffer(mapping, dtype=torch.uint8)[:size], str(size)

    def open_shared(self, descriptor: int, handle: str) -> int:
        self._mapping = mmap.mmap(descriptor, int(handle))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def copier(self) -> Copy:
        return _memcpy

    def fill(self, blocks: Sequence[Block]) -> None:
        for target, source, size in blocks:
            (ctypes.memset if source < BYTE_VALUES else _memcpy)(target, source, size)

    def verify(self, blocks: Sequence[Block]) -> list[bool]:
        return [_memcmp(*block) != 0 for block in blocks]
