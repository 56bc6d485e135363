"""The comparisons of FlashInfer-Bench, SOL-ExecBench and KernelBench, as each makes them."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor

from kernelgauge.checking.rules import EPSILON, UNIT_ROUNDOFF, Errors, Rule, largest, task_roundoff
from kernelgauge.formats import Definition, DType, Settings
from kernelgauge.formats.definition import family

ONLY_ZEROS = "an output of zeros only"
_NON_FINITE = "NaN and infinity"


@dataclass(frozen=True)
class Tolerance(Rule):
    """A share of the elements must be within `atol` and `rtol`."""

    name: str
    atol: float = 1e-2
    rtol: float = 1e-2
    matched_ratio: float = 1.0
    cap: float | None = None
    """The largest absolute error of any element."""
    allow_negative_inf: bool = False
    rejects_non_finite: ClassVar[bool] = True

    @abstractmethod
    def outside(self, got: Tensor, wanted: Tensor) -> Tensor:
        """Which elements do not match."""

    @classmethod
    def defaults(cls, definition: Definition, settings: Settings) -> dict[str, Any]:
        """The fields that differ for this task, unless the settings give them."""
        return {}

    def objections(self, got: Tensor, wanted: Tensor) -> dict[str, Tensor]:
        """For each fault that is rejected whatever the share, which calls have it."""
        return {_NON_FINITE: ~got.isfinite().all(1)} if self.rejects_non_finite else {}

    def sizes(self, wanted: Tensor) -> Tensor:
        """What the reported relative error is relative to."""
        return wanted.abs() + EPSILON

    @classmethod
    def for_task(
        cls, definition: Definition, settings: Settings, dtype: DType, may_use_tf32: bool
    ) -> "Tolerance":
        given = {"atol": settings.atol, "rtol": settings.rtol, "cap": settings.max_error_cap}
        given["matched_ratio"] = settings.required_matched_ratio or None
        limits = cls.defaults(definition, settings)
        limits |= {name: value for name, value in given.items() if value is not None}
        return cls(settings.rule, allow_negative_inf=settings.allow_negative_inf, **limits)

    def errors(self, found: Tensor, expected: Tensor, least_rms: float) -> list[Errors]:
        got, wanted = (t.reshape(len(t), -1) for t in self._as_floats(found, expected))
        gaps = (got - wanted).abs().masked_fill(got == wanted, 0)
        objections, counted = (
            self.objections(got, wanted),
            torch.full_like(got[:, 0], got.shape[1], dtype=torch.int64),
        )
        if self.allow_negative_inf:  # those that both have are neither matches nor zeros
            shared = (
                (found.float().isneginf() & expected.float().isneginf()).reshape(got.shape).sum(1)
            )
            counted = (counted - shared).clamp(min=1)
            if ONLY_ZEROS in objections:
                objections[ONLY_ZEROS] &= shared == 0
        if self.cap is not None:
            objections[f"an error above its cap of {self.cap:g}"] = largest(gaps) > self.cap
        misses = self.outside(got, wanted).sum(1).double() / counted
        columns = largest(gaps), largest(gaps / self.sizes(wanted)), misses
        rows = torch.stack([c.double() for c in (*columns, *objections.values())], dim=1).tolist()
        return [
            Errors(
                absolute,
                relative,
                unmatched=outside,
                objection=next(compress(objections, flags), None),
            )
            for absolute, relative, outside, *flags in rows
        ]

    def excess(self, found: Tensor, expected: Tensor, least_rms: float = 0.0) -> Tensor:
        """Zero for an element that matches, and else above 1 and rising with its error."""
        got, wanted = self._as_floats(found, expected)
        wrong = self.outside(got, wanted)
        if self.rejects_non_finite:
            wrong |= ~got.isfinite() | ~wanted.isfinite()
        return (2 + (got - wanted).abs().nan_to_num(math.inf, math.inf)).where(wrong, 0)

    def accepts(self, errors: Errors) -> bool:
        return errors.objection is None and 1 - errors.unmatched >= self.matched_ratio

    def notes(self, errors: Errors, dtype: torch.dtype, wrong: int) -> list[str]:
        if errors.objection:
            return [f"the {self.name} rule rejects {errors.objection}"]
        ratio = f", {self.matched_ratio:.1%} must match" if self.matched_ratio < 1 else ""
        return [f"{self.name} rule, atol {self.atol:g}, rtol {self.rtol:g}{ratio}"]

    def _as_floats(self, found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
        got, wanted = found.float(), expected.float()
        if not self.allow_negative_inf:
            return got, wanted
        shared = got.isneginf() & wanted.isneginf()
        return got.masked_fill(shared, 0), wanted.masked_fill(shared, 0)


class FlashInfer(Tolerance):
    @classmethod
    def defaults(cls, definition: Definition, settings: Settings) -> dict[str, Any]:
        is_moe = definition.op_type == "moe" or family(definition) == "fp8_moe"
        return {"matched_ratio": 0.95} if is_moe else {}

    def outside(self, got: Tensor, wanted: Tensor) -> Tensor:
        gaps = (got - wanted).abs()
        return (gaps > self.atol) & (gaps / self.sizes(wanted) > self.rtol)


@dataclass(frozen=True)
class Sol(Tolerance):
    matched_ratio: float = 0.99

    def outside(self, got: Tensor, wanted: Tensor) -> Tensor:
        return ~((got - wanted).abs() <= self.atol + self.rtol * wanted.abs())

    def objections(self, got: Tensor, wanted: Tensor) -> dict[str, Tensor]:
        non_finite = ~got.isfinite().all(1) | ~wanted.isfinite().all(1)
        return {_NON_FINITE: non_finite, ONLY_ZEROS: ~got.any(1) & wanted.any(1)}

    def sizes(self, wanted: Tensor) -> Tensor:
        return wanted.abs().clamp(min=self.atol)


class KernelBench(Tolerance):
    rejects_non_finite = False

    @classmethod
    def defaults(cls, definition: Definition, settings: Settings) -> dict[str, Any]:
        is_wide = task_roundoff(definition, settings) <= UNIT_ROUNDOFF[DType.FLOAT32]
        return {"atol": 1e-4, "rtol": 1e-4} if is_wide else {}

    def outside(self, got: Tensor, wanted: Tensor) -> Tensor:
        # KernelBench passes the candidate second, so rtol scales with the candidate.
        return ~torch.isclose(wanted, got, rtol=self.rtol, atol=self.atol)
