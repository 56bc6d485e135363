"""What a device can do at best. Each figure is measured when first needed, and then cached.

Bandwidth is that of a copy of 16 times the L2 cache's size. With a warm cache, as many bytes as L2
holds move at the rate of a copy within it. Arithmetic is the best of ever larger products on random
values. A figure is kept for its device, clock and version of torch, unless the cores were crowded.
If a result beats its limit by a quarter, they are measured again, and the better stay.
"""

import contextlib
import functools
import math
import os
import platform
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch

from kernelgauge.building import cache as build_cache
from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Cache, Clock, DType
from kernelgauge.formats.base import digest
from kernelgauge.timing.driver import attribute, gpu_uuid
from kernelgauge.timing.measuring import measure
from kernelgauge.timing.series import is_crowded

_METHOD = 1
"""Part of each cache key. Raise it when a figure is measured in another way."""

_SECONDS_EACH = 0.02
_LONG_ENOUGH_MS = 0.8
_LARGEST_MATRIX = 16384
_LARGEST_CPU_COPY = 64 << 20
_USUAL_CPU_CACHE = 32 << 20
# A copy reaches some 90% of the bus's rate, and the best kernels a little more.
_ABOVE_A_COPY = 1.12

# The types that hold every value of another, or that a GPU's matrix units take in its place.
_COMPUTED_IN = {
    DType.FLOAT64: ("float64",),
    DType.FLOAT32: ("tf32",),
    DType.FLOAT16: ("float16",),
    DType.BFLOAT16: ("bfloat16",),
    DType.FLOAT8_E4M3FN: ("float8", "bfloat16"),
    DType.FLOAT8_E5M2: ("float8", "bfloat16"),
    DType.FLOAT4_E2M1: ("float8", "bfloat16"),
    DType.INT8: ("int8", "float8", "bfloat16"),
    DType.UINT8: ("int8", "float8", "bfloat16"),
}
_NEEDS_CAPABILITY = {"bfloat16": (8, 0), "int8": (8, 0), "float8": (8, 9)}
_HAS_FLOAT4 = (10, 0)

before_measuring: list[Callable[[], None]] = []
"""Each clears the device of something that could spoil a figure."""


class Peaks:
    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._device, self._clock = device, clock
        self._on_gpu = device.type == "cuda"
        self._known: dict[str, float] = {}
        self._is_doubted, self._crowded = False, 0

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The size of the last level of cache."""
        if self._on_gpu:
            return attribute(self._device.index, "L2_CACHE_SIZE")
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        sizes = [int(file.read_text().strip().removesuffix("K")) << 10 for file in files]
        return max(sizes, default=_USUAL_CPU_CACHE)

    @property
    def were_crowded(self) -> bool:
        """Whether other work took the cores while this process measured a peak of theirs."""
        return self._crowded > 0 and not self._on_gpu

    def launch_ms(self, cache: Cache) -> float:
        """What the clock reads for the least that a kernel can do."""
        return self._cached(
            f"launch, {cache}", lambda: self._time_ms(self._empty(1).zero_, cache=cache)
        )

    def memory_bytes_per_s(self) -> float:
        def rate() -> float:
            if self._on_gpu:
                return self._copy_rate(16 * self.cache_bytes)
            return self._copy_rate(min(2 * self.cache_bytes, _LARGEST_CPU_COPY))

        return self._cached("memory", rate)

    def cache_bytes_per_s(self) -> float:
        def rate() -> float:
            sizes = [self.cache_bytes >> shift for shift in (2, 4, 6, 8)]
            return max(map(self._copy_rate, sizes))

        return self._cached("cache", rate)

    def ceiling_bytes_per_s(self) -> float:
        """A rate that no kernel exceeds, even if the GPU was busy when its peak was measured."""
        if not self._on_gpu:  # nothing controls a CPU's caches
            return math.inf
        clock_khz, width_bits = (
            attribute(self._device.index, name)
            for name in ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
        )
        return max(2e3 * clock_khz * width_bits / 8, _ABOVE_A_COPY * self.memory_bytes_per_s())

    def flops_per_s(self, dtypes: Collection[DType]) -> tuple[float, str]:
        """The fastest arithmetic that inputs of these types allow, and the type that it is in."""
        kinds = {kind for dtype in dtypes for kind in _COMPUTED_IN.get(dtype, ())}
        if self._on_gpu:
            sm = torch.cuda.get_device_capability(self._device)
            if DType.FLOAT4_E2M1 in dtypes and sm >= _HAS_FLOAT4:
                raise UnavailableError("this GPU's float4 peak can't be measured")
            lacking = {kind for kind in kinds if _NEEDS_CAPABILITY.get(kind, sm) > sm}
            kinds = (kinds - lacking) | ({"float16"} if "bfloat16" in lacking else set())
            kinds = kinds or {"tf32"}
        elif kinds != {"float64"}:  # a CPU computes in float32 whatever it has no unit for
            kinds = {"float32"} | (kinds & {"float16", "bfloat16"})
        return max(
            (self._cached(kind, functools.partial(self._product_rate, kind)), kind)
            for kind in kinds
        )

    def doubt(self) -> bool:
        """A result has beaten them, so they may be from a busy moment. Has each measured again when
        next needed, once in a process. Returns whether it is that once.
        """
        is_first, self._is_doubted = not self._is_doubted, True
        if is_first:
            self._known.clear()
        return is_first

    def _cached(self, name: str, find: Callable[[], float]) -> float:
        """The best that was ever measured. One from crowded cores is not stored."""
        if name in self._known:
            return self._known[name]
        key = digest([_METHOD, *self._identity, self._clock, name])[:32]
        folder = build_cache.find("peaks", key)
        best = stored = _stored(folder) if folder else 0
        if self._is_doubted or not stored:
            for clear in before_measuring:
                clear()
            crowded_before = self._crowded
            found = find()
            best = (min if name.startswith("launch") else max)(found, stored or found)
            if best != stored and self._crowded == crowded_before:

                def make(draft: Path) -> None:
                    (draft / "value").write_text(repr(best))

                with contextlib.suppress(UnavailableError):  # a read-only cache only costs time
                    build_cache.entry("peaks", key, make, lambda old: False)
        self._known[name] = best
        return best

    @functools.cached_property
    def _identity(self) -> list[object]:
        if self._on_gpu:
            return [gpu_uuid(self._device.index), torch.__version__]
        cores = len(os.sched_getaffinity(0))
        return [platform.node(), cores, torch.get_num_threads(), torch.__version__]

    def _time_ms(self, call: Callable[[], object], cache: Cache = "warm") -> float:
        found = measure(call, clock=self._clock, cache=cache, max_seconds=_SECONDS_EACH)
        self._crowded += is_crowded(found)
        # Other processes on the CPU can only slow a run down.
        return found.latency_ms if self._on_gpu else min(found.latency.samples_ms)

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _random(self, *shape: int) -> torch.Tensor:
        """Zeros would draw less power, and so run faster than any real input."""
        return self._empty(*shape).normal_(generator=torch.Generator(self._device))

    def _copy_rate(self, size_bytes: int) -> float:
        """Counts the bytes read and those written, in the time beyond a launch."""
        source = self._random(1024).repeat(max(1, size_bytes // 4096))
        target = torch.empty_like(source)
        time_ms = min(
            self._time_ms(lambda: target.copy_(source)),
            self._time_ms(lambda: torch.neg(source, out=target)),
        )
        return 2e3 * source.nbytes / max(time_ms - self.launch_ms("warm"), time_ms / 2)

    def _product_rate(self, kind: str) -> float:
        """The best rate of ever larger square products, up to one that takes long enough."""
        rates, size = [], 2048 if self._on_gpu else 128
        while size <= _LARGEST_MATRIX:
            with _tf32() if kind == "tf32" else contextlib.nullcontext():
                time_ms = self._time_ms(self._product(kind, size))
            rates.append(2e3 * size**3 / time_ms)
            if time_ms > _LONG_ENOUGH_MS:
                break
            size *= 2
        return max(rates)

    def _product(self, kind: str, size: int) -> Callable[[], object]:
        left, right = self._random(2, size, size)
        if kind == "int8":
            left, right = ((32 * side).clamp(-127, 127).to(torch.int8) for side in (left, right))
            return lambda: torch._int_mm(left, right.T)
        if kind == "float8":
            one = self._empty(1).fill_(1)
            left, right = (side.to(torch.float8_e4m3fn) for side in (left, right))
            return lambda: torch._scaled_mm(
                left, right.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        dtype = torch.float32 if kind == "tf32" else getattr(torch, kind)
        left, right = left.to(dtype), right.to(dtype)
        return lambda: torch.mm(left, right.T)


peaks_of = functools.cache(Peaks)


def _stored(folder: Path) -> float:
    """0 for an entry that is missing or damaged, which is then measured again."""
    try:
        value = float((folder / "value").read_text())
    except (OSError, ValueError):
        return 0
    return value if 0 < value < math.inf else 0


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    """Leaves the switch as it was: references run in this process too."""
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(torch.backends, "fp32_precision")
    switch, on = ("fp32_precision", "tf32") if is_new else ("allow_tf32", True)
    before = getattr(matmul, switch)
    setattr(matmul, switch, on)
    try:
        yield
    finally:
        setattr(matmul, switch, before)
