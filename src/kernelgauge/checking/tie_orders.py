"""Ties where no output shows the solution's choice, as in a fused MoE on `bfloat16` logits.

Torch leaves open which of equal scores a `topk` takes. So the reference is run with them in several
orders, and each row of an output may be that of any one run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Outputs = Mapping[str, torch.Tensor]

_PARAMETERS = {
    getattr(owner, name): ("input", *others)
    for owner in (torch, torch.Tensor)
    for name, others in {
        "topk": ("k", "dim", "largest"),
        "sort": ("dim", "descending"),
        "argsort": ("dim", "descending"),
        "kthvalue": ("k", "dim"),
        "median": ("dim",),
        "max": ("dim",),
        "min": ("dim",),
    }.items()
}
_REVERSED, _MOST_SHIFTS = -1, 8


def nearest_order(found: Outputs, run: Callable[[], Outputs | None]) -> Outputs | None:
    """The answer of `run`, the reference, that is nearest to the one found. None without ties."""
    with _BreakingTies(0) as first:
        answers = [run()]
    if first.most_tied < 2:
        return None
    shifts = range(1, min(first.most_tied, _MOST_SHIFTS))
    for shift in [*shifts, _REVERSED] if len(shifts) > 1 else shifts:
        with _BreakingTies(shift):
            answers.append(run())
    nearest = {}
    for name, got in found.items():
        if not (alike := [one[name] for one in answers if one and one[name].shape == got.shape]):
            return None
        is_by_element = got.dim() == 0 or (got.dim() == 1 and first.has_rows)
        nearest[name] = _by_rows(got, alike, 1 if is_by_element else max(1, got.shape[-1]))
    return nearest


def _by_rows(got: torch.Tensor, answers: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    gaps = ((answer.double() - got.double()).nan_to_num().abs() for answer in answers)
    best = torch.stack([gap.reshape(-1, width).sum(1) for gap in gaps]).argmin(0)
    choices = torch.stack([answer.reshape(-1, width).view(torch.uint8) for answer in answers])
    return choices[best, torch.arange(len(best))].view(answers[0].dtype).view(got.shape)


class _BreakingTies(TorchFunctionMode):
    """Equal scores come in the order of their indices, rotated by `shift` places or reversed."""

    def __init__(self, shift: int) -> None:
        super().__init__()
        self._shift = shift
        self.most_tied = 0
        """The most scores that were equal to one that was taken."""
        self.has_rows = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _PARAMETERS:
            return result
        given = dict(zip(_PARAMETERS[func], args, strict=False)) | (kwargs or {})
        name, scores, dim = func.__name__, given["input"], given.get("dim", given.get("axis", -1))
        has_indices = isinstance(result, tuple) or name == "argsort"
        if not (has_indices and scores.dim() and scores.numel()) or given.get("stable"):
            return result
        start, count = 0, given.get("k", scores.shape[dim])
        if name in ("max", "min"):  # the first wins, but a gradient may go to any
            if not scores.requires_grad:
                return result
            count = 1
        if name in ("kthvalue", "median"):
            start, count = (count - 1) // (2 if name == "median" else 1), 1
        is_descending = given.get("largest", given.get("descending", name in ("topk", "max")))
        order, tied = self._order(scores.detach().movedim(dim, -1), is_descending)
        indices = order.narrow(-1, start, count).movedim(-1, dim).contiguous()
        if count:
            self.most_tied = max(self.most_tied, int(tied.narrow(-1, start, count).max()))
        self.has_rows |= scores.dim() > 1
        if name == "argsort":
            return indices
        chosen = scores.gather(dim, indices), indices
        return type(result)([part.view(result[1].shape) for part in chosen])

    def _order(self, scores: torch.Tensor, descending: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The indices that sort the last axis, and for each how many have its score."""
        values, indices = scores.sort(dim=-1, descending=descending, stable=True)
        groups = (values != values.roll(1, -1)).cumsum(-1).contiguous()
        first = torch.searchsorted(groups, groups)
        tied = torch.searchsorted(groups, groups, right=True) - first
        rank = torch.arange(scores.shape[-1], device=scores.device) - first
        moved = tied - 1 - rank if self._shift == _REVERSED else (rank + self._shift) % tied
        return indices.gather(-1, first + moved), tied
