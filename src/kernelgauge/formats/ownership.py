"""Whose kernels a solution's device time is spent in."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from kernelgauge.formats.base import Frozen
from kernelgauge.formats.measurement import KernelTime

Owner = Literal["own", "torch", "cuBLAS", "cuDNN", "Inductor", "other libraries", "unknown"]
_COPIES = ("memcpy", "memset")


class Part(Frozen):
    """Of one call."""

    launches: int
    total_ms: float


class Ownership(Frozen):
    share: float
    """The solution's own kernels' part of the time of all kernels, copies and fills."""
    parts: dict[str, Part]
    """By `Owner`, and `copies`. The longest is first."""

    @classmethod
    def of(cls, kernels: Iterable[KernelTime], owners: Mapping[str, Owner]) -> "Ownership":
        launches, times_ms = Counter[str](), dict[str, float]()
        for kernel in kernels:
            owner = "copies" if kernel.name in _COPIES else owners.get(kernel.name, "unknown")
            launches[owner] += kernel.launches
            times_ms[owner] = times_ms.get(owner, 0.0) + kernel.total_ms
        longest = sorted(times_ms, key=lambda owner: -times_ms[owner])
        parts = {name: Part(launches=launches[name], total_ms=times_ms[name]) for name in longest}
        return cls(share=times_ms.get("own", 0.0) / (sum(times_ms.values()) or 1), parts=parts)

    def __str__(self) -> str:
        whole_ms = sum(part.total_ms for part in self.parts.values()) or 1
        others = [f"{n} {p.total_ms / whole_ms:.0%}" for n, p in self.parts.items() if n != "own"]
        return f"{self.share:.0%} of device time" + (f" ({', '.join(others)})" if others else "")
