"""Valid changes to recorded inputs, so that an answer or a plan kept from before goes stale."""

import re
from collections.abc import Mapping

import torch

from kernelgauge.formats import Definition

_PAGE_NUMBERS = re.compile(r"(kv|page|block)s?_(indices|index|ids|tables?)$")
_OFFSETS = re.compile(r"indptr$|^cu_seqlens")


def vary(
    definition: Definition, recorded: Mapping[str, torch.Tensor], generator: torch.Generator
) -> dict[str, torch.Tensor]:
    """New values for those inputs that can be changed safely. Integers are known by name."""
    changed = {}
    integers = {name: t for name, t in recorded.items() if not t.is_floating_point()}
    # Sequences can swap places only if no other integer input describes them one by one.
    can_reorder = all(
        tensor.dim() == 1 and (_OFFSETS.search(name) or _PAGE_NUMBERS.search(name))
        for name, tensor in integers.items()
    )
    for name, tensor in recorded.items():
        axes = definition.inputs[name].shape or []
        if not tensor.numel():
            continue
        if name not in integers:
            has_batch = len(axes) > 1 and axes[0] in definition.var_axes and axes[0] not in axes[1:]
            changed[name] = _perturbed(tensor, has_batch, generator)
        elif _OFFSETS.search(name) and can_reorder:
            changed[name] = tensor[0] + tensor[-1] - tensor.flip(0)
        elif _PAGE_NUMBERS.search(name):
            changed[name] = _renumbered(tensor, generator)
    return changed


def _perturbed(tensor: torch.Tensor, has_batch: bool, generator: torch.Generator) -> torch.Tensor:
    """Rows rotated and all values shrunk alike, which keeps signs, zeros, order and symmetry."""
    if tensor.itemsize == 1:  # quantised values belong with their scales
        return tensor.clone()
    if has_batch:
        tensor = tensor.roll(1, 0)
    sums = tensor.sum(-1, dtype=torch.float32)
    if bool((tensor >= 0).all()) and bool(((sums - 1).abs() < 0.02).all()):  # probabilities
        return tensor.clone()
    factor = 0.5 + 0.25 * float(torch.rand((), device=tensor.device, generator=generator))
    return tensor * factor


def _renumbered(pages: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The pages in use permuted, which keeps sharing and negative padding as they are."""
    used = pages >= 0
    numbers, which = pages[used].unique(return_inverse=True)
    order = torch.randperm(len(numbers), device=pages.device, generator=generator)
    renumbered = pages.clone()
    renumbered[used] = numbers[order][which]
    return renumbered
