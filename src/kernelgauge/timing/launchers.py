"""Whose kernel a launch is, by the code that asks CUDA for it. A kernel's name proves nothing."""

import ctypes
import functools
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.formats.ownership import Owner
from kernelgauge.timing.cupti import demangled, tracer

_DRIVER, _RUNTIME = 1, 2
# CUPTI's numbers for cuLaunchKernel, cudaLaunchKernel and their variants. They never change.
_LAUNCHES = {
    _DRIVER: (307, 442, 477, 478, 652, 653),
    _RUNTIME: (211, 214, 269, 270, 430, 431, 505, 506),
}
# Any other function may give the GPU work, or hold up another process's.
_STAYS_ON_THE_HOST = re.compile(
    rb"cu(da)?(Get(?!Symbol|Func|Kernel)|PeekAt|Device(PrimaryCtx)?Get|SetDevice|StreamIsCapturing"
    rb"|(Ctx|Driver|Runtime|Pointer|Stream)Get|Ctx(Set|Push|Pop)Current)|__cuda(Register|P\w+Conf)"
)
_FRAMES = 48
_PASSES_ON = re.compile(r"lib(cupti|cuda|cudart|nvidia)\b")
_LIBRARIES: dict[str, Owner] = {
    r"libcublas": "cuBLAS",
    r"libcudnn": "cuDNN",
    r"lib(cusparse|cusolver|cufft|curand|nccl)": "other libraries",
    r"lib(torch_cuda|c10)": "torch",
}
# Inductor also launches a solution's own Triton kernels, under their own names.
_GENERATED = re.compile(r"triton_((poi|per|red|tem|for|spl|unk)_|$)")


class _Symbol(ctypes.Union):
    _fields_ = (("address", c_void_p), ("name", c_char_p))


class _ApiCall(ctypes.Structure):
    """The start of CUpti_CallbackData. Unlike `string_at`, reading a field runs no audit hook."""

    _fields_ = (
        ("is_exit", c_uint32),
        ("function", c_char_p),
        ("parameters", c_void_p),
        ("result", c_void_p),
        ("symbol", _Symbol),  # valid only in a launch
    )


_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_uint32, ctypes.POINTER(_ApiCall))


def owner_of(kernel: str, libraries: Iterable[str], files: Sequence[str]) -> Owner:
    """By the launching thread's stacks, innermost first: its native libraries and Python files."""
    below = itertools.dropwhile(lambda name: not _PASSES_ON.match(name), libraries)
    launcher = next(itertools.dropwhile(_PASSES_ON.match, below), "")
    if _GENERATED.match(kernel) and any("/torch/_inductor/" in file for file in files):
        return "Inductor"
    return next((owner for name, owner in _LIBRARIES.items() if re.match(name, launcher)), "own")


class LaunchWatch:
    """`owners` has each kernel that was launched, or captured in a graph, while it watched."""

    def __init__(self) -> None:
        self.owners: dict[str, Owner] = {}
        self.has_watched = False
        self._seen: set[tuple[int, bytes]] = set()
        self._callback = _Callback(self._note)
        self._subscriber: c_void_p | None = None
        self._on_call: Callable[[bool], None] | None = None
        self._switching = threading.Lock()
        """CUPTI's behaviour is undefined if two threads switch callbacks on or off at once."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """It sees nothing if CUPTI is absent or someone else's. Launches take longer meanwhile."""
        subscriber = c_void_p()
        try:
            cupti = self._cupti = tracer().library
        except UnavailableError:
            cupti = None
        if cupti is None or cupti.cuptiSubscribe(ctypes.byref(subscriber), self._callback, None):
            yield
            return
        self.has_watched, self._subscriber = True, subscriber
        try:
            for domain, numbers in _LAUNCHES.items():
                for number in numbers:  # an older CUPTI refuses those that it does not have
                    cupti.cuptiEnableCallback(1, subscriber, domain, number)
            yield
        finally:
            cupti.cuptiUnsubscribe(subscriber)
            self._subscriber = self._on_call = None

    def watch_calls(self, on_call: Callable[[bool], None]) -> bool:
        """For the rest of `watching`, tell of each call that may use the GPU: with False before
        it, and with True after. Returns whether that can be done.

        It can't be paused: enabling a domain again brings back no callback that was disabled.
        """
        if self._subscriber is None:
            return False
        self._on_call = on_call
        with self._switching:
            return not any(self._cupti.cuptiEnableDomain(1, self._subscriber, d) for d in _LAUNCHES)

    def _note(self, user: int, domain: int, number: int, data: Any) -> None:
        call = data.contents
        if self._on_call and _STAYS_ON_THE_HOST.match(call.function):
            if self._switching.acquire(blocking=False):  # or else on its next call
                self._cupti.cuptiEnableCallback(0, self._subscriber, domain, number)
                self._switching.release()
        elif self._on_call:
            self._on_call(bool(call.is_exit))
        if call.is_exit or number not in _LAUNCHES[domain]:
            return
        symbol = call.symbol
        if not symbol.address or (key := (symbol.address, symbol.name)) in self._seen:
            return
        self._seen.add(key)
        kernel = demangled(key[1])
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        if self.owners.get(kernel, "own") == "own":  # a namesake does not make a library's its own
            self.owners[kernel] = owner_of(kernel, _native_stack(), files)


def _native_stack() -> Iterable[str]:
    addresses = (c_void_p * _FRAMES)()
    count = _libc().backtrace(addresses, _FRAMES)
    return map(_library_at, addresses[:count])


@functools.cache
def _library_at(address: int | None) -> str:
    """Takes half a millisecond within torch, since it also searches for the symbol."""
    found = (c_char_p * 4)()  # Dl_info, which starts with the file's name
    _libc().dladdr(c_void_p(address), found)
    return Path(os.fsdecode(found[0] or b"")).name


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
