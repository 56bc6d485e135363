"""Inputs from a definition's own generator."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from kernelgauge.checking.layout import Layout
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.dtypes import torch_dtype

Make = Callable[[dict[str, int], torch.device], Mapping[str, Any]]


def generate(
    make: Make,
    definition: Definition,
    axes: Mapping[str, int],
    layout: Layout,
    generator: torch.Generator,
) -> dict[str, Any]:
    """One call's inputs by name, with the global generators seeded from `generator`."""
    device, subject = generator.device, f"reference: {definition.custom_inputs_entrypoint}"
    seed = int(torch.randint(1 << 31, (), device=device, generator=generator))
    for reseed in (torch.manual_seed, random.seed, numpy.random.seed):
        reseed(seed)
    values = make({**axes, **definition.const_axes}, device)
    if not isinstance(values, Mapping) or not definition.inputs.keys() <= values.keys():
        raise InputError(f"{subject} should return a dict with {', '.join(definition.inputs)}")
    values = {name: values[name] for name in definition.inputs}
    for span in layout.inputs:
        tensor = values[span.name] = torch.as_tensor(values[span.name]).to(device)
        if (tensor.shape, tensor.dtype) != (span.shape, torch_dtype(span.dtype)):
            raise InputError(
                f'{subject} gave "{span.name}" as {tensor.dtype} {list(tensor.shape)}; '
                f"make it {span.dtype.value} {list(span.shape)} every time"
            )
    return values
