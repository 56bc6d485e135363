"""CUPTI's activity records of kernels, copies, fills and the host's waits for them.

The library is called directly. cupti-python takes over 100 us to hand over each record, which is
more than the rest of a sample costs, and it ties an install to one CUDA version.
"""

import ctypes
import functools
import importlib.util
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.timing.activity import (
    CONTEXT_SYNC,
    EVENT_SYNC,
    MEMCPY,
    MEMSET,
    STREAM_SYNC,
    UNTIMED,
    Activity,
)
from kernelgauge.timing.cores import current_core, pinned_to

# Children launched from the device have no records under these kinds. Device graphs have a kind of
# their own, but it must be switched on before CUDA starts. `unrecorded.py` finds both.
_MEMCPY, _MEMSET, _KERNEL, _SYNC = _KINDS = (1, 2, 10, 38)
# By CUpti_ActivitySynchronizationType. Type 2, a stream's wait for an event, holds up no host.
_SYNC_NAMES = {1: EVENT_SYNC, 3: STREAM_SYNC, 4: CONTEXT_SYNC}
# Each revision of these records has only added fields at the end: kind, start, end, correlation
# id and, for a kernel, its name are at the same offsets from CUDA 12.0 to 13.5.
_COPY_FIELDS = struct.Struct("=16xQQ12xI")
_KERNEL_FIELDS = struct.Struct("=16xQQ60xI8xQ")
_SYNC_FIELDS = struct.Struct("=4xIQQI")
_KIND = struct.Struct("=I")
_NAMES = ("libcupti.so.13", "libcupti.so.12")
_BUFFER_BYTES = 1 << 20
_FORCED_FLUSH = 1
_NAME_LENGTH = 200
# Nsight Systems, Nsight Compute and compute-sanitizer attach through these.
_INJECTION_VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "NV_SANITIZER_INJECTION_PORT_BASE",
    "NSYS_PROFILING_SESSION_ID",
)

_Requested = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Completed = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class Tracer:
    def __init__(self) -> None:
        self.library = _load()
        self._next_record = ctypes.PyDLL(self.library._name).cuptiActivityGetNextRecord
        self._next_record.argtypes = (c_void_p, c_size_t, c_void_p)
        self._callbacks = (_Requested(self._lend), _Completed(self._receive))
        self._lent: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._free: list[ctypes.Array[ctypes.c_char]] = []
        self._activities: list[Activity] = []
        self._recording = False
        self._cupti_thread = 0
        """The native id of the thread that last delivered records."""
        self.dropped = 0
        """How many records of the last recording CUPTI had no room for."""

    @contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        """The list is complete on exit, provided that the GPU is idle by then."""
        if self._recording:  # a measurement inside a timed call; the outer one loses its records
            self._stop()
        activities = self._activities = []
        self._recording = True
        # Each time, because a profiler that ran in between has put in callbacks of its own.
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        self._take_dropped()  # another profiler's
        try:
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
            yield activities
        finally:
            self._stop()

    def _stop(self) -> None:
        for kind in _KINDS:
            self.library.cuptiActivityDisable(kind)
        # The flush blocks until CUPTI's thread is done, so run that thread on this core.
        # If it has exited, its id may now belong to another process, which must not be pinned.
        is_ours = Path(f"/proc/self/task/{self._cupti_thread}").exists()
        with pinned_to(current_core() if is_ours else None, self._cupti_thread):
            self.library.cuptiActivityFlushAll(_FORCED_FLUSH)
        self.dropped = self._take_dropped()
        self._recording = False

    def _take_dropped(self) -> int:
        """Reading the count resets it."""
        count = c_size_t()
        self.library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count))
        return count.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := self.library[function](*arguments):
            text = ctypes.c_char_p()
            self.library.cuptiGetResultString(status, ctypes.byref(text))
            cause = text.value.decode() if text.value else f"error {status}"
            raise UnavailableError(f"CUPTI does not work here ({cause}); stop other profilers")

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = self._free.pop() if self._free else ctypes.create_string_buffer(_BUFFER_BYTES)
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _receive(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        buffer = self._lent.pop(address, None)
        if buffer is None:  # another profiler's
            return
        self._cupti_thread = threading.get_native_id()
        record, names = c_void_p(), dict[int, str]()
        while not self._next_record(address, used, ctypes.addressof(record)):
            offset = (record.value or address) - address
            (kind,) = _KIND.unpack_from(buffer, offset)
            if kind == _KERNEL:
                start_ns, end_ns, launch, text = _KERNEL_FIELDS.unpack_from(buffer, offset)
                if text not in names:
                    names[text] = demangled(ctypes.string_at(text) if text else b"kernel")
                name = names[text]
            elif kind == _SYNC:
                sync_type, start_ns, end_ns, launch = _SYNC_FIELDS.unpack_from(buffer, offset)
                if sync_type not in _SYNC_NAMES or not (start_ns and end_ns):
                    continue
                name = _SYNC_NAMES[sync_type]
            elif kind in _KINDS:
                start_ns, end_ns, launch = _COPY_FIELDS.unpack_from(buffer, offset)
                name = MEMCPY if kind == _MEMCPY else MEMSET
            else:
                continue
            if not (start_ns and end_ns):  # CUPTI had no device memory for the timestamps
                name = UNTIMED
            self._activities.append(Activity(launch, start_ns, end_ns, name))
        self._free.append(buffer)


def tracer() -> Tracer:
    """The process's tracer. Raises UnavailableError if CUPTI is absent or someone else's."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.autograd.profiler._is_profiler_enabled:
        raise UnavailableError("torch.profiler is using CUPTI; measure outside the profiler")
    if any(name in os.environ for name in _INJECTION_VARIABLES):
        raise UnavailableError("an NVIDIA tool is attached and is using CUPTI; run without it")
    return _start()


@functools.cache
def _start() -> Tracer:
    started = Tracer()
    with started.recording():
        return started


def _load() -> ctypes.CDLL:
    """The copy that the process has loaded already, as torch does; two would conflict."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [*(wheels.submodule_search_locations or ())] if wheels else []
    folders += [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/extras"]
    files = [str(f) for name in _NAMES for at in folders for f in Path(at).glob(f"*/lib*/{name}")]
    for mode, names in ((os.RTLD_NOLOAD, _NAMES), (os.RTLD_LOCAL, (*files, *_NAMES))):
        for name in names:
            with suppress(OSError):
                return ctypes.CDLL(name, mode)
    raise UnavailableError(
        "CUPTI is not installed; run: pip install nvidia-cuda-cupti, "
        "or for CUDA 12 nvidia-cuda-cupti-cu12"
    )


@functools.cache
def demangled(name: bytes) -> str:
    if name.startswith(b"_Z"):
        with suppress(OSError):  # without the C++ runtime, names stay as they are
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = c_void_p
            if text := demangle(name, None, None, None):
                name = ctypes.string_at(text).removeprefix(b"void ")
                ctypes.CDLL(None).free(c_void_p(text))
    return name.decode(errors="replace")[:_NAME_LENGTH]
