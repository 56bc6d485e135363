"""Turns Triton's launches into compiles, which run side by side and fill its cache on disk.

That cache goes by source, arguments and target. So a launch that the real run never makes only
wastes time, and one that is missed here is compiled then.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from triton.runtime.autotuner import Autotuner

from kernelgauge.backends import host_memory

_BYTES_PER_COMPILE = 2 << 30  # it takes about 300 MB, and other solutions compile meanwhile
_MOST_KERNELS = 256
_WARP_SIZE = 32


def _nothing(*args: Any) -> None:
    return None


_IDLE_KERNEL = SimpleNamespace(
    run=_nothing, launch_metadata=_nothing, function=None, packed_metadata=None
)


def cache_folder() -> Path:
    folder = Path(triton.knobs.cache.dir)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def compiling_only(capability: int, on_step: Callable[[bool], None]) -> Iterator[None]:
    """Changes Triton for the rest of the process. Leaving waits for the compiles.

    `on_step` is told whether the next step is to wait for a compile.
    """
    target = GPUTarget("cuda", capability, _WARP_SIZE)
    # It has no benchmarker: an autotuner can keep its timings on disk, so none may be made up.
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    Autotuner.run = _run_every_config
    compiles = triton.compiler.compile = _Compiles(triton.compiler.compile, on_step)
    compiles.in_a_fork(CudaUtils)  # its driver's C module, which a new cache lacks
    yield
    compiles.wait_until(0)


def _run_every_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
        if config.pre_hook:
            config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())


class _Compiles:
    """Stands in for `triton.compile`. Each runs in a fork, which sees the globals as they are."""

    def __init__(self, compile_now: Callable[..., Any], on_step: Callable[[bool], None]) -> None:
        self._compile_now, self._on_step = compile_now, on_step
        self._signatures: set[str] = set()
        self._running = self._started = 0

    def __call__(self, source: Any, **options: Any) -> object:
        if self._started >= _MOST_KERNELS:
            return _IDLE_KERNEL
        room = min(
            len(os.sched_getaffinity(0)), host_memory.available_bytes() // _BYTES_PER_COMPILE
        )
        self.wait_until(max(1, room) - 1)
        signature = repr([*source.signature.values()])
        is_new = signature not in self._signatures

        def build() -> None:
            kernel = self._compile_now(source, **options)
            if is_new:  # Triton builds a C launcher for each signature
                CudaLauncher(kernel.src, kernel.metadata)

        self.in_a_fork(build)
        self._signatures.add(signature)
        self._started += 1
        self._on_step(False)
        return _IDLE_KERNEL

    def in_a_fork(self, step: Callable[[], object]) -> None:
        if os.fork() == 0:
            try:
                step()
            finally:
                os._exit(0)  # an error shows again in the real run
        self._running += 1

    def wait_until(self, running: int) -> None:
        while self._running > running:
            self._on_step(True)
            os.wait()
            self._running -= 1
