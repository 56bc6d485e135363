"""Faster, slower or can't tell, for two timings from different runs. Pure functions.

Unlike rivals in one process, these were not interleaved. A sample's interval says nothing of what
differs between runs, such as addresses and the machine's load, so a margin stands for that.
"""

from typing import NamedTuple

from kernelgauge.formats import Estimate, Measurement
from kernelgauge.gauging.records import Timing
from kernelgauge.timing.comparing import Verdict as Speed


class Margin(NamedTuple):
    share: float
    least_ms: float


_DEVICE = Margin(0.03, 0.0003)  # a kernel of 1 us has been seen to move by 0.22 us between runs
_HOST = Margin(0.08, 0.0001)
_LAUNCHES = Margin(0.15, 0.002)
# A busy neighbour slows other code by more than it slows the yardstick.
_DRIFT_EXPONENT = 1.5


class Pace(NamedTuple):
    speed: Speed
    ratio: float | None = None
    reason: str | None = None


def pace(old: Timing, new: Timing) -> Pace:
    """The host's own change of pace can explain a difference, but never makes one."""
    found = plain_pace(old, new)
    excused = plain_pace(old, new, drift(old, new) ** _DRIFT_EXPONENT)
    if excused.speed == "can't tell" and found.speed != "can't tell":
        reason = f"the host itself ran {abs(drift(old, new) - 1):.0%} {found.speed}"
        return found._replace(speed="can't tell", reason=reason)
    return excused


def drift(old: Timing, new: Timing) -> float:
    """How much slower the host ran the yardstick."""
    return new.yardstick_ms / old.yardstick_ms if new.yardstick_ms and old.yardstick_ms else 1


def plain_pace(old: Timing, new: Timing, excuse: float = 1) -> Pace:
    """A GPU call is slower if its device time is, or else the side that limits it in eager code."""
    was, now = old.measurement, new.measurement
    if old.hardware != new.hardware and bool(was.device) == bool(now.device):
        return Pace("can't tell", reason=f"the baseline ran on another machine: {old.hardware}")
    if was.device and now.device and (was.clock, was.cache) != (now.clock, now.cache):
        return Pace("can't tell", reason=f"the baseline was timed otherwise: {was.method}")
    margin = _LAUNCHES if was.device or now.device else _HOST
    margin = margin._replace(share=margin.share + old.unrest)
    eager = _judged(_limit(was), _limit(now), margin, excuse)
    if not (was.device and now.device):
        return eager
    if was.gated and now.gated:
        found = _judged(was.device, now.device, _DEVICE, 1)
    else:  # launch gaps make it as noisy as the host
        found = _judged(was.device, now.device, margin, excuse)
    overrules = eager.speed != found.speed and (
        eager.speed == "slower" or found.speed == "can't tell"
    )
    if overrules and "host" in (was.limited_by, now.limited_by):
        return eager._replace(reason="on the host")
    return found


def _limit(measurement: Measurement) -> Estimate:
    return measurement.latency if measurement.limited_by == "device" else measurement.host


def _judged(was: Estimate, now: Estimate, margin: Margin, excuse: float) -> Pace:
    ratio = now.median_ms / max(was.median_ms, 1e-9)
    if _exceeds(now.low_ms / max(1, excuse), was.high_ms, margin):
        return Pace("slower", ratio)
    if _exceeds(was.low_ms * min(1, excuse), now.high_ms, margin):
        return Pace("faster", ratio)
    return Pace("can't tell", ratio)


def _exceeds(more_ms: float, less_ms: float, margin: Margin) -> bool:
    return more_ms - less_ms > max(margin.share * less_ms, margin.least_ms)
