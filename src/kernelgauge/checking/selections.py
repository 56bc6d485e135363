"""Top-k with ties: where scores are equal, a solution may choose other indices than the reference.

The scores are what the reference itself passes to `topk` or to an unstable sort, so a definition
need not declare anything.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TOP_K = (torch.topk, torch.Tensor.topk)
_SORTS = (torch.sort, torch.Tensor.sort, torch.argsort, torch.Tensor.argsort)
_LEAST_ROUNDING = 1e-6


@dataclass(frozen=True)
class Selection:
    scores: torch.Tensor
    indices: torch.Tensor
    dim: int
    is_ordered: bool
    rounding: float
    """The relative difference below which two scores are tied. Zero for scores that are given."""

    def is_source_of(self, output: torch.Tensor) -> bool:
        """Whether an output is its indices, or the first of them."""
        if output.is_floating_point() or not 0 < output.dim() == self.indices.dim():
            return False
        count = min(output.shape[self.dim], self.indices.shape[self.dim])
        return torch.equal(self.indices.narrow(self.dim, 0, count), output.long())

    def accepts(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        dim, in_order = self.dim, found.long().sort(self.dim).values
        if found.min() < 0 or found.max() >= self.scores.shape[dim]:
            return False
        if (in_order.diff(dim=dim) == 0).any():
            return False
        got, wanted = (self.scores.gather(dim, own.long()).double() for own in (found, expected))
        if not self.is_ordered:
            got, wanted = got.sort(dim).values, wanted.sort(dim).values
        return bool(torch.isclose(got, wanted, self.rounding, 0, equal_nan=True).all())

    def aligned(
        self, outputs: Mapping[str, torch.Tensor], indices: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Unsorted results put in order of score, so that two sides' can be compared."""
        if self.is_ordered:
            return dict(outputs)
        order = self.scores.gather(self.dim, indices.long()).argsort(dim=self.dim, stable=True)
        return {
            name: output.gather(self.dim, order) if output.shape == order.shape else output
            for name, output in outputs.items()
        }


def selections_in(
    reference: Callable[..., Any], arguments: Sequence[Any], roundoff: float
) -> list[Selection]:
    """Those that the reference makes on copies of these arguments."""
    watch = _Watch([a for a in arguments if torch.is_tensor(a)], roundoff)
    with watch:
        reference(*(a.clone() if torch.is_tensor(a) else a for a in arguments))
    return watch.selections


class _Watch(TorchFunctionMode):
    def __init__(self, inputs: Sequence[torch.Tensor], roundoff: float) -> None:
        super().__init__()
        self._inputs, self._rounding = inputs, max(2 * roundoff, _LEAST_ROUNDING)
        self.selections: list[Selection] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _TOP_K + _SORTS:
            names = (
                ["input", "k", "dim", "largest", "sorted"] if func in _TOP_K else ["input", "dim"]
            )
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            if not given.get("stable"):
                scores, indices = given["input"], result if torch.is_tensor(result) else result[1]
                is_given = any(_are_equal(scores, own) for own in self._inputs)
                rounding = 0.0 if is_given or not scores.is_floating_point() else self._rounding
                dim, is_ordered = given.get("dim", -1), given.get("sorted", True)
                self.selections.append(
                    Selection(scores.clone(), indices, dim, is_ordered, rounding)
                )
        return result


def _are_equal(scores: torch.Tensor, given: torch.Tensor) -> bool:
    is_comparable = scores.shape == given.shape and given.itemsize > 1
    return is_comparable and torch.equal(scores, given.to(scores))
