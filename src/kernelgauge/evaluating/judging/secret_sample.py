"""The few bytes of an output that the judge reads before it stops its clock."""

import random

import torch

from kernelgauge.backends.base import Block
from kernelgauge.checking.layout import Span, bytes_of
from kernelgauge.evaluating.judging.reference_call import Outputs

Pieces = list[tuple[int, int]]
"""Each one's offset in an output, and its size."""

_COUNT, _PIECE_BYTES = 64, 16
_secret = random.SystemRandom()


def random_pieces(size: int) -> Pieces:
    offsets = (_secret.randrange(0, size, _PIECE_BYTES) for _ in range(_COUNT if size else 0))
    return [(offset, min(_PIECE_BYTES, size - offset)) for offset in offsets]


def pieces_of(span: Span, buffer: torch.Tensor, expected: Outputs, is_input: bool) -> Pieces:
    """Random ones, and more among those that the call must change, since these may be few.

    They are changed if they differ from the input in `buffer`, or for an output from zero.
    """
    values, anywhere = expected[span.name], random_pieces(span.size)
    count = values.nbytes // _PIECE_BYTES
    is_as_stored = values.nbytes == span.size or (span.variable_size and values.nbytes < span.size)
    if not (count and is_as_stored and values.device == buffer.device):
        return anywhere

    def words(data: torch.Tensor) -> torch.Tensor:
        data = data[: count * _PIECE_BYTES]
        return (data.clone() if data.storage_offset() % 8 else data).view(torch.int64).view(-1, 2)

    after = words(bytes_of(values.contiguous()))
    changed = (after != (words(span.bytes_in(buffer)) if is_input else 0)).any(1)
    totals = changed.cumsum(0, dtype=torch.int32)
    total = int(totals[-1])
    ranks = [_secret.randint(1, total) for _ in range(_COUNT if total else 0)]
    chosen = torch.searchsorted(totals, totals.new_tensor(ranks)).tolist()
    return anywhere + [(index * _PIECE_BYTES, _PIECE_BYTES) for index in chosen]


class SecretSample:
    def __init__(self, pieces: Pieces, device: torch.device) -> None:
        self._pieces = pieces
        self._memory = torch.empty(len(pieces) * _PIECE_BYTES, dtype=torch.uint8, device=device)

    def blocks(self, output: int) -> list[Block]:
        """For taking it from the output at this address, or for comparing it with that."""
        start = self._memory.data_ptr()
        return [
            (start + number * _PIECE_BYTES, output + offset, size)
            for number, (offset, size) in enumerate(self._pieces)
        ]
