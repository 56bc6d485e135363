"""The backward pass. A training step is a job of its own, which gets the same trial as any other.

Its inputs are the definition's and a gradient for each output. Its outputs are the definition's and
a gradient for each input, as autograd gives them through the reference.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.building.builder import build_reference, reference_module
from kernelgauge.building.tracebacks import describe
from kernelgauge.building.training import (
    TrainingStep,
    model_function,
    requiring_gradients,
    updatable_inputs,
)
from kernelgauge.checking.dataflow import is_wide_float
from kernelgauge.checking.variants import listed
from kernelgauge.errors import InputError
from kernelgauge.evaluating.messages import Gradients, Job, Reply
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import AxisConst, Definition, DType, TensorSpec
from kernelgauge.formats.definition import conventions, family, uses_autograd, with_gradients_on
from kernelgauge.formats.dtypes import torch_dtype

_REMEDY = "wrap it in a torch.autograd.Function that has a backward"


def is_wanted(job: Job) -> bool:
    if job.settings.backward is not None:
        return job.settings.backward
    specs = job.definition.inputs.values()
    return any(spec.requires_grad for spec in specs) and not uses_autograd(job.definition)


def gradients_of_reference(
    definition: Definition, arguments: dict[str, Any], device: torch.device
) -> Gradients:
    """What autograd gives, by one training step. Raises InputError if that is nothing."""
    _require_plain(definition)
    specs, names = definition.inputs, [*definition.outputs]
    inputs = [name for name, spec in specs.items() if spec.requires_grad] or [
        name for name, value in arguments.items() if is_wide_float(value)
    ]
    # An updated input that requires no gradient is state, such as a running mean.
    trained = [name for name in updatable_inputs(definition) if specs[name].requires_grad]
    inputs = [name for name in inputs if not specs[name].in_place or name in trained]
    model = problems_model(definition, device)
    parameters = dict(model.named_parameters()) if model is not None else {}

    def step(outputs: list[str]) -> TrainingStep:
        function = _function(definition, model)
        return TrainingStep(function, definition, inputs, outputs, [*parameters.values()])

    try:
        values = dict(zip(names, step([]).forward(*arguments.values()), strict=True))
        outputs = requiring_gradients(names, [*values.values()])
        whole = step(outputs)
        whole.forward(*arguments.values(), *(torch.ones_like(values[name]) for name in outputs))
        found = whole.gradients() if outputs else []
    except Exception as error:  # noqa: BLE001 - the reference's own
        raise InputError(f"the reference fails under autograd ({describe(error)})") from None
    leaves = zip([*inputs, *parameters], found, strict=False)
    reached = {name for name, (_, gradient) in leaves if gradient is not None}
    if not reached:
        raise InputError("autograd gives no gradient through the reference")
    return Gradients(
        definition=definition,
        inputs=[name for name in inputs if name in reached],
        outputs=outputs,
        tracked_updates=whole.tracked_updates,
        parameters={n: (_dtype_of(t), [*t.shape]) for n, t in parameters.items() if n in reached},
    )


def in_common(wanted: Gradients, reply: Reply, is_required: bool) -> tuple[Gradients | None, str]:
    """The gradients that a solution can be checked on, and a warning about the rest."""
    outputs = [name for name in wanted.outputs if name in reply.differentiable]
    parameters = {n: form for n, form in wanted.parameters.items() if n in reply.parameters}
    warning = ""
    if lacking := [name for name in wanted.outputs if name not in outputs]:
        warning = reply.no_backward or f"it has no backward for {listed(lacking)}"
        if is_required:
            raise Rejection("no_backward", f"{warning}; {_REMEDY}")
        warning += ", so those gradients were not checked"
    elif lost := [name for name in wanted.parameters if name not in parameters]:
        warning = f"it holds {listed(lost)} in another form, so those gradients were not checked"
    elif updated := wanted.tracked_updates:
        warning = f"later uses of {listed(updated)} have gradients; "
        warning += "those gradients were not checked"
    if not (outputs and (wanted.inputs or parameters)):
        if is_required:
            raise Rejection("no_backward", f"{warning}; keep the problem's parameters as they are")
        return None, warning
    return wanted.model_copy(update={"outputs": outputs, "parameters": parameters}), warning


def training_job(job: Job, gradients: Gradients) -> Job:
    given = job.definition
    specs, axes = given.inputs | given.outputs, dict(given.axes)
    for name, (dtype, shape) in gradients.parameters.items():
        sizes = {f"{name} {place}": AxisConst(value=size) for place, size in enumerate(shape)}
        axes |= sizes
        specs[name] = TensorSpec(shape=[*sizes], dtype=dtype)

    def of(names: list[str]) -> dict[str, TensorSpec]:
        return {
            f"{n}.grad": TensorSpec(shape=specs[n].shape or [], dtype=specs[n].dtype) for n in names
        }

    inputs = given.inputs | of(gradients.outputs)
    outputs = given.outputs | of([*gradients.inputs, *gradients.parameters])
    # A training step returns its outputs in a row, however the call itself does.
    changes = {"axes": axes, "inputs": inputs, "outputs": outputs, "result": None, "returns": None}
    definition = given.model_copy(update=changes)
    return job.model_copy(update={"definition": definition, "gradients": gradients})


class ReferenceStep(TrainingStep):
    def __init__(self, gradients: Gradients, model: Any) -> None:
        """`model` is a KernelBench problem's, or None."""
        parameters = [model.get_parameter(name) for name in gradients.parameters]
        function, definition = _function(gradients.definition, model), gradients.definition
        super().__init__(function, definition, gradients.inputs, gradients.outputs, parameters)
        self._gradients, self._model = gradients, model

    def __call__(self, *values: Any) -> list[Any]:
        if self._model is not None and torch.get_default_dtype() is torch.float64:
            return TrainingStep.__call__(self._in_float64, *values)
        return super().__call__(*values)

    @functools.cached_property
    def _in_float64(self) -> TrainingStep:
        return ReferenceStep(self._gradients, copy.deepcopy(self._model).double())


def problems_model(definition: Definition, device: torch.device) -> Any:
    """The one that a KernelBench problem's `run` has built by now. None for other definitions."""
    if not conventions(definition).has_models:
        return None
    caller = reference_module(definition).kernelgauge_models[device, False]
    return inspect.getclosurevars(caller).nonlocals["model"]


def _function(definition: Definition, model: Any) -> Callable[..., Any]:
    if model is None:
        return build_reference(with_gradients_on(definition))
    return model_function(model, reference_module(definition), definition)


def _require_plain(definition: Definition) -> None:
    if uses_autograd(definition):
        raise InputError("the reference calls autograd itself")
    if definition.custom_check_entrypoint or family(definition) in ("sampling", "indexer"):
        raise InputError("the outputs have a check of their own, which knows no gradients")
    if any(spec.variable_size for spec in definition.outputs.values()):
        raise InputError("the size of an output depends on the data")


def _dtype_of(tensor: torch.Tensor) -> DType:
    return next(dtype for dtype in DType if torch_dtype(dtype) is tensor.dtype)
