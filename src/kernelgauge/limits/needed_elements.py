"""Which elements of each tensor a result depends on.

Most tensors are needed whole or not at all, and cost nothing here. The others get a mask.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

SECTOR_BYTES = 32
"""The least that a memory moves at a time."""

_COUNTED_AT_ONCE = 1 << 26

Painter = Callable[[torch.Tensor], object]
"""Changes the mask of a view, in place."""


@dataclass(eq=False)
class Buffer:
    """Stands for a tensor's storage, without keeping that alive."""

    size_bytes: int
    grain_bytes: int
    """The narrowest type that it was viewed as. A mask has one entry for each."""
    device: torch.device
    masked: bool = False
    """Its values have been through a mask, so that its zeros are there by design."""
    need: bool | torch.Tensor = False

    def needed_sectors(self) -> torch.Tensor | None:
        """None where all or none are."""
        return None if isinstance(self.need, bool) else sectors_of(self.need, self.grain_bytes)

    def needed_bytes(self) -> int:
        if (sectors := self.needed_sectors()) is None:
            return self.size_bytes * (self.need is True)
        return min(SECTOR_BYTES * count_set(sectors), self.size_bytes)


@dataclass(frozen=True)
class Need:
    """The needed elements of one view."""

    share: float
    mask: torch.Tensor | None = None
    """None where the share is 0 or 1."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    item_bytes: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct_bytes(self) -> int:
        """An expanded axis has its elements once."""
        return self.numel and self.item_bytes * math.prod(self._stored_shape)

    def take(self) -> Need:
        """What is needed of the values that a step wrote here. Earlier ones are gone."""
        need = self.buffer.need
        if need is False or not self.numel:
            return Need(0)
        if need is True and self._is_all_of_buffer:
            self.buffer.need = False
            return Need(1)
        grains = self._grains()
        mask = grains[..., 0].clone() if grains.shape[-1] == 1 else grains.any(-1)
        if self._is_all_of_buffer:
            self.buffer.need = False
        else:
            grains.fill_(False)
        share = count_set(mask) / mask.numel()
        return Need(share, mask.expand(self.shape) if 0 < share < 1 else None)

    def add(self, mask: torch.Tensor | None = None) -> None:
        """Need these elements too, or with None all. The mask and the view must broadcast."""
        if self.buffer.need is True or not self.numel:
            return
        if mask is None and self._is_all_of_buffer:
            self.buffer.need = True
        elif mask is None:
            self._grains().fill_(True)
        else:
            self._grains().logical_or_(_folded(mask, self._stored_shape)[..., None])

    def paint(self, painter: Painter) -> None:
        """Need the elements that `painter` sets."""
        if self.buffer.need is True or not self.numel:
            return
        if self._is_plain:
            painter(self._grains()[..., 0])
        else:
            mask = torch.zeros(self.shape, dtype=torch.bool, device=self.buffer.device)
            painter(mask)
            self.add(mask)

    def erase(self, painter: Painter) -> None:
        """No longer need the elements that `painter` clears."""
        for grain in self._grains().unbind(-1) if self._stored_shape == self.shape else ():
            painter(grain)

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def _is_plain(self) -> bool:
        return self._stored_shape == self.shape and self.item_bytes == self.buffer.grain_bytes

    @property
    def _is_all_of_buffer(self) -> bool:
        return self.distinct_bytes == self.buffer.size_bytes

    def _grains(self) -> torch.Tensor:
        """The buffer's mask in this view's shape, and a last axis for the grains of an element."""
        buffer = self.buffer
        if isinstance(buffer.need, bool):
            length = buffer.size_bytes // buffer.grain_bytes
            buffer.need = torch.full((length,), buffer.need, dtype=torch.bool, device=buffer.device)
        width = self.item_bytes // buffer.grain_bytes
        strides = [step * width for step in self.strides]
        return buffer.need.as_strided(
            (*self._stored_shape, width), (*strides, 1), self.offset * width
        )


def _folded(mask: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Undo broadcasting: an element is needed if any of its copies is."""
    extra = mask.dim() - len(shape)
    for axis, size in enumerate(mask.shape):
        if size != 1 and (axis < extra or shape[axis - extra] == 1):
            mask = mask.any(axis, keepdim=True)
    return mask[(0,) * extra] if extra > 0 else mask


def count_set(mask: torch.Tensor) -> int:
    """In parts, because counting widens each entry to eight bytes."""
    if mask.numel() <= _COUNTED_AT_ONCE:
        return int(mask.count_nonzero())
    longest = max(range(mask.dim()), key=mask.size)
    return sum(map(count_set, mask.chunk(2, longest)))


def sectors_of(mask: torch.Tensor, grain_bytes: int) -> torch.Tensor:
    """For each sector of a flat mask, whether it has an entry set."""
    width = SECTOR_BYTES // grain_bytes
    whole = len(mask) // width * width
    sectors = mask[:whole].view(-1, width).any(1)
    return sectors if whole == len(mask) else torch.cat([sectors, mask[whole:].any()[None]])
