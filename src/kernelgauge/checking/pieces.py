"""Works on a very large tensor a piece at a time, so that temporaries stay small."""

import math
from dataclasses import dataclass

import torch

ELEMENTS_AT_ONCE = 1 << 26
_KEY_WORDS = 1 << 16


@dataclass(frozen=True)
class Piece:
    """Whole rows of one call's tensor, or part of a row that is too long."""

    start: int
    end: int
    width: int
    shape: torch.Size

    def of(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        if self.end - self.start < self.shape.numel():
            tensor = tensor.reshape(-1)[self.start : self.end]
            tensor = tensor.view(-1, self.width) if self.width <= ELEMENTS_AT_ONCE else tensor
        return tensor.to(device)


def row_width(shape: torch.Size) -> int:
    """One column alone is read as one row."""
    return next((size for size in reversed(shape) if size > 1), 1)


def pieces_of(shape: torch.Size) -> list[Piece]:
    """Of nearly equal size. A tensor that is not very large is its own one piece."""
    count, width = shape.numel(), row_width(shape)
    unit = width if width <= ELEMENTS_AT_ONCE else 1
    parts = max(1, min(count // unit, -(-count // ELEMENTS_AT_ONCE)))
    ends = [count // unit * part // parts * unit for part in range(parts + 1)]
    return [Piece(ends[part], ends[part + 1], width, shape) for part in range(parts)]


def sample_of(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """At most `count` elements, evenly spread from the first on, and from all columns."""
    step = -(-tensor.numel() // count)
    while math.gcd(step, tensor.numel()) > 1:
        step += 1
    return tensor.reshape(-1)[:: max(1, step)]


class Fingerprints:
    """Sums of a tensor's words under secret weights, which stand in for a copy of it.

    A change goes unnoticed with a chance below one in 2**32.
    """

    def __init__(self, generator: torch.Generator) -> None:
        shape, device = (_KEY_WORDS,), generator.device
        self._key = torch.randint(-(2**63), 2**63 - 1, shape, device=device, generator=generator)

    def of(self, data: torch.Tensor) -> torch.Tensor:
        """`data` is bytes, a multiple of four of them."""
        words = data.view(torch.int32)
        whole = len(words) // _KEY_WORDS * _KEY_WORDS
        blocks = words[:whole].view(-1, _KEY_WORDS).split(max(1, ELEMENTS_AT_ONCE // _KEY_WORDS))
        rest = words[whole:] * self._key[: len(words) - whole]
        return torch.cat([*((block * self._key).sum(1) for block in blocks), rest.sum()[None]])
