"""A Definition: an operator's axes, tensors and reference implementation."""

import ast
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import NonNegativeInt, Tag, field_validator, model_validator

from kernelgauge.errors import InputError
from kernelgauge.formats.base import Model, Text, Texts, by_type, digest
from kernelgauge.formats.dtypes import ITEM_BYTES, DType, torch_dtype

if TYPE_CHECKING:
    import torch


class AxisConst(Model):
    type: Literal["const"] = "const"
    value: NonNegativeInt
    description: str | None = None


class AxisVar(Model):
    type: Literal["var"] = "var"
    description: str | None = None


_Axis = Annotated[
    Annotated[AxisConst, Tag("const")] | Annotated[AxisVar, Tag("var")],
    by_type(lambda axis: "const" if "value" in axis else "var", '"const" or "var"'),
]


class TensorSpec(Model):
    """An input or output. `shape` lists axis names; `None` makes it a Python scalar."""

    shape: list[Text] | None
    dtype: DType
    description: str | None = None
    in_place: bool = False
    """This input is updated by the call, and is compared like an output."""
    constant: bool = False
    """This input keeps its values from call to call, so a solution may repack it once."""


class Definition(Model):
    """The order of `inputs` and `outputs` is the order of a call's arguments."""

    name: Text
    op_type: Text
    axes: dict[Text, _Axis]
    inputs: dict[Text, TensorSpec]
    outputs: dict[Text, TensorSpec]
    reference: Text
    tags: Texts = []
    description: str | None = None
    constraints: Texts = []
    custom_inputs_entrypoint: str | None = None
    """A function in `reference` that takes `(axes, device)` and returns the inputs by name."""

    @field_validator("reference")
    @classmethod
    def _defines_run(cls, source: str) -> str:
        body = _parse(source, "exec").body
        if not any(isinstance(node, ast.FunctionDef) and node.name == "run" for node in body):
            raise ValueError('has no top-level "def run"; name its main function "run"')
        return source

    @field_validator("constraints")
    @classmethod
    def _are_expressions(cls, constraints: list[str]) -> list[str]:
        for constraint in constraints:
            _parse(constraint, "eval")
        return constraints

    @model_validator(mode="after")
    def _tensors_agree(self) -> "Definition":
        for name in self.inputs.keys() & self.outputs.keys():
            raise ValueError(
                f'outputs.{name}: is also an input; rename it, or give the input "in_place": true'
            )
        for group, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, spec in specs.items():
                for axis in spec.shape or ():
                    if axis not in self.axes:
                        raise ValueError(
                            f'{group}.{name}.shape: "{axis}" is not an axis; add it to "axes"'
                        )
                if (spec.in_place or spec.constant) and group == "outputs":
                    raise ValueError(f"outputs.{name}: only inputs can be in_place or constant")
                if spec.in_place and (spec.constant or spec.shape is None):
                    raise ValueError(
                        f'inputs.{name}: a constant or scalar is never updated; drop "in_place"'
                    )
        return self

    @property
    def const_axes(self) -> dict[str, int]:
        return {name: axis.value for name, axis in self.axes.items() if isinstance(axis, AxisConst)}

    @property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if isinstance(axis, AxisVar)]

    @property
    def var_axes_bindings(self) -> dict[str, tuple[str, int]]:
        """For each variable axis, the first input that has it, and in which place."""
        bindings: dict[str, tuple[str, int]] = {}
        for name, spec in self.inputs.items():
            for place, axis in enumerate(spec.shape or ()):
                if isinstance(self.axes[axis], AxisVar):
                    bindings.setdefault(axis, (name, place))
        return bindings

    @property
    def torch_input_dtypes(self) -> list["torch.dtype"]:
        return [torch_dtype(spec.dtype) for spec in self.inputs.values()]

    @property
    def torch_output_dtypes(self) -> list["torch.dtype"]:
        return [torch_dtype(spec.dtype) for spec in self.outputs.values()]

    def merge_kwargs_to_args(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """The positional arguments, then those keywords that continue them without a gap."""
        names = [*self.inputs, *self.outputs]
        if kwargs and len(args) > len(names):
            raise TypeError(f"got {len(args)} arguments; pass at most {', '.join(names)}")
        for name in kwargs.keys() & names[: len(args)]:
            raise TypeError(f'got "{name}" twice; pass it by position or by keyword')
        following = itertools.takewhile(kwargs.__contains__, names[len(args) :])
        return (*args, *(kwargs[name] for name in following))

    def get_axes_values(self, input_shapes: Iterable[Sequence[int] | None]) -> dict[str, int]:
        """The variable axes that these input shapes imply."""
        variable, values = self.var_axes, dict[str, int]()
        for (name, spec), shape in zip(self.inputs.items(), input_shapes, strict=False):
            if spec.shape is None:
                continue
            if shape is None or len(shape) != len(spec.shape):
                raise InputError(f'input "{name}" should have the axes {spec.shape}, not {shape}')
            for axis, size in zip(spec.shape, shape, strict=True):
                if axis in variable and values.setdefault(axis, size) != size:
                    raise InputError(
                        f'axis "{axis}" is {size} in input "{name}" but {values[axis]} before it'
                    )
        return values

    def get_axes_values_from_inputs(self, inputs: Iterable[Any]) -> dict[str, int]:
        return self.get_axes_values(getattr(value, "shape", None) for value in inputs)

    def get_input_shapes(
        self, var_axes_values: Mapping[str, int] | None = None
    ) -> list[list[int] | None]:
        return [shape_of(self, spec, var_axes_values or {}) for spec in self.inputs.values()]

    def get_output_shapes(
        self, var_values: Mapping[str, int] | None = None
    ) -> list[list[int] | None]:
        return [shape_of(self, spec, var_values or {}) for spec in self.outputs.values()]


def shape_of(definition: Definition, spec: TensorSpec, axes: Mapping[str, int]) -> list[int] | None:
    if spec.shape is None:
        return None
    sizes = {**axes, **definition.const_axes}
    for axis in spec.shape:
        if axis not in sizes:
            raise InputError(f'axes.{axis}: has no value, and "{definition.name}" needs one')
    return [sizes[axis] for axis in spec.shape]


def call_bytes(definition: Definition, axes: Mapping[str, int]) -> int:
    """The size of one call's inputs and outputs together."""
    return sum(
        math.prod(shape_of(definition, spec, axes) or ()) * ITEM_BYTES[spec.dtype]
        for spec in (definition.inputs | definition.outputs).values()
    )


def definition_hash(definition: Definition) -> str:
    """Covers all that decides a verdict, and no name, tag or description. Results store it."""
    tensors = [
        [[name, s.shape, s.dtype.value, s.in_place, s.constant] for name, s in specs.items()]
        for specs in (definition.inputs, definition.outputs)
    ]
    axes = [sorted(definition.const_axes.items()), sorted(definition.var_axes)]
    generator = filter(None, [definition.custom_inputs_entrypoint])
    return digest([axes, tensors, definition.reference, *generator])


def _parse(source: str, mode: str) -> Any:
    try:
        return ast.parse(source, mode=mode)
    except SyntaxError as error:
        raise ValueError(f"is not valid Python: {error.msg}; fix its line {error.lineno}") from None
    except (RecursionError, MemoryError):
        raise ValueError("is nested too deeply for Python; simplify it") from None
