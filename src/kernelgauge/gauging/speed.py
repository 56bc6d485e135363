"""Faster, slower or can't tell, for two timings from different runs. Pure functions.

Unlike rivals in one process, these were not interleaved. A sample's interval says nothing of what
differs between runs, such as addresses and the machine's load, so a margin stands for that.
"""

from typing import NamedTuple

from kernelgauge.formats import Estimate, Measurement
from kernelgauge.gauging.records import Speed, Timing


class Margin(NamedTuple):
    share: float
    least_ms: float


_DEVICE = Margin(0.03, 0.0002)
_HOST = Margin(0.08, 0.0001)
_LAUNCHES = Margin(0.15, 0.002)


class Pace(NamedTuple):
    speed: Speed
    ratio: float | None = None
    reason: str | None = None


def pace(old: Timing, new: Timing) -> Pace:
    """A GPU call is slower if its device time is, or else the side that limits it in eager code."""
    was, now = old.measurement, new.measurement
    if old.hardware != new.hardware:
        return Pace("can't tell", reason=f"the baseline ran on another machine: {old.hardware}")
    drift = (new.yardstick_ms or 1) / (old.yardstick_ms or 1)
    if was.device is None and now.device is None:
        return _judged(was.host, now.host, _HOST, drift)
    if was.device and now.device and (was.clock, was.cache) != (now.clock, now.cache):
        return Pace("can't tell", reason=f"the baseline was timed otherwise: {was.method}")
    if was.device and now.device and was.gated and now.gated:
        found = _judged(was.device, now.device, _DEVICE, 1)
    elif was.device and now.device:  # launch gaps make it as noisy as the host
        found = _judged(was.device, now.device, _LAUNCHES, drift)
    else:
        return _judged(_limit(was), _limit(now), _LAUNCHES, drift)
    if "host" in (was.limited_by, now.limited_by):
        eager = _judged(_limit(was), _limit(now), _LAUNCHES, drift)
        if eager.speed == "slower" != found.speed or eager.speed != found.speed == "can't tell":
            return eager._replace(reason="on the host")
    return found


def _limit(measurement: Measurement) -> Estimate:
    return measurement.latency if measurement.limited_by == "device" else measurement.host


def _judged(was: Estimate, now: Estimate, margin: Margin, drift: float) -> Pace:
    """`drift` is how much slower the host was. It can explain a difference, but never make one."""
    ratio = now.median_ms / max(was.median_ms, 1e-9)
    if _exceeds(now.low_ms / max(1, drift), was.high_ms, margin):
        return Pace("slower", ratio)
    if _exceeds(was.low_ms * min(1, drift), now.high_ms, margin):
        return Pace("faster", ratio)
    return Pace("can't tell", ratio)


def _exceeds(more_ms: float, less_ms: float, margin: Margin) -> bool:
    return more_ms - less_ms > max(margin.share * less_ms, margin.least_ms)
