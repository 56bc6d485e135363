"""Makes a KernelBench `ModelNew` a function, with the weights that the problem's model has.

This file becomes one of such a solution's sources, so it imports nothing but torch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Weights = dict[str, torch.Tensor]

_COMPARED = 1 << 20  # elements of each output, in choosing among the matches of weights


def as_function(kind: type, problem: Any) -> Callable[..., Any]:
    shared = SharedWeights(kind, problem)

    def run(*inputs: Any) -> Any:
        return (shared.call or shared.settle(inputs))(*inputs)

    vars(run)["kernelgauge_weights"] = shared
    return run


class SharedWeights:
    """Both models are built from one seed, which gives most solutions the problem's weights.

    For the others, weights can be copied by name or by shape. That would undo a weight that was
    rightly scaled or folded as the model was built, so the first call tries each match.
    """

    def __init__(self, kind: type, problem: Any) -> None:
        self.kind, self.problem = kind, problem
        self.model, random_state = problem.kernelgauge_model(kind)
        self.call: Callable[..., Any] | None = None
        self.copied: Weights = {}
        """What was written over the model's own weights."""
        self.unmatched: list[str] = []
        """The problem's random weights that the model has neither by name nor by value."""
        self.moves_attributes = False
        """Whether `place` also moves the tensors that are neither parameters nor buffers."""
        self._original: Any = None
        self._matches: list[Weights] = []
        if held := _weights_of(self.model):
            self._original, original_state = problem.kernelgauge_model(problem.Model)
            wanted = _weights_of(self._original)
            # With the same layers and the same draws, any difference is the solution's doing,
            # and copying would repair it.
            if _shapes_of(held) != _shapes_of(wanted) or not random_state.equal(original_state):
                self._find_matches(held, wanted)

    def settle(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        """Put the model on the inputs' device, with the weights that give the nearest answer."""
        device = _device_of(inputs)
        self.place(self.model, device)
        if self._matches:
            wanted = self._answer(self._original.to(device), inputs)
            least = _distance(self._answer(self.model, inputs), wanted)
            for match in self._matches:
                with _keeping_random_state(device):
                    model = self.problem.kernelgauge_model(self.kind)[0]
                copy_into(model, match)
                if (
                    distance := _distance(self._answer(self.place(model, device), inputs), wanted)
                ) < least:
                    least, self.model, self.copied = distance, model, match
        self._original, self._matches = None, []
        call: Callable[..., Any] = self.problem.kernelgauge_caller(self.model)
        self.call = call
        return call

    def place(self, model: Any, device: torch.device) -> Any:
        for module in model.modules() if self.moves_attributes else ():
            held = vars(module)
            held |= {name: t.to(device) for name, t in held.items() if torch.is_tensor(t)}
        return model.to(device)

    def _find_matches(self, held: Weights, wanted: Weights) -> None:
        named = [name for name in wanted if name in held and held[name].shape == wanted[name].shape]
        by_name = {
            name: wanted[name] for name in named if not _is_multiple(held[name], wanted[name])
        }
        targets = {name: tensor for name, tensor in held.items() if name not in named}
        left = {name: tensor for name, tensor in wanted.items() if name not in named}
        for name, tensor in [*left.items()]:
            twins = (key for key, other in targets.items() if _is_same(other, tensor))
            if not is_constant(tensor) and (twin := next(twins, None)):
                del left[name], targets[twin]
        self.unmatched = [name for name, tensor in left.items() if not is_constant(tensor)]
        guesses = [_by_shape(targets, left), _by_rows(targets, left), _by_size(targets, left)]
        for guess in ({}, *guesses):
            match = {n: t for n, t in (by_name | guess).items() if not _is_same(held[n], t)}
            if match and not any(_is_same_match(match, known) for known in self._matches):
                self._matches.append(match)

    def _answer(self, model: Any, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
        """Leaves the inputs, and torch's random stream, as they were."""
        copies = [value.clone() if torch.is_tensor(value) else value for value in inputs]
        with _keeping_random_state(_device_of(inputs)):
            result = self.problem.kernelgauge_caller(model)(*copies)
        flat = (value.flatten() for value in tree_leaves(result) if torch.is_tensor(value))
        return [value[:: len(value) // _COMPARED + 1].double() for value in flat]


def copy_into(model: Any, weights: Weights) -> None:
    held = _weights_of(model)
    for name, values in weights.items():
        held[name].copy_(values.reshape(held[name].shape))


def is_constant(tensor: torch.Tensor) -> bool:
    """Whether it is all ones or all zeros."""
    first = float(tensor.flatten()[0]) if tensor.numel() else math.nan
    return first in (0, 1) and bool((tensor == first).all())


def _device_of(inputs: tuple[Any, ...]) -> torch.device:
    device: torch.device = next(value.device for value in inputs if torch.is_tensor(value))
    return device


def _keeping_random_state(device: torch.device) -> Any:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def _weights_of(model: Any) -> Weights:
    tensors = ((name, t) for name, t in model.state_dict().items() if torch.is_tensor(t))
    return {name: t for name, t in tensors if t.is_floating_point() and t.layout is torch.strided}


def _shapes_of(weights: Weights) -> list[tuple[str, torch.Size]]:
    return [(name, tensor.shape) for name, tensor in weights.items()]


def _by_shape(targets: Weights, left: Weights) -> Weights:
    """Each random weight goes to the first that has its shape, a random one if there is any."""
    constant = {name for name, tensor in targets.items() if is_constant(tensor)}
    free: dict[torch.Size, list[str]] = {}
    for name in sorted(targets, key=lambda n: (n in constant, bool((targets[n] == 1).all()))):
        free.setdefault(targets[name].squeeze().shape, []).append(name)
    copied: Weights = {}
    for tensor in sorted(left.values(), key=is_constant):
        forms = [tensor, tensor.mT] if tensor.dim() == 2 else [tensor]
        excluded = constant if is_constant(tensor) else ()  # one constant never replaces another
        fits = (
            (name, form)
            for form in forms
            for name in free.get(form.squeeze().shape, ())
            if name not in copied and name not in excluded
        )
        if fit := next(fits, None):
            copied[fit[0]] = fit[1]
    return copied


def _by_rows(targets: Weights, left: Weights) -> Weights:
    """Weights with rows of one shape are joined in order and dealt out, as for a fused q, k, v."""
    copied: Weights = {}
    for row in {tensor.shape[1:] for tensor in left.values() if tensor.dim()}:
        rows = torch.cat([t for t in left.values() if t.dim() and t.shape[1:] == row])
        counts = {name: len(t) for name, t in targets.items() if t.dim() and t.shape[1:] == row}
        if sum(counts.values()) == len(rows):
            copied |= dict(zip(counts, rows.split([*counts.values()]), strict=True))
    return copied


def _by_size(targets: Weights, left: Weights) -> Weights:
    """Each takes one weight of its size, in any shape, or else a stack of equal ones."""
    copied: Weights = {}
    free = dict(left)
    for name, target in targets.items():
        whole = [key for key, tensor in free.items() if tensor.numel() == target.numel()][:1]
        parts = [key for key, tensor in free.items() if tensor.shape == target.shape[1:]]
        chosen = whole or parts[: target.shape[0] if target.dim() else 0]
        if chosen and sum(free[key].numel() for key in chosen) == target.numel():
            copied[name] = torch.stack([free.pop(key) for key in chosen])
    return copied


def _distance(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    if [value.shape for value in found] != [value.shape for value in wanted]:
        return math.inf
    gaps = ((a - b.to(a)).nan_to_num().norm() for a, b in zip(found, wanted, strict=True))
    return sum(map(float, gaps))


def _is_same(held: torch.Tensor, wanted: torch.Tensor) -> bool:
    return held.numel() == wanted.numel() and torch.equal(held.flatten(), wanted.flatten().to(held))


def _is_same_match(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(_is_same(t, second[n]) for n, t in first.items())


def _is_multiple(held: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether random weights are the same draws, scaled or transposed."""
    if held.numel() < 4 or _is_same(held, wanted):
        return False
    forms = [held, held.mT] if held.dim() > 1 else [held]
    pairs = (torch.stack([form.flatten().cpu(), wanted.flatten().cpu()]).float() for form in forms)
    return any(pair.corrcoef()[0, 1].abs() > 0.999 for pair in pairs)
