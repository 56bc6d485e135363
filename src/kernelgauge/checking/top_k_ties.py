"""Top-k with ties: where scores are equal, a solution may choose other indices than the reference.

The scores are what the reference itself passes to `topk`, `argmax` or an unstable sort, so a
definition need not declare anything. If the solution's choice is as good, the reference is run
again with it, which gives the outputs that follow from that choice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelgauge.checking.dataflow import are_counts
from kernelgauge.checking.default_rule import typical_rms
from kernelgauge.checking.rules import LEAST_STEP
from kernelgauge.checking.tie_orders import Outputs, nearest_order

_TOP_K = (torch.topk, torch.Tensor.topk)
_SORTS = (torch.sort, torch.Tensor.sort, torch.argsort, torch.Tensor.argsort)
_BEST = tuple(
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in ("argmax", "argmin", "max", "min")
)
_LEAST_ROUNDING = 1e-6


@dataclass(eq=False)
class _Selection:
    scores: torch.Tensor
    indices: torch.Tensor
    dim: int
    is_ordered: bool
    rounding: float
    """The relative difference below which two scores are tied. Zero for exact scores."""
    is_argmax: bool = False
    """The first of equal scores wins, so only their rounding leaves a choice."""

    def first(self, count: int) -> torch.Tensor:
        return self.indices.narrow(self.dim, 0, count)

    def adopt(self, chosen: torch.Tensor) -> bool:
        """Put these indices first, if they are as good as those that are."""
        dim, count = self.dim, chosen.shape[self.dim]
        if chosen.min() < 0 or chosen.max() >= self.scores.shape[dim]:
            return False
        got, wanted = (self.scores.gather(dim, at).double() for at in (chosen, self.first(count)))
        if not self.is_ordered:
            got, wanted = got.sort(dim).values, wanted.sort(dim).values
        slack = 0.0
        if self.is_argmax and not self.rounding:
            return torch.equal(chosen, self.indices)
        if self.is_argmax:  # the least of some distances may be far below their rounding errors
            slack = self.rounding * typical_rms(self.scores[None])
        is_as_good = torch.isclose(got, wanted, self.rounding, slack, equal_nan=True).all()
        if not is_as_good or (chosen.sort(dim).values.diff(dim=dim) == 0).any():
            return False
        taken = torch.zeros_like(self.scores, dtype=torch.uint8).scatter_(dim, chosen, 1)
        untaken_first = taken.gather(dim, self.indices).argsort(dim=dim, stable=True)
        rest = self.indices.gather(dim, untaken_first)
        self.indices = torch.cat([chosen, rest.narrow(dim, 0, rest.shape[dim] - count)], dim)
        return True


def with_choice_of(
    found: Outputs,
    expected: Outputs,
    new_inputs: Callable[[], dict[str, Any]],
    run: Callable[[dict[str, Any]], Outputs | None],
    roundoff: float,
    tries_orders: bool,
) -> Outputs | None:
    """What `run`, the reference, gives with the solution's choices. None if one is invalid.

    `tries_orders` allows the several runs that it takes where no output shows the choices.
    """
    watch = _Watch([value for value in new_inputs().values() if torch.is_tensor(value)], roundoff)
    inputs = new_inputs()
    with watch:
        run(inputs)
    adopted, made = False, watch.selections
    names = sorted(found, key=lambda name: found[name].is_floating_point())  # indices go first
    kinds = ([one for one in made if one.is_argmax == kind] for kind in (False, True))
    by_row = [group for group in kinds if len(group) > 1]  # as from a loop over the rows
    for group in [[one] for one in made] + by_row:
        choices = (_choices(group, found[name], expected[name]) for name in names)
        if chosen := next(filter(None, choices), None):
            if not all(topk.adopt(part) for topk, part in zip(group, chosen, strict=True)):
                return None
            adopted = True
    if not adopted:
        return nearest_order(found, lambda: run(new_inputs())) if tries_orders else None
    inputs = new_inputs()
    with _Impose(made):
        return run(inputs)


def _choices(
    group: Sequence[_Selection], found: torch.Tensor, expected: torch.Tensor
) -> list[torch.Tensor] | None:
    """The solution's indices for each selection, if this output is made of theirs."""
    size = sum(topk.indices.numel() for topk in group)
    longest = group[0].indices.shape[group[0].dim]
    if not 0 < expected.numel() <= size or any(
        topk.indices.shape[topk.dim] != longest for topk in group
    ):
        return None
    theirs = [topk.first(expected.numel() * longest // size) for topk in group]
    sizes = [part.numel() for part in theirs]
    if sum(sizes) != expected.numel():
        return None
    ours = [
        p.view(topk.shape) for p, topk in zip(found.reshape(-1).split(sizes), theirs, strict=True)
    ]
    if not expected.is_floating_point():
        is_theirs = torch.equal(
            torch.cat([part.flatten() for part in theirs]), expected.flatten().long()
        )
        return [part.long() for part in ours] if is_theirs else None
    # Values alone show only the order, and that is free only where they are unsorted.
    values = [topk.scores.gather(topk.dim, part) for topk, part in zip(group, theirs, strict=True)]
    flat = torch.cat([part.flatten() for part in values]).to(expected.dtype)
    if group[0].is_ordered or expected.itemsize == 1 or not torch.equal(flat, expected.flatten()):
        return None
    return [
        part.gather(topk.dim, value.argsort(topk.dim)).gather(
            topk.dim, got.argsort(topk.dim).argsort(topk.dim)
        )
        for topk, part, value, got in zip(group, theirs, values, ours, strict=True)
    ]


def _arguments(
    func: Callable[..., Any], args: Any, kwargs: Any, result: Any
) -> dict[str, Any] | None:
    """By name, for a call whose ties are open."""
    gives_index = func in _BEST and (isinstance(result, tuple) or "arg" in func.__name__)
    if not (gives_index or func in _TOP_K + _SORTS):
        return None
    names = ["input", "k", "dim", "largest", "sorted"] if func in _TOP_K else ["input", "dim"]
    given = dict(zip(names, args, strict=False)) | kwargs
    if gives_index and given.setdefault("dim", given.get("axis")) is None:
        given |= {"input": given["input"].flatten(), "dim": 0}
    return None if given.get("stable") or not given["input"].dim() else given


class _Watch(TorchFunctionMode):
    def __init__(self, inputs: Sequence[torch.Tensor], roundoff: float) -> None:
        super().__init__()
        self._inputs, self._rounding = inputs, max(2 * roundoff, _LEAST_ROUNDING)
        self.selections: list[_Selection] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if given := _arguments(func, args, kwargs or {}, result):
            scores, indices = given["input"], result if torch.is_tensor(result) else result[1]
            is_given = any(_is_part_of(scores, tensor) for tensor in self._inputs)
            rounding = 0.0 if is_given or are_counts(scores) else self._rounding
            dim, is_ordered = given.get("dim", -1), given.get("sorted", True)
            if is_argmax := func in _BEST:
                indices = indices.view(scores.narrow(dim, 0, 1).shape)
                rounding = rounding and max(rounding, LEAST_STEP)
            self.selections.append(
                _Selection(scores.clone(), indices.clone(), dim, is_ordered, rounding, is_argmax)
            )
        return result


class _Impose(TorchFunctionMode):
    def __init__(self, selections: Sequence[_Selection]) -> None:
        super().__init__()
        self._selections = iter(selections)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _arguments(func, args, kwargs or {}, result)
        topk = next(self._selections, None) if given else None
        # An earlier imposed choice may have changed these scores. Then keep torch's result.
        if not (
            given and topk and torch.equal(topk.scores.nan_to_num(), given["input"].nan_to_num())
        ):
            return result
        if torch.is_tensor(result):
            return topk.indices.view(result.shape)
        chosen = (given["input"].gather(topk.dim, topk.indices), topk.indices)
        return type(result)([part.view(result[1].shape) for part in chosen])


def _is_part_of(scores: torch.Tensor, given: torch.Tensor) -> bool:
    """Whether they are an input or one of its rows, in any type."""
    if scores.shape == (given.numel(),):
        given = given.flatten()
    shape = given.shape[given.dim() - scores.dim() :]
    if shape != scores.shape or given.itemsize == 1 or not scores.numel():
        return False
    return bool((given.reshape(-1, scores.numel()).to(scores) == scores.flatten()).all(1).any())
