"""The timer's own GPU work: the gate, L2 eviction, markers and events."""

import ctypes
import functools
from importlib.resources import files
from typing import Any

from kernelgauge.timing.driver import Kernel, attribute, check, cuda

GATE, EVICT, BEGIN, END = (f"kernelgauge_{name}" for name in ("gate", "evict", "begin", "end"))

_OPEN, _LIMIT_NS, _EXPIRED, _CYCLES, _HELD_NS, _START_NS, _STALL_NS = _WORDS = range(7)
_PTX = files(__package__).joinpath("instruments.ptx").read_bytes() + b"\0"
_EVICT_THREADS = 512


class Instruments:
    """Lives as long as the process. Use it with its GPU's context current."""

    def __init__(self, gpu: int) -> None:
        api = cuda()
        self._gpu = gpu
        self._module = check(api.cuModuleLoadData(_PTX))
        pinned = int(check(api.cuMemHostAlloc(len(_WORDS) * 8, api.CU_MEMHOSTALLOC_DEVICEMAP)))
        self._board = (ctypes.c_uint64 * len(_WORDS)).from_address(pinned)
        mapped = int(check(api.cuMemHostGetDevicePointer(pinned, 0)))
        self._gate = Kernel(self._module, GATE, mapped)
        self._stall = Kernel(self._module, "kernelgauge_stall", mapped)
        self.begin = Kernel(self._module, BEGIN)
        self.end = Kernel(self._module, END)
        self.events = [check(api.cuEventCreate(0)) for _ in range(2)]
        self._link = check(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._full_ghz = attribute(gpu, "CLOCK_RATE") / 1e6
        self._keeps_lines = attribute(gpu, "MAX_PERSISTING_L2_CACHE_SIZE") > 0

    @functools.cached_property
    def evict(self) -> Kernel:
        """Reads twice the size of L2. The buffer is allocated on first use."""
        size = 2 * attribute(self._gpu, "L2_CACHE_SIZE")
        buffer = check(cuda().cuMemAlloc(size))
        check(cuda().cuMemsetD8(buffer, 0, size))
        blocks = 4 * attribute(self._gpu, "MULTIPROCESSOR_COUNT")
        return Kernel(self._module, EVICT, int(buffer), size, blocks=blocks, threads=_EVICT_THREADS)

    def release_persisting_lines(self) -> None:
        """Lines that a kernel pinned in L2 would survive the eviction."""
        if self._keeps_lines:
            check(cuda().cuCtxResetPersistingL2Cache())

    def close_gate(self, stream: Any, limit_ns: int) -> None:
        """Hold the stream. The last gate must have finished."""
        self._board[_OPEN] = 0
        self._board[_LIMIT_NS] = limit_ns
        self._gate(stream)

    def open_gate(self) -> None:
        self._board[_OPEN] = 1

    def join(self, waiter: Any, stream: Any) -> None:
        """Make one stream wait for what has been queued on another."""
        check(cuda().cuEventRecord(self._link, stream))
        check(cuda().cuStreamWaitEvent(waiter, self._link, 0))

    def gate_held(self) -> bool:
        """Whether the finished gate was opened by the host, and not by its time limit."""
        return not self._board[_EXPIRED]

    def read_timer(self, stream: Any) -> int:
        """The GPU's own timer in ns, as a gate that holds nothing back starts."""
        self.close_gate(stream, 0)
        check(cuda().cuStreamSynchronize(stream))
        return int(self._board[_START_NS])

    def longest_stall_ns(self, stream: Any, within_ns: int) -> int:
        """The longest that a kernel is kept off the GPU while it runs for this long.

        The last gate must have finished.
        """
        self._board[_LIMIT_NS] = within_ns
        self._stall(stream)
        check(cuda().cuStreamSynchronize(stream))
        return int(self._board[_STALL_NS])

    def clock_share(self) -> float:
        """The SM clock during the finished gate, as a share of the GPU's highest."""
        return float(self._board[_CYCLES] / max(1, self._board[_HELD_NS]) / self._full_ghz)


instruments_of = functools.cache(Instruments)
