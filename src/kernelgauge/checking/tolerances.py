"""The comparisons of FlashInfer-Bench, SOL-ExecBench and KernelBench, as each makes them."""

import math

import torch

from kernelgauge.checking.deviation import EPSILON, Errors, largest
from kernelgauge.checking.rules import Tolerance

ONLY_ZEROS = "an output of zeros only"


def tolerance_errors(found: torch.Tensor, expected: torch.Tensor, rule: Tolerance) -> list[Errors]:
    got, wanted = (t.reshape(len(t), -1) for t in _as_floats(found, expected, rule))
    gaps = (got - wanted).abs().masked_fill(got == wanted, 0)
    sizes = wanted.abs().clamp(min=rule.atol) if rule.name == "sol" else wanted.abs() + EPSILON
    objections = {}
    if rule.name != "kernelbench":
        objections["NaN and infinity"] = ~got.isfinite().all(1)
    if rule.name == "sol":
        objections["NaN and infinity"] |= ~wanted.isfinite().all(1)
        objections[ONLY_ZEROS] = ~got.any(1) & wanted.any(1)
    if rule.cap is not None:
        objections[f"an error above its cap of {rule.cap:g}"] = largest(gaps) > rule.cap
    columns = [largest(gaps), largest(gaps / sizes), _outside(got, wanted, rule).sum(1)]
    rows = torch.stack([c.double() for c in (*columns, *objections.values())], dim=1).tolist()
    return [
        Errors(
            absolute,
            relative,
            unmatched=outside / got.shape[1],
            objection=next((text for text, on in zip(objections, flags, strict=True) if on), None),
        )
        for absolute, relative, outside, *flags in rows
    ]


def tolerance_excess(found: torch.Tensor, expected: torch.Tensor, rule: Tolerance) -> torch.Tensor:
    """Zero for an element that matches, and else above 1 and rising with its error."""
    got, wanted = _as_floats(found, expected, rule)
    wrong = _outside(got, wanted, rule)
    if rule.name != "kernelbench":
        wrong |= ~got.isfinite()
    return (2 + (got - wanted).abs().nan_to_num(math.inf, math.inf)).where(wrong, 0)


def _as_floats(
    found: torch.Tensor, expected: torch.Tensor, rule: Tolerance
) -> tuple[torch.Tensor, torch.Tensor]:
    got, wanted = found.float(), expected.float()
    if not rule.allow_negative_inf:
        return got, wanted
    shared = got.isneginf() & wanted.isneginf()
    return got.masked_fill(shared, 0), wanted.masked_fill(shared, 0)


def _outside(got: torch.Tensor, wanted: torch.Tensor, rule: Tolerance) -> torch.Tensor:
    if rule.name == "kernelbench":  # its allclose takes the candidate second
        return ~torch.isclose(wanted, got, rtol=rule.rtol, atol=rule.atol)
    gaps = (got - wanted).abs()
    if rule.name == "sol":
        return ~(gaps <= rule.atol + rule.rtol * wanted.abs())
    return (gaps > rule.atol) & (gaps / (wanted.abs() + EPSILON) > rule.rtol)
