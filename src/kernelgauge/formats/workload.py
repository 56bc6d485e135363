"""A Workload: sizes for a definition's variable axes, and where each input comes from."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, Tag, field_validator

from kernelgauge.errors import InputError
from kernelgauge.formats.base import Model, Text, by_type
from kernelgauge.formats.definition import Definition, call_bytes


class RandomInput(Model):
    type: Literal["random"] = "random"


class ScalarInput(Model):
    type: Literal["scalar"] = "scalar"
    value: int | float | bool

    @field_validator("value", mode="before")
    @classmethod
    def _is_a_number(cls, value: object) -> object:
        if value is None or isinstance(value, list | dict):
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


class Workload(Model):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, _Input] = {}
    """An input that is left out is random."""
    uuid: Text

    def model_post_init(self, context: Any, /) -> None:
        self.model_fields_set.add("inputs")  # FlashInfer-Bench requires the key


def check_fit(definition: Definition, workload: Workload) -> None:
    """Raise InputError unless the workload describes a call of this definition."""
    call_bytes(definition, workload.axes)
    for axis, size in definition.const_axes.items():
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
