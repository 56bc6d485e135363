"""Proves by experiment how many of the counted bytes a kernel can't do without.

A count can be too high, as for an input that is multiplied by zero. So before a time is called
impossible, random sectors of the inputs are changed, one at a time, to see the result change.

The floor below which a time is implausible takes these bytes, for the least work among up to eight
calls. It takes the memory bus's rate, and leaves out one L2 of writes and, with a warm cache, one
of reads. A time that is too short only for the counted bytes makes the limit unknown instead.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgauge.checking.dataflow import tensors_in
from kernelgauge.checking.layout import bytes_of
from kernelgauge.limits.counting import Work, copies_of
from kernelgauge.limits.needed_elements import SECTOR_BYTES

_PROBES = 96
_BUDGET_S = 2.0
_DOUBT = 1e-3
"""The chance that fewer bytes matter than are reported."""


def bytes_that_matter(
    reference: Callable[..., Any],
    arguments: Sequence[Any],
    others: Sequence[Any],
    work: Work,
    in_place: Sequence[int] = (),
) -> float:
    """At least this many of the bytes read change the result.

    New values come from `others`, the arguments of another call, so they are valid ones. Inputs
    that are the same in both prove nothing, and neither do integers, which may be indices.
    """
    probed = [
        at
        for at, size in work.reads.items()
        if size and arguments[at].is_floating_point() and not _same([arguments[at]], [others[at]])
    ]
    if not probed:
        return 0

    def outcome(at: int, part: slice) -> list[torch.Tensor]:
        copies = copies_of(arguments)
        new, sector = bytes_of(others[at])[part], bytes_of(copies[at])[part]
        sector.copy_(new)
        returned = list(tensors_in(reference(*copies)))
        # Bytes that stay in place, or are returned as a view, need not be read.
        if torch.equal(sector, new):
            sector.copy_(bytes_of(arguments[at])[part])
        return returned + [copies[place] for place in in_place]

    usual = outcome(probed[0], slice(0))
    if not _same(usual, outcome(probed[0], slice(0))):
        return 0
    chooser, deadline = random.Random(0), time.monotonic() + _BUDGET_S
    sizes = [work.reads[at] for at in probed]
    masks = {at: work.buffers[at].needed_sectors() for at in probed}
    places = {at: mask.nonzero() for at, mask in masks.items() if mask is not None}
    hits = []
    for at in chooser.choices(probed, sizes, k=_PROBES):
        sector = chooser.randrange(-(-work.reads[at] // SECTOR_BYTES))
        start = SECTOR_BYTES * (int(places[at][sector]) if at in places else sector)
        hits.append(not _same(usual, outcome(at, slice(start, start + SECTOR_BYTES))))
        if time.monotonic() > deadline:
            break
    return sum(sizes) * least_share(sum(hits), len(hits))


def least_share(hits: int, trials: int) -> float:
    """The lower end of Clopper and Pearson's interval, to the percent below."""
    for percent in range(99, 0, -1):
        p = percent / 100
        tail = sum(
            math.comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in range(hits, trials + 1)
        )
        if tail <= _DOUBT:
            return p
    return 0


def _same(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return all(map(_same_values, first, second))


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """The sign of a zero makes no difference, and a NaN equals a NaN."""
    if first.itemsize == 1:  # few operators take the narrow floats
        first, second = first.view(torch.uint8), second.view(torch.uint8)
    return bool(((first == second) | ((first != first) & (second != second))).all())
