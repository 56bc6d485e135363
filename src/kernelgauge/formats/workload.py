"""A Workload: sizes for a definition's variable axes, and where each input comes from."""

import contextlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, Tag, field_validator
from pydantic_core import from_json

from kernelgauge.errors import InputError
from kernelgauge.formats.base import Model, Text, by_type, unwritten, versioned
from kernelgauge.formats.definition import Definition, call_bytes, sizes_of
from kernelgauge.formats.dtypes import is_integer

_MOST_BYTES = 1 << 40
_RANGE_VERSION = 1


class RandomInput(Model):
    type: Literal["random"] = "random"
    custom: bool = unwritten(False)
    """It must come from the definition's own generator."""
    scale: float = unwritten(1.0, allow_inf_nan=False)
    offset: float = unwritten(0.0, allow_inf_nan=False)
    """Floats are multiplied by `scale`, and then `offset` is added."""


class ScalarInput(Model):
    type: Literal["scalar"] = "scalar"
    value: int | float | bool

    @field_validator("value", mode="before")
    @classmethod
    def _is_a_number(cls, value: object) -> object:
        with contextlib.suppress(ValueError):  # as text, 2.0 must not become the integer 2
            value = from_json(value) if isinstance(value, str) else value
        if value is None or isinstance(value, list | dict | str):
            raise ValueError('should be a number, true, false, "Infinity", "-Infinity" or "NaN"')
        return value


class SafetensorsInput(Model):
    type: Literal["safetensors"] = "safetensors"
    path: Text
    """Relative to the dataset's root, or absolute."""
    tensor_key: Text


def _infer_kind(descriptor: Mapping[str, Any]) -> str:
    if "value" in descriptor:
        return "scalar"
    return "safetensors" if "path" in descriptor or "tensor_key" in descriptor else "random"


_Input = Annotated[
    Annotated[RandomInput, Tag("random")]
    | Annotated[ScalarInput, Tag("scalar")]
    | Annotated[SafetensorsInput, Tag("safetensors")],
    by_type(_infer_kind, '"random", "scalar" or "safetensors"'),
]


class WorkloadTolerance(Model):
    """A workload's own limits, under SOL-ExecBench's rule."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    max_atol: float = Field(default=0.01, ge=0)
    max_rtol: float = Field(default=0.01, ge=0)
    required_matched_ratio: float = Field(default=0.99, gt=0, le=1)
    max_error_cap: float | None = Field(default=None, ge=0)
    allow_negative_inf: bool = False


class SizeRange(Model):
    """The sizes for which a solution counts as checked once it has passed all of its workloads."""

    version: Annotated[int, versioned(_RANGE_VERSION)] = _RANGE_VERSION
    name: Text
    """The same for all of its workloads, and another for any other set of them."""
    axes: dict[str, tuple[NonNegativeInt, NonNegativeInt]]
    """The lowest and the highest size of every variable axis, those that stay fixed included."""
    sizes: PositiveInt
    """How many workloads it has. Without that, a run that was cut short would look complete."""

    def holds(self, axes: Mapping[str, int]) -> bool:
        return all(low <= axes.get(axis, -1) <= high for axis, (low, high) in self.axes.items())

    def __str__(self) -> str:
        spans = {axis: dict.fromkeys(map(str, edges)) for axis, edges in self.axes.items()}
        return " ".join(f"{axis}={':'.join(edges)}" for axis, edges in spans.items())


class Workload(Model):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, _Input] = {}
    """An input that is left out is random."""
    uuid: Text
    tolerance: WorkloadTolerance | None = unwritten(None)
    range: SizeRange | None = unwritten(None)
    """The range that `run --range` made it for."""

    def model_post_init(self, context: Any, /) -> None:
        self.model_fields_set.add("inputs")  # FlashInfer-Bench requires the key


def is_of_a_range(workload: Workload) -> bool:
    """Whether `run --range` made it, to be checked or only to find where the winner changes."""
    return re.match(r"range-[0-9a-f]{8}/", workload.uuid) is not None


def axes_label(axes: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in axes.items())


def case_label(workload: Workload) -> str | None:
    """The keywords of a reference file's case, which its uuid lists."""
    if re.match(r"\w+=", workload.uuid):
        return re.sub(r",(?=\w+=|#)", " ", workload.uuid)
    return None


def check_fit(definition: Definition, workload: Workload) -> None:
    """Raise InputError unless the workload describes a call of this definition."""
    if call_bytes(definition, workload.axes) > _MOST_BYTES:
        raise InputError("axes: one call's tensors take more than the limit of 1 TiB; lower them")
    for axis, size in sizes_of(definition, workload.axes).items():
        if workload.axes.get(axis, size) != size:
            raise InputError(f'axes.{axis}: "{definition.name}" fixes it at {size}; drop it here')
    for name, source in workload.inputs.items():
        if name not in definition.inputs:
            raise InputError(
                f'inputs.{name}: "{definition.name}" has no such input; '
                f"name one of {', '.join(definition.inputs)}"
            )
        if isinstance(source, ScalarInput) and definition.inputs[name].shape:
            raise InputError(f'inputs.{name}: is a tensor; make it "random" or "safetensors"')
        is_whole = not isinstance(source, ScalarInput) or source.value % 1 == 0
        if not is_whole and is_integer(definition.inputs[name].dtype):
            raise InputError(f"inputs.{name}: is an integer; give it a whole value")
        if getattr(source, "custom", False) and not definition.custom_inputs_entrypoint:
            raise InputError(
                f'inputs.{name}: is custom; give "{definition.name}" a custom_inputs_entrypoint'
            )
