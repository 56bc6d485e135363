"""Makes a KernelBench `ModelNew` a function, with the weights that the problem's model has.

This file becomes one of such a solution's sources, so it imports nothing but torch.
"""

from collections.abc import Callable
from typing import Any

import torch


def as_function(kind: type, problem: Any) -> Callable[..., Any]:
    model = _with_same_weights(kind, problem)
    call, is_placed = problem.kernelgauge_caller(model), False

    def run(*inputs: Any) -> Any:
        nonlocal is_placed
        if not is_placed:
            model.to(next(value.device for value in inputs if torch.is_tensor(value)))
            is_placed = True
        return call(*inputs)

    return run


def _with_same_weights(kind: type, problem: Any) -> Any:
    """Both are built from one seed. If they draw from it differently, namesakes are copied.

    Not otherwise, and not all: a model may rightly scale or transpose a weight as it is built.
    """
    model, random_state = problem.kernelgauge_model(kind)
    own = model.state_dict()
    if not own:
        return model
    original, original_state = problem.kernelgauge_model(problem.Model)
    wanted = original.state_dict()
    shared = [name for name in wanted if name in own and own[name].shape == wanted[name].shape]
    is_in_order = shared == [name for name in own if name in shared]
    if not (is_in_order and torch.equal(random_state, original_state)):
        copied = {
            name: wanted[name] for name in shared if not _is_multiple(own[name], wanted[name])
        }
        model.load_state_dict(copied, strict=False)
    return model


def _is_multiple(own: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether random weights are the same draws, scaled or transposed."""
    if own.numel() < 4 or not own.is_floating_point():
        return False
    forms = [own, own.mT] if own.dim() > 1 else [own]
    pairs = (torch.stack([form.flatten().cpu(), wanted.flatten().cpu()]).float() for form in forms)
    return any(pair.corrcoef()[0, 1].abs() > 0.999 for pair in pairs)
