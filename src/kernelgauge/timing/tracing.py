"""CUPTI's activity records of kernels, copies and fills."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.timing.activity import Activity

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


class Tracer:
    def __init__(self) -> None:
        from cupti import cupti

        kind = cupti.ActivityKind
        self._labels = {kind.CONCURRENT_KERNEL: None, kind.MEMCPY: "memcpy", kind.MEMSET: "memset"}
        self._enable, self._disable = cupti.activity_enable, cupti.activity_disable
        self._flush, self._register = cupti.activity_flush_all, cupti.activity_register_callbacks
        self._activities: list[Activity] = []
        self.register()

    def register(self) -> None:
        """Needed once, and again only if another profiler has put in callbacks of its own."""
        self._register(lambda: (_BUFFER_BYTES, 0), self._receive)

    @contextmanager
    def recording(self) -> Iterator[list[Activity]]:
        """The list is complete on exit, provided that the GPU is idle by then."""
        activities = self._activities = []
        for kind in self._labels:
            self._enable(kind)
        try:
            yield activities
        finally:
            for kind in self._labels:
                self._disable(kind)
            self._flush(_FORCED_FLUSH)

    def _receive(self, records: list[Any]) -> None:
        for record in records:
            if record.kind in self._labels and record.start:
                name = self._labels[record.kind] or _demangled(record.name)
                self._activities.append(
                    Activity(record.correlation_id, record.start, record.end, name)
                )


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
    try:
        started = Tracer()
        with started.recording():
            return started
    except Exception as error:  # cupti-python's errors share no narrower base
        raise UnavailableError(
            f"CUPTI did not start ({error}); "
            "install the cupti-python release that matches torch's CUDA version"
        ) from error


@functools.cache
def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name[:_NAME_LENGTH]
    runtime = ctypes.CDLL("libstdc++.so.6")  # CUPTI itself links it
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    text = demangle(name.encode(), None, None, None)
    if text:
        name = ctypes.string_at(text).decode().removeprefix("void ")
        ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name[:_NAME_LENGTH]
