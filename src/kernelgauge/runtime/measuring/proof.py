"""Whether a program is faster with kernels, and gives the same outputs. It only reads logs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy

from kernelgauge.formats.measurement import Speedup
from kernelgauge.runtime.measuring.log import Log, typical_times

Verdict = Literal["faster", "slower", "can't tell"]

_SMALLEST_CHANGE = 1.01
_ABOVE_NOISE = 4
_STUDENT = (63.657, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.250, 3.169)
"""Student's t for a two-sided 99% interval, by degrees of freedom from 1."""


class Difference(NamedTuple):
    size: float
    """The norm of the difference over that of the output. Infinite if they can't be subtracted."""
    where: str


@dataclass
class Run:
    log: Log
    difference: Difference | None
    """From the first run without kernels. None if no output could be compared."""


def speedup_of(before_ms: Sequence[float], after_ms: Sequence[float]) -> Speedup:
    """From pairs of runs that took turns, so that a machine's drift cancels."""
    ratios = [math.log(old / new) for old, new in zip(before_ms, after_ms, strict=True)]
    freedom = len(ratios) - 1
    # Beyond the table, the first terms of its expansion around the normal quantile.
    student = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else 2.576 + 6 / freedom
    mean, margin = statistics.fmean(ratios), student * statistics.stdev(ratios) / len(ratios) ** 0.5
    return Speedup(*(math.exp(mean + side) for side in (0, -margin, margin)))


def verdict_of(speedup: Speedup) -> Verdict:
    if speedup.low > 1 and speedup.factor > _SMALLEST_CHANGE:
        return "faster"
    return "slower" if speedup.high < 1 and speedup.factor < 1 / _SMALLEST_CHANGE else "can't tell"


def step_times(logs: Sequence[Log]) -> list[float]:
    """Each run's time for an average step of the first run. Empty if they have none in common."""
    tables = [typical_times(log.steps) for log in logs]
    counts = {k: count for k, (count, _) in tables[0].items() if all(k in t for t in tables)}
    total = sum(counts.values())
    return [sum(n * table[k][1] for k, n in counts.items()) / total for table in tables if total]


def difference(one: tuple[Log, Path], other: tuple[Log, Path]) -> Difference | None:
    """The largest, up to the first step that got other tokens: a near tie can send greedy decoding
    down another path, and what follows then has no reason to agree.
    """
    found = []
    for index, (old, new) in enumerate(zip(one[0].steps, other[0].steps, strict=False)):
        if old.tokens != new.tokens or old.kind != new.kind:
            break
        if old.outputs is None or new.outputs is None:
            continue
        place = f"of step {index + 1} ({old.kind})"
        if old.outputs != new.outputs:
            return Difference(math.inf, f"the outputs {place}")
        with numpy.load(one[1] / f"{index}.npz") as a, numpy.load(other[1] / f"{index}.npz") as b:
            for name, key in zip(old.outputs, a.files, strict=True):
                found.append(Difference(_distance(a[key], b[key]), f"{name} {place}"))
    return max(found, key=lambda each: each.size, default=None)


def _distance(old: numpy.ndarray, new: numpy.ndarray) -> float:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return math.inf
    if old.dtype.kind not in "fc":
        return 0 if numpy.array_equal(old, new) else math.inf
    # A mask's huge values would hide any error in the rest, so they count as infinities do.
    plain = numpy.abs(old) < 1e30
    if not numpy.allclose(old[~plain], new[~plain], equal_nan=True):
        return math.inf
    wide = numpy.result_type(old.dtype, numpy.float64)
    scale = float(numpy.linalg.norm(old[plain].astype(wide)))
    error = float(numpy.linalg.norm(new[plain].astype(wide) - old[plain]))
    return 0 if error == 0 else error / scale if scale and math.isfinite(error) else math.inf


@dataclass(frozen=True)
class Proof:
    """Of one set of kernels."""

    outputs_agree: bool | None
    """None if the program has no outputs that repeat, or a kernel ran in no step."""
    difference: Difference | None
    tolerance: float
    speedup: Speedup | None = None
    times_ms: tuple[float, float] | None = None
    """Of a step, without the kernels and with them."""
    outside_steps: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.speedup) if self.speedup else "can't tell"


def proof_of(plain: Sequence[Run], applied: Sequence[Run], tolerance: float | None) -> Proof:
    """Wrong outputs get no speedup."""
    limit = max(run.log.tolerance for run in applied) if tolerance is None else tolerance
    noise = max((run.difference.size for run in plain if run.difference), default=0)
    worst = max((run.difference for run in applied if run.difference), default=None)
    agree: bool | None = None
    outside = (*sorted({name for run in applied for name in run.log.outside_steps}),)
    if worst and worst.size <= limit:
        agree = None if outside else True
    elif worst and (noise <= limit / _ABOVE_NOISE or worst.size > _ABOVE_NOISE * noise):
        return Proof(False, worst, limit)
    times = step_times([run.log for run in (*plain[: len(applied)], *applied)])
    before, after = times[: len(applied)], times[len(applied) :]
    if len(after) < 2:
        return Proof(agree, worst, limit, outside_steps=outside)
    means = statistics.geometric_mean(before), statistics.geometric_mean(after)
    return Proof(agree, worst, limit, speedup_of(before, after), means, outside)
