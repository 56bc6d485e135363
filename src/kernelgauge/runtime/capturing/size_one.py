"""Captures a call again on one row of its tensors, so that a range can start at 1.

A size of 1 is never a symbol, since code branches on it, and so needs a binding of its own.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from kernelgauge.runtime.capturing.capture import Capture, capture
from kernelgauge.runtime.capturing.objects import Uncapturable
from kernelgauge.runtime.capturing.replay import isolated
from kernelgauge.torch_internals import map_tensors

_MOST_AXES = 2


def at_size_one(
    target: str, function: Callable[..., Any], arguments: dict[Any, Any], general: Capture
) -> Iterator[tuple[Capture, dict[str, int]]]:
    """For each choice of axes that are 1, a capture with the sizes of its own axes."""
    definition, inputs = general.definition, general.replay.inputs_in(arguments)
    axes = definition.get_axes_values_from_inputs(inputs)
    sizes = [axes[axis] for axis in definition.var_axes]
    # An index past the end of a shortened tensor would end the program's CUDA context.
    if general.obstacle or general.may_index or len(sizes) > _MOST_AXES:
        return
    for count in range(1, len(sizes) + 1):
        for chosen in itertools.combinations(sizes, count):
            with isolated():
                shorten = functools.cache(functools.partial(_shortened, chosen))
                short = map_tensors(shorten, arguments)
            with contextlib.suppress(Uncapturable):
                made = capture(target, function, short, earlier_orders=general.orders)
                values = made.replay.inputs_in(short)
                yield made, made.definition.get_axes_values_from_inputs(values)


def _shortened(sizes: Collection[int], tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, torch.nn.Parameter) or not any(size in sizes for size in tensor.shape):
        return tensor
    return tensor[(*(slice(1 if size in sizes else None) for size in tensor.shape),)].clone()
