"""A frame: one call's tensors in one block of memory, with a guard band around each.

guard | input | guard | input | guard | output | guard | output | guard
'----------- head ------------------' '------------ tail -------------'
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from kernelgauge.checking import fp4
from kernelgauge.formats import Definition, DType
from kernelgauge.formats.definition import shape_of
from kernelgauge.formats.dtypes import ITEM_BYTES, torch_dtype

GUARD_BYTES = 16384
_ALIGNMENT = 512  # what torch's GPU allocator gives


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. An axis of size 1 can have any stride, which `view` refuses."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@dataclass(frozen=True)
class Span:
    """Where one tensor lies in a frame."""

    name: str
    start: int
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def end(self) -> int:
        return self.start + self.size

    def bytes_in(self, frames: torch.Tensor) -> torch.Tensor:
        return frames[..., self.start : self.end]

    def typed(self, data: torch.Tensor) -> torch.Tensor:
        """View this tensor's bytes as its type and shape, keeping any leading axis."""
        shape, dtype = (*data.shape[:-1], *self.shape), torch_dtype(self.dtype)
        if not data.numel():
            return data.new_empty(shape, dtype=dtype)
        return data.view(dtype).view(shape)

    def view(self, frames: torch.Tensor) -> torch.Tensor:
        return self.typed(self.bytes_in(frames))

    def numbers(self, data: torch.Tensor) -> torch.Tensor:
        """As `typed`, in a type that torch computes with: FP4 unpacked, unsigned as int64."""
        if self.dtype is DType.FLOAT4_E2M1:
            return fp4.unpack(data.view(*data.shape[:-1], *(self.shape or (1,))))
        is_rare = self.dtype in (DType.UINT16, DType.UINT32, DType.UINT64)
        return self.typed(data).long() if is_rare else self.typed(data)


@dataclass(frozen=True)
class Layout:
    inputs: tuple[Span, ...]
    """The tensor inputs; Python scalars are not in a frame."""
    outputs: tuple[Span, ...]
    head: int
    size: int

    def guards(self) -> list[tuple[int, int]]:
        """The start and end of each band. A band begins at its tensor's very next byte."""
        spans = self.inputs + self.outputs
        starts = [0, *(span.end for span in spans)]
        return list(zip(starts, [*(span.start for span in spans), self.size], strict=True))

    def locate(self, offset: int) -> str:
        """Say in words where a byte of a guard band is."""
        spans = self.inputs + self.outputs
        span = min(spans, key=lambda s: max(s.start - offset, offset - s.end + 1))
        what = f'{"input" if span in self.inputs else "output"} "{span.name}"'
        if offset < span.start:
            return f"{span.start - offset} bytes before the start of {what}"
        gap = f", {offset - span.end} bytes beyond it" if offset > span.end else ""
        return f"past the end of {what}{gap}"


def lay_out(definition: Definition, axes: Mapping[str, int], constants: Collection[str]) -> Layout:
    inputs: list[Span] = []
    outputs: list[Span] = []
    at = head = GUARD_BYTES
    for name, spec in (definition.inputs | definition.outputs).items():
        is_input, shape = name in definition.inputs, shape_of(definition, spec, axes)
        if is_input and shape is None:
            continue
        span = Span(name, at, tuple(shape or ()), spec.dtype, name in constants)
        (inputs if is_input else outputs).append(span)
        at = -(-span.end // _ALIGNMENT) * _ALIGNMENT + GUARD_BYTES
        head = at if is_input else head
    return Layout(tuple(inputs), tuple(outputs), head, at)
