"""Checked calls into the CUDA driver, which any framework's kernels go through."""

import ctypes
import functools
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernelgauge.errors import UnavailableError


class DriverError(RuntimeError):
    """A CUDA driver call failed, usually because an earlier kernel broke the context."""


@functools.cache
def cuda() -> Any:
    """The driver API as it was on first use: later patches to the module don't reach the timer."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnavailableError(
            f"timing on a GPU needs cuda-bindings ({error}); run: pip install cuda-bindings"
        ) from None
    return SimpleNamespace(**vars(driver))


def check(returned: tuple[Any, ...]) -> Any:
    """The value of a driver call that returned `(status, value)` or `(status,)`."""
    status = returned[0]
    if status:
        _, text = cuda().cuGetErrorString(status)
        raise DriverError(f"CUDA error: {(text or b'unknown').decode()} ({status.name})")
    return returned[-1]


def elapsed_ms(start: Any, end: Any) -> float:
    """Between two events. cuda-bindings 13 wants a form of the call that only CUDA 12.8 brought."""
    found, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    check((cuda().CUresult(_library().cuEventElapsedTime(ctypes.byref(found), *events)),))
    return found.value


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class Kernel:
    """A launch whose arguments, 64-bit integers and doubles, are packed once."""

    def __init__(
        self, module: Any, name: str, *arguments: float, blocks: int = 1, threads: int = 1
    ) -> None:
        function = check(cuda().cuModuleGetFunction(module, name.encode()))
        self._values = [
            ctypes.c_uint64(value) if isinstance(value, int) else ctypes.c_double(value)
            for value in arguments
        ]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self._arguments = ctypes.addressof(self._pointers) if arguments else 0
        self._launch = functools.partial(
            cuda().cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0
        )

    def __call__(self, stream: Any) -> None:
        check(self._launch(stream, self._arguments, 0))


def active_gpu() -> int | None:
    """The GPU that this thread works on, or None. Never initialises CUDA."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    try:
        status, device = cuda().cuCtxGetDevice()
    except (RuntimeError, OSError):  # no bindings or no driver, so no GPU work either
        return None
    return None if status else int(device)


def current_stream(gpu: int) -> int:
    """The stream that the framework in use launches on; 0 is the default stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = 0
    if torch is not None and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(gpu).cuda_stream
    if not stream and cupy is not None:
        stream = cupy.cuda.get_current_stream(gpu).ptr
    return stream


@functools.cache  # a clock rate takes the driver milliseconds
def attribute(gpu: int, name: str) -> int:
    key = getattr(cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cuda().cuDeviceGetAttribute(key, gpu)))


def hardware_name(gpu: int | None) -> str:
    """The model of a GPU, or with None that of the CPU."""
    if gpu is not None:
        return str(check(cuda().cuDeviceGetName(256, gpu)).partition(b"\0")[0].decode())
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def gpu_uuid(gpu: int) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES says."""
    check(cuda().cuInit(0))
    return bytes(check(cuda().cuDeviceGetUuid(gpu)).bytes).hex()


@contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Make current the GPU's primary context, which all frameworks share."""
    check(cuda().cuCtxPushCurrent(_primary_context(gpu)))
    try:
        yield
    finally:
        cuda().cuCtxPopCurrent()


@functools.cache
def _primary_context(gpu: int) -> Any:
    check(cuda().cuInit(0))
    return check(cuda().cuDevicePrimaryCtxRetain(check(cuda().cuDeviceGet(gpu))))
