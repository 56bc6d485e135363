"""What every rule provides, the errors that it measures, and which rule judges an output."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgauge.formats import Definition, DType, Settings
from kernelgauge.formats.record import Precision
from kernelgauge.supported import RULES

UNIT_ROUNDOFF = {
    DType.FLOAT64: 2.0**-53,
    DType.FLOAT32: 2.0**-24,
    DType.FLOAT16: 2.0**-11,
    DType.BFLOAT16: 2.0**-8,
}
_ACCEPTED_ROUNDOFF = {
    None: 0.0,
    "tf32": 2.0**-11,
    "fp16": 2.0**-11,
    "bf16": 2.0**-8,
    "fp8": 2.0**-8,
}

EPSILON = 1e-8
"""Keeps a relative error finite, as in FlashInfer-Bench."""
SMALL_CHANGE = 0.1
"""An output that is nearer than this to an input, in L2, is judged by its change."""
LEAST_STEP = 2.0**-18
"""Right float32 kernels differ by this much, relatively, on the way into a rounding or a choice."""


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

    def within(self, rule: "Rule") -> bool:
        return rule.accepts(self)


class Rule(ABC):
    """Limits on one output. Tensors come stacked, a call per row."""

    rtol = 0.0
    """A relative error that it accepts, and so hard inputs must accept too."""

    @classmethod
    @abstractmethod
    def for_task(
        cls, definition: Definition, settings: Settings, dtype: DType, may_use_tf32: bool
    ) -> "Rule": ...

    @abstractmethod
    def errors(self, found: Tensor, expected: Tensor, least_rms: float) -> list[Errors]: ...

    def errors_at_once(
        self, found: Sequence[Tensor], expected: Sequence[Tensor], least_rms: float
    ) -> list[Errors | None]:
        """A fast path for tensors that are not stacked. None for each call that needs `errors`."""
        return [None] * len(found)

    @abstractmethod
    def excess(self, found: Tensor, expected: Tensor, least_rms: float = 0.0) -> Tensor:
        """Each element's error as a multiple of its limit, so that above 1 is wrong."""

    @abstractmethod
    def accepts(self, errors: Errors) -> bool: ...

    @abstractmethod
    def notes(self, errors: Errors, dtype: torch.dtype, wrong: int) -> list[str]:
        """What a rejection says after the worst element, of `wrong` that are over the limit."""

    def figures(self) -> tuple[str, ...]:
        """What a result stores in `correctness.extra`."""
        return ("matched_ratio",)


def rule_for(
    definition: Definition, settings: Settings, dtype: DType, may_use_tf32: bool = False
) -> Rule:
    """The rule for this definition's outputs of one type."""
    kind: type[Rule] = pkgutil.resolve_name(RULES[settings.rule])
    return kind.for_task(definition, settings, dtype, may_use_tf32)


def roundoff_of(dtypes: Iterable[DType], precision: Precision | None) -> float:
    """The unit roundoff of a task whose tensors have these types."""
    return max([_ACCEPTED_ROUNDOFF[precision], *(UNIT_ROUNDOFF.get(d, 0.0) for d in dtypes)])


def task_roundoff(definition: Definition, settings: Settings) -> float:
    specs = (definition.inputs | definition.outputs).values()
    return roundoff_of([s.dtype for s in specs if s.shape is not None], settings.precision)


def largest(stacked: Tensor) -> Tensor:
    return stacked.reshape(len(stacked), -1).amax(1)
