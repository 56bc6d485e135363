"""A Definition: an operator's axes, tensors and reference implementation."""

import ast
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import NonNegativeInt, Tag, field_validator, model_validator

from kernelgauge.errors import InputError
from kernelgauge.formats.arguments import arranger
from kernelgauge.formats.base import Model, Text, Texts, by_type, digest, one_of, unwritten
from kernelgauge.formats.dtypes import ITEM_BYTES, DType, torch_dtype
from kernelgauge.formats.expressions import names_in_arithmetic, syntax_of, value_of
from kernelgauge.formats.solution import require_inside
from kernelgauge.supported import DIALECTS, FLASHINFER_TRACE, Dialect

if TYPE_CHECKING:
    import torch

ADDED_BELOW = "\n\n# Kernelgauge added what follows.\n"
_INPUT_KEYS = ("as_given", "strides", "requires_grad")
Family = Literal["sampling", "moe", "fp8_moe", "indexer", "sparse_attention", "ssm", "delta_rule"]

# By the definition's name, as FlashInfer-Bench knows them, and failing that by its op_type.
_FAMILY_NAMES: dict[Family, str] = {
    "sampling": "sampling_from_probs",
    "fp8_moe": "moe_fp8_block_scale",
    "indexer": "^dsa_topk_indexer",
    "sparse_attention": "^dsa_sparse_attention",
}
_OP_TYPES: dict[Family, str] = {
    "sampling": "^sampling$",
    "moe": "^moe$",
    "ssm": "mamba|ssm",
    "delta_rule": "^(gdn|kda)$",
}


class AxisConst(Model):
    type: Literal["const"] = "const"
    value: NonNegativeInt
    description: str | None = None


class AxisVar(Model):
    type: Literal["var"] = "var"
    description: str | None = None


class AxisExpr(Model):
    """Arithmetic on the other axes. Of the expression axes, it may name those before it."""

    type: Literal["expr"] = "expr"
    expression: Text
    description: str | None = None


def _infer_kind(axis: Mapping[str, Any]) -> str:
    return "const" if "value" in axis else "expr" if "expression" in axis else "var"


_Axis = Annotated[
    Annotated[AxisConst, Tag("const")]
    | Annotated[AxisVar, Tag("var")]
    | Annotated[AxisExpr, Tag("expr")],
    by_type(_infer_kind, '"const", "var" or "expr"'),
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
    optional: bool = unwritten(False)
    """A solution may leave this output out. An input is always given."""
    as_given: bool = unwritten(False)
    """Hard inputs leave this input alone, since solutions may count on its range."""
    strides: list[Text] | None = unwritten(None)
    """The axes whose sizes are this input's strides, in elements. None is contiguous."""
    requires_grad: bool = unwritten(False)
    """Its gradient is checked. A reference that calls autograd gets it as a leaf instead."""
    variable_size: bool = unwritten(False)
    """This output's shape depends on the data. `shape` only bounds its number of elements."""
    default: bool | int | float | None = unwritten(None)
    """This scalar input's value where a workload leaves it out."""


class Definition(Model):
    """The order of `inputs` and `outputs` is the order of a call's arguments."""

    name: Text
    op_type: Text
    axes: dict[Text, _Axis]
    inputs: dict[Text, TensorSpec]
    outputs: dict[Text, TensorSpec]
    reference: str
    """Empty where a file has none, and then nothing can be checked against it."""
    reference_files: dict[str, str] = unwritten({})
    """The texts of the files that `reference` imports or reads, by their paths from its folder."""
    tags: Texts = []
    description: str | None = None
    constraints: Texts = []
    custom_inputs_entrypoint: str | None = None
    """A function in `reference` that takes `(axes, device)` and returns the inputs by name."""
    custom_check_entrypoint: str | None = unwritten(None)
    """One that takes `(inputs, found, expected)`, each by name, in place of the comparison."""
    dialect: Annotated[str, one_of(DIALECTS)] | None = unwritten(None)
    """Whose conventions hold for inputs and solutions, if not FlashInfer-Bench's."""
    arguments: dict[Text, Text] | None = unwritten(None)
    """What each parameter gets, where that is more than the inputs: see `formats.arguments`."""
    result: Text | None = unwritten(None)
    """How a call returns its outputs, where that is more than a row of them, written likewise."""
    returns: list[Text] | None = unwritten(None)
    """What a call may return instead of the outputs alone: those, and in-place inputs' values."""

    @field_validator("reference")
    @classmethod
    def _defines_run(cls, source: str) -> str:
        if source and "run" not in functions_in(source):
            raise ValueError('has no top-level "def run"; name its main function "run"')
        return source

    @field_validator("reference_files")
    @classmethod
    def _stay_inside(cls, files: dict[str, str]) -> dict[str, str]:
        for path in files:
            require_inside(path, "the reference's folder")
        return files

    @field_validator("constraints")
    @classmethod
    def _are_expressions(cls, constraints: list[str]) -> list[str]:
        for constraint in constraints:
            syntax_of(constraint)
        return constraints

    @model_validator(mode="after")
    def _expressions_resolve(self) -> "Definition":
        known = self.axes.keys() - _expressions(self).keys()
        for name, expression in _expressions(self).items():
            try:
                for unknown in sorted(names_in_arithmetic(expression) - known):
                    raise InputError(f'"{unknown}" is not an axis before it; declare that first')
            except InputError as error:
                raise ValueError(f"axes.{name}.expression: {error}") from None
            known.add(name)
        return self

    @model_validator(mode="after")
    def _tensors_agree(self) -> "Definition":
        for name in self.inputs.keys() & self.outputs.keys():
            raise ValueError(
                f'outputs.{name}: is also an input; rename it, or give the input "in_place": true'
            )
        for group, specs in (("inputs", self.inputs), ("outputs", self.outputs)):
            for name, spec in specs.items():
                for axis in [*(spec.shape or ()), *(spec.strides or ())]:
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
                for key in _INPUT_KEYS if group == "outputs" else ["variable_size"]:
                    if getattr(spec, key):
                        raise ValueError(f'{group}.{name}: "{key}" is not for {group}; drop it')
                if spec.strides and len(spec.strides) != len(spec.shape or ()):
                    raise ValueError(f"{group}.{name}.strides: give one for each axis of its shape")
        return self

    @model_validator(mode="after")
    def _arguments_resolve(self) -> "Definition":
        for name, expression in (self.arguments or {}).items():
            try:
                arranger(expression, [*self.inputs])
            except InputError as error:
                raise ValueError(f"arguments.{name}: {error}") from None
        return self

    @model_validator(mode="after")
    def _result_resolves(self) -> "Definition":
        if self.result is None:
            return self
        try:
            arranger(self.result, [*self.outputs])
        except InputError as error:
            raise ValueError(f"result: {error}") from None
        names = [getattr(node, "id", None) for node in ast.walk(syntax_of(self.result))]
        if self.returns or any(names.count(name) != 1 for name in self.outputs):
            raise ValueError('result: name each output once, and leave "returns" out')
        return self

    @model_validator(mode="after")
    def _returns_resolve(self) -> "Definition":
        updated = {name for name, spec in self.inputs.items() if spec.in_place}
        if self.returns and [n for n in self.returns if n not in updated] != [*self.outputs]:
            raise ValueError("returns: list each output in order, and otherwise in_place inputs")
        for name, spec in (self.inputs | self.outputs).items():
            if spec.default is not None and (spec.shape is not None or name in self.outputs):
                raise ValueError(f'{name}: only a scalar input has a "default"; drop it')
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


def sizes_of(definition: Definition, axes: Mapping[str, int]) -> dict[str, int]:
    """The variable axes given, the constant ones, and the expressions that follow from those."""
    sizes = {**axes, **definition.const_axes}
    for name, expression in _expressions(definition).items():
        if not names_in_arithmetic(expression) <= sizes.keys():
            continue
        try:
            size = value_of(expression, sizes)
            if isinstance(size, complex) or not 0 <= size < math.inf or size != int(size):
                raise InputError(f'"{expression}" is {size}; make it a whole number, 0 or more')
        except InputError as error:
            raise InputError(f"axes.{name}: {error}") from None
        sizes[name] = int(size)
    return sizes


def shape_of(definition: Definition, spec: TensorSpec, axes: Mapping[str, int]) -> list[int] | None:
    if spec.shape is None:
        return None
    sizes = sizes_of(definition, axes)
    for axis in [*spec.shape, *(spec.strides or ())]:
        if axis not in sizes:
            lacking = axis
            while lacking in (expressions := _expressions(definition)):
                lacking = min(names_in_arithmetic(expressions[lacking]) - sizes.keys())
            raise InputError(f'axes.{lacking}: has no value, and "{definition.name}" needs one')
    return [sizes[axis] for axis in spec.shape]


def conventions(definition: Definition) -> Dialect:
    return DIALECTS[definition.dialect] if definition.dialect else FLASHINFER_TRACE


def is_sized_by_running(definition: Definition) -> bool:
    """Its tensors follow from its source, and it loads without them."""
    return conventions(definition).has_models or conventions(definition).has_tasks


def written_reference(definition: Definition) -> str:
    """Its reference, less what was appended to a reference file or a KernelBench problem."""
    return definition.reference.partition(ADDED_BELOW)[0]


def reference_sources(source: str, files: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """All of a reference's files by path, and the path of the one that has `run`."""
    main = "reference.py"
    while main in files:
        main = f"_{main}"
    return {**files, main: source}, main


@functools.lru_cache(64)
def calls_autograd(source: str) -> bool:
    """Whether it calls a tensor's `backward`, or `grad` or `backward` of `torch.autograd`."""
    if "grad" not in source and "backward" not in source:
        return False
    try:
        nodes = [*ast.walk(ast.parse(source))]
    except (SyntaxError, ValueError):  # a neighbour of the reference, which says so if it is loaded
        return False
    imported = {
        alias.asname or alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module == "torch.autograd"
        for alias in node.names
        if alias.name in ("grad", "backward")
    }
    return any(
        getattr(node.func, "attr", None) in ("grad", "backward")
        or getattr(node.func, "id", None) in imported
        for node in nodes
        if isinstance(node, ast.Call)
    )


def uses_autograd(definition: Definition) -> bool:
    """A KernelBench model is called without gradients, as KernelBench calls it."""
    texts = python_texts(definition.reference, definition.reference_files)
    return not conventions(definition).has_models and any(map(calls_autograd, texts))


def python_texts(source: str, files: Mapping[str, str]) -> list[str]:
    """A reference's code, and that of its neighbours."""
    return [source, *(text for path, text in files.items() if path.endswith(".py"))]


def parameters_of(definition: Definition) -> list[str]:
    """The names of what a reference or a solution is called with, before any destinations."""
    return [*(definition.arguments or definition.inputs)]


def call_bytes(definition: Definition, axes: Mapping[str, int]) -> int:
    """The size of one call's inputs and outputs together."""
    return sum(
        math.prod(shape_of(definition, spec, axes) or ()) * ITEM_BYTES[spec.dtype]
        for spec in (definition.inputs | definition.outputs).values()
    )


def family(definition: Definition) -> Family | None:
    """The kind of operator, if it is one that gets special inputs or a special comparison."""
    for text, patterns in ((definition.name, _FAMILY_NAMES), (definition.op_type, _OP_TYPES)):
        for kind, pattern in patterns.items():
            if re.search(pattern, text):
                return kind
    return None


def optional_outputs(definition: Definition) -> set[str]:
    names = [name for name, spec in definition.outputs.items() if spec.optional]
    if family(definition) == "sparse_attention":
        names += [*definition.outputs][1:]
    return set(names)


def definition_hash(definition: Definition) -> str:
    """Covers all that decides a verdict, and no tag, description or mere name. Results store it."""
    files = sorted(definition.reference_files.items())
    if is_sized_by_running(definition):
        return digest([definition.dialect, written_reference(definition), *files])
    tensors = [
        [[name, s.shape, s.dtype.value, s.in_place, s.constant] for name, s in specs.items()]
        for specs in (definition.inputs, definition.outputs)
    ]
    axes = [sorted(definition.const_axes.items()), sorted(definition.var_axes)]
    generator = filter(None, [definition.custom_inputs_entrypoint])
    rare = {
        "expressions": _expressions(definition),
        "optional": [name for name, spec in definition.outputs.items() if spec.optional],
        "check": definition.custom_check_entrypoint,
        "dialect": definition.dialect,
        "family": family(definition),
        "arguments": definition.arguments,
        "result": definition.result,
        "returns": definition.returns,
        "defaults": {n: s.default for n, s in definition.inputs.items() if s.default is not None},
        "files": files,
    }
    specs = (definition.inputs | definition.outputs).items()
    for key in (*_INPUT_KEYS, "variable_size"):
        rare[key] = {name: value for name, spec in specs if (value := getattr(spec, key))}
    in_use = [{key: value} for key, value in rare.items() if value]
    return digest([axes, tensors, definition.reference, *generator, *in_use])


def functions_in(source: str) -> dict[str, ast.FunctionDef]:
    """The top-level functions of Python source."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError) as error:
        words, line = getattr(error, "msg", error), getattr(error, "lineno", None) or 1
        raise InputError(f"is not valid Python: {words}; fix its line {line}") from None
    except (RecursionError, MemoryError):
        raise InputError("is nested too deeply for Python; simplify it") from None
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef)}


def with_gradients_on(definition: Definition) -> Definition:
    """Without the decorator by which most references turn autograd off for the whole of `run`."""
    lines = definition.reference.split("\n")
    for decorator in functions_in(definition.reference)["run"].decorator_list:
        name = getattr(decorator, "func", decorator)
        if getattr(name, "attr", getattr(name, "id", None)) in ("no_grad", "inference_mode"):
            first, last = decorator.lineno - 1, decorator.end_lineno or 0
            lines[first:last] = [""] * (last - first)
    return definition.model_copy(update={"reference": "\n".join(lines)})


def _expressions(definition: Definition) -> dict[str, str]:
    axes = definition.axes.items()
    return {name: axis.expression for name, axis in axes if isinstance(axis, AxisExpr)}
