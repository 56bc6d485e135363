"""Medians, their intervals, and the rules for warming up and stopping. Pure functions."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist, median

TIGHT = 0.01
"""Sampling stops when the median's interval is within this share of it on both sides."""

_TICK_NS = 40  # a GPU's timer moves in steps of 32 ns, so no interval gets narrower
_BLOCK = 4
_SETTLED = 0.05


def median_interval(values: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """Two of the values that enclose the true median, whatever the distribution.

    Too few values for that confidence (under 6 for 95%) give their whole range.
    """
    ordered = sorted(values)
    rank = _rank(len(ordered), confidence)
    return ordered[rank], ordered[-1 - rank]


@functools.lru_cache(maxsize=1024)
def _rank(count: int, confidence: float) -> int:
    """The largest k for which at most k of `count` coins are heads no oftener than one tail."""
    tail = (1 - confidence) / 2
    if count > 500:
        return math.floor((count - 1 + NormalDist().inv_cdf(tail) * math.sqrt(count)) / 2)
    ways = 0
    for rank in range(count):
        ways += math.comb(count, rank)
        if ways > tail * 2**count:
            return max(0, rank - 1)
    return 0


def is_tight(times_ns: Sequence[float]) -> bool:
    low, high = median_interval(times_ns)
    middle = median(times_ns)
    return max(high - middle, middle - low) <= max(TIGHT * middle, _TICK_NS)


def warm_up_length(values: Sequence[float]) -> int:
    """How many leading values were still slower than the later ones; at most half."""
    half = len(values) // 2
    if half < _BLOCK:
        return 0
    settled = median(values[half:]) * (1 + _SETTLED)
    start = 0
    while start + _BLOCK <= half and min(values[start : start + _BLOCK]) > settled:
        start += _BLOCK
    return start
