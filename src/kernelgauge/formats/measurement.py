"""A Measurement: what the timer returns and what a result stores."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from kernelgauge.formats.base import Frozen

Clock = Literal["cupti", "events", "host"]
Cache = Literal["cold", "warm"]

_BETWEEN_PROCESSES = 0.03  # 95% of the ratios of one kernel's medians in two processes


class Estimate(Frozen):
    """A median with its 95% confidence interval."""

    median_ms: float
    low_ms: float
    high_ms: float
    samples_ms: tuple[float, ...] = Field(default=(), repr=False)

    def __str__(self) -> str:
        low, high = format_time(self.low_ms), format_time(self.high_ms)
        return f"{format_time(self.median_ms)} (95%: {low} to {high})"


class KernelTime(Frozen):
    """The median launches and time, per call, of one kernel, copy or fill."""

    name: str
    launches: int
    total_ms: float

    def __str__(self) -> str:
        return f"{format_time(self.total_ms):>9}  {self.launches} x {self.name[:80]}"


class Measurement(Frozen):
    device: Estimate | None
    """From the call's first work on the GPU to its last. None if it did none."""
    host: Estimate
    """Until the call returned."""
    kernels: tuple[KernelTime, ...] = ()
    """In order of launch. Only the CUPTI clock sees them."""
    clock: Clock
    cache: Cache
    gated: bool
    """The whole call was queued before the GPU began it, so no launch gap is in `device`."""
    warnings: tuple[str, ...] = ()

    @property
    def latency(self) -> Estimate:
        """Device time, or host time for a call that has none."""
        return self.device or self.host

    @property
    def latency_ms(self) -> float:
        return self.latency.median_ms

    @property
    def device_ms(self) -> float | None:
        return self.device.median_ms if self.device else None

    @property
    def host_ms(self) -> float:
        return self.host.median_ms

    @property
    def limited_by(self) -> Literal["host", "device"]:
        """Which side sets the pace when the call is repeated in eager code."""
        return "device" if self.latency_ms > self.host_ms else "host"

    @property
    def method(self) -> str:
        gate = [] if self.clock == "host" else ["gated" if self.gated else "ungated"]
        return ", ".join([f"{self.clock} clock", *gate, f"{self.cache} cache"])

    def __str__(self) -> str:
        count = len(self.latency.samples_ms)
        lines = [
            f"device  {self.device or 'no GPU work'}",
            f"host    {self.host}",
            f"limited by the {self.limited_by}; {count} samples; {self.method}",
        ]
        lines += map(str, self.kernels)
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def without_details(measurement: Measurement) -> Measurement:
    """For a time that every result repeats, where samples and kernels would be half of the line."""
    sides = {"device": measurement.device, "host": measurement.host}
    bare = {
        side: estimate and estimate.model_copy(update={"samples_ms": ()})
        for side, estimate in sides.items()
    }
    return measurement.model_copy(update=bare | {"kernels": ()})


class Speedup(NamedTuple):
    """A ratio of two medians from different processes, with its 95% interval."""

    factor: float
    low: float
    high: float

    @classmethod
    def over(cls, baseline: Measurement, measurement: Measurement) -> "Speedup":
        old, new = (
            (m.latency_ms, m.latency.low_ms, m.latency.high_ms) for m in (baseline, measurement)
        )
        return cls.between(old, new)

    @classmethod
    def between(cls, old: tuple[float, float, float], new: tuple[float, float, float]) -> "Speedup":
        """Of two medians, each with the ends of its interval. Those and the spread between
        processes add up as independent errors.
        """
        (old_ms, old_low_ms, old_high_ms), (new_ms, new_low_ms, new_high_ms) = old, new
        factor = old_ms / new_ms

        def widening(*shares: float) -> float:
            return math.exp(math.hypot(_BETWEEN_PROCESSES, *map(math.log, shares)))

        down = widening(old_low_ms / old_ms, new_high_ms / new_ms)
        up = widening(old_high_ms / old_ms, new_low_ms / new_ms)
        return cls(factor, factor / down, factor * up)

    @property
    def differs(self) -> bool:
        """Whether it can be told from 1."""
        return not self.low <= 1 <= self.high

    def __str__(self) -> str:
        """With the wider side of the interval. A tilde marks one that can't be told from 1."""
        spread = max(self.high / self.factor - 1, 1 - self.low / self.factor, 0.01)
        shown = f"{spread:.0%}" if spread < 1 else ">99%"
        return f"{'' if self.differs else '~'}{self.factor:.2f}x +-{shown}"


def format_time(time_ms: float) -> str:
    for unit, size_ms in (("s", 1e3), ("ms", 1.0), ("us", 1e-3)):
        if time_ms >= size_ms:
            return f"{time_ms / size_ms:.{2 if time_ms < 100 * size_ms else 1}f} {unit}"
    return f"{time_ms * 1e6:.0f} ns"
