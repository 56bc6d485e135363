"""The judge's side of a KernelBench model's parameters and buffers."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelgauge.building.builder import reference_module
from kernelgauge.building.live_parameters import (
    Constant,
    ModelBuilder,
    constants_in,
    other_values,
    updated_buffers,
)
from kernelgauge.building.returns import returning_outputs
from kernelgauge.evaluating.judging.backward import ReferenceStep, problems_model
from kernelgauge.evaluating.judging.reference_call import Reference
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import VaryParameters


def parameters_order(data: ReferenceData) -> VaryParameters:
    """What a solution is asked about: the model's constants, and the buffers that it updates."""
    model = problems_model(data.definition, data.device)
    return VaryParameters(
        constants={**constants_in(model)} if data.settings.hard_inputs else {},
        seed=data.seed_of("parameters"),
        buffers=updated_buffers(model, data.call(0).attempt),
    )


def live_reference(
    data: ReferenceData, order: VaryParameters, names: Sequence[str]
) -> Reference | None:
    """The problem's model, with other values for these of its constants, if it takes them."""
    problem = reference_module(data.definition)
    values = {n: other_values(n, Constant(*order.constants[n]), order.seed) for n in names}
    try:
        builder = ModelBuilder(problem.Model, problem)
        model = builder.build(values).to(data.device)
    except Exception:  # noqa: BLE001 - the problem's own
        return None
    if (
        constants_in(model).keys() & order.constants.keys()
        != order.constants.keys() - values.keys()
    ):
        return None  # as where a layer is copied, and its clones miss the new values or share them
    if data.gradients:
        return replace(data.source, function=ReferenceStep(data.gradients, model))

    @functools.cache
    def caller(is_wide: bool) -> Any:
        return problem.kernelgauge_caller(copy.deepcopy(model).double() if is_wide else model)

    def run(*inputs: Any) -> Any:
        return caller(torch.get_default_dtype() is torch.float64)(*inputs)

    caller(False)  # in an older dataset this draws inputs, which must not follow a seeding
    return replace(data.source, function=returning_outputs(run, data.definition))
