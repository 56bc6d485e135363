"""Makes a KernelBench `ModelNew` a function, with the weights that the problem's model has.

This file becomes one of such a solution's sources, so it imports nothing but torch.
"""

from collections.abc import Callable
from typing import Any

import torch


def as_function(kind: type, problem: Any) -> Callable[..., Any]:
    model = _with_same_weights(kind, problem)
    is_placed = False

    def run(*inputs: Any) -> Any:
        nonlocal is_placed
        if not is_placed:
            model.to(next(value.device for value in inputs if torch.is_tensor(value)))
            is_placed = True
        with torch.no_grad():
            return model(*inputs)

    return run


def _with_same_weights(kind: type, problem: Any) -> Any:
    """Both are built from one seed. If they draw from it differently, namesakes are copied.

    Not otherwise, since a model may rightly scale or transpose a weight as it is built.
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
        model.load_state_dict({name: wanted[name] for name in shared}, strict=False)
    return model
