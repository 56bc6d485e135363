"""How far an output is from the expected one, under any rule."""

from dataclasses import dataclass

import torch

from kernelgauge.checking.rules import USUAL_SHARE, Rule, Scaled

EPSILON = 1e-8
"""Keeps a relative error finite, as in FlashInfer-Bench."""


@dataclass(frozen=True)
class Errors:
    """How far one call's output is from the expected one."""

    absolute: float = 0.0
    relative: float = 0.0
    element: float = 0.0
    """The largest error as a share of `|expected| + rms`; infinite for an inexact integer."""
    l2: float = 0.0
    unmatched: float = 0.0
    """The share of elements outside a Tolerance, or outside the usual limit."""
    objection: str | None = None
    """What a Tolerance rejects whatever the share."""

    def within(self, rule: Rule) -> bool:
        if isinstance(rule, Scaled):
            is_near = self.element <= rule.element and self.l2 <= rule.l2
            return is_near and 1 - self.unmatched >= USUAL_SHARE
        return self.objection is None and 1 - self.unmatched >= rule.matched_ratio


def largest(stacked: torch.Tensor) -> torch.Tensor:
    return stacked.reshape(len(stacked), -1).amax(1)
