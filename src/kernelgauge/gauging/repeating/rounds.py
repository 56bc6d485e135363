"""Measures a call in several rounds and keeps the quickest: a busy machine only ever adds time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from kernelgauge.formats import Measurement
from kernelgauge.gauging.comparing.speed import drift, plain_pace
from kernelgauge.gauging.records import Timing
from kernelgauge.timing.driver import hardware_name
from kernelgauge.timing.measuring import Method, measure_call
from kernelgauge.timing.sampling import Call

_ROUNDS, _ROUNDS_WHEN_BUSY = 3, 6
_PAUSES_S = (0.02, 0.05, 0.1, 0.2, 0.2, 0.4)
_LONGEST_SECOND_LOOKS_S = 5
_BUSY = 1.25


class Round(NamedTuple):
    timing: Timing
    measurement: Measurement
    """With its samples."""

    @property
    def eager_ms(self) -> float:
        return max(self.measurement.latency_ms, self.measurement.host_ms, 1e-9)


@dataclass
class _Host:
    quickest_yardstick_ms: float = math.inf

    def load_during(self, found: Round) -> float:
        """How much slower than at its best the host ran, if that matters to the call."""
        yardstick_ms = found.timing.yardstick_ms or math.inf
        self.quickest_yardstick_ms = min(self.quickest_yardstick_ms, yardstick_ms)
        matters = found.measurement.limited_by == "host"
        return yardstick_ms / self.quickest_yardstick_ms if matters else 1


_host = _Host()


def best_round(call: Call, gpu: int | None, method: Method, baseline: Timing | None) -> Round:
    method = replace(method, clock="auto") if gpu is None else method
    deadline = time.monotonic() + 2 * _ROUNDS_WHEN_BUSY * method.max_seconds
    found = [_round(call, gpu, method)]
    while time.monotonic() < deadline:
        if len(found) >= (_ROUNDS_WHEN_BUSY if _host.load_during(found[0]) > _BUSY else _ROUNDS):
            break
        found = sorted([*found, _round(call, gpu, method)], key=lambda each: each.eager_ms)
    best, load = found[0], _host.load_during(found[0])
    disagreement = found[:2][-1].eager_ms / best.eager_ms - 1
    best.timing.unrest = max(disagreement, (load - 1) / 2 if load > _BUSY else 0)
    if baseline is None:
        return best
    return _after_second_looks(best, baseline, lambda: _round(call, gpu, method))


def _after_second_looks(best: Round, baseline: Timing, another: Callable[[], Round]) -> Round:
    """A call that looks slower gets more chances, and a busy host some time to calm down."""
    deadline = time.monotonic() + _LONGEST_SECOND_LOOKS_S
    for pause_s in _PAUSES_S:
        if plain_pace(baseline, best.timing).speed != "slower" or time.monotonic() > deadline:
            break
        is_busy = max(drift(baseline, best.timing), _host.load_during(best)) > _BUSY
        time.sleep(pause_s if is_busy else _PAUSES_S[0])
        again = another()
        if plain_pace(baseline, again.timing).speed != "slower" or again.eager_ms < best.eager_ms:
            best = again
    return best


def _round(call: Call, gpu: int | None, method: Method) -> Round:
    yardsticks_ns: list[int] = []

    def reset() -> None:
        _yardstick_ns()  # the call has pushed it out of the caches
        yardsticks_ns.append(_yardstick_ns())
        call.reset()

    fresh = replace(call, gating=replace(call.gating), reset=reset)
    measurement = measure_call(fresh, gpu, method)
    return Round(timing_of(measurement, gpu, median(yardsticks_ns) / 1e6), measurement)


def _yardstick_ns() -> int:
    started_ns = time.perf_counter_ns()
    sum(number * number for number in range(100))
    return time.perf_counter_ns() - started_ns


def timing_of(measurement: Measurement, gpu: int | None, yardstick_ms: float | None) -> Timing:
    estimates = {"device": measurement.device, "host": measurement.host}
    bare = {k: v.model_copy(update={"samples_ms": ()}) for k, v in estimates.items() if v}
    return Timing(
        measurement=measurement.model_copy(update=bare),
        samples=len(measurement.latency.samples_ms),
        hardware=hardware_name(gpu if measurement.device else None),
        yardstick_ms=yardstick_ms,
    )
