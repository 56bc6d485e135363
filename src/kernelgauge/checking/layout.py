"""An I/O buffer: one call's tensors in one block of memory, with a guard band around each.

guard | input | guard | input | guard | output | guard | output | guard
'------------- inputs --------------' '---------- outputs -----------'
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.utils.dlpack import from_dlpack

from kernelgauge.checking import fp4
from kernelgauge.formats import Definition, DType
from kernelgauge.formats.definition import shape_of, sizes_of
from kernelgauge.formats.dtypes import ITEM_BYTES, torch_dtype

GUARD_BYTES = 16384
_GAP_BYTE = 0x5A  # finite garbage, between the elements of a strided input
_ALIGNMENT = 512  # what torch's GPU allocator gives


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. An axis of size 1 can have any stride, which `view` refuses."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def copy_with_strides(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """`clone` and `to` would make a slice or an expanded tensor contiguous."""
    if tensor.is_contiguous():
        return tensor.to(device, copy=True)
    items = tensor.as_strided((_extent(tensor.shape, tensor.stride()),), (1,))
    return items.to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Span:
    """Where one tensor lies in a buffer."""

    name: str
    start: int
    shape: tuple[int, ...]
    dtype: DType
    constant: bool = False
    strides: tuple[int, ...] = ()
    """In elements, unless it is contiguous."""
    variable_size: bool = False
    """Each call has a shape of its own, and its elements come first in this flat room."""

    def __hash__(self) -> int:
        return hash(self.name)  # hashing every field shows in a batch's time

    @functools.cached_property
    def size(self) -> int:
        elements = math.prod(self.shape)
        if self.strides and elements:
            elements = _extent(self.shape, self.strides)
        return elements * ITEM_BYTES[self.dtype]

    @property
    def end(self) -> int:
        return self.start + self.size

    def bytes_in(self, buffers: torch.Tensor) -> torch.Tensor:
        return buffers[..., self.start : self.end]

    def typed(self, data: torch.Tensor) -> torch.Tensor:
        """View this tensor's bytes as its type and shape, keeping any leading axis."""
        shape, dtype = (*data.shape[:-1], *self.shape), torch_dtype(self.dtype)
        if not data.numel():
            return data.new_empty(shape, dtype=dtype)
        items = data.view(dtype)
        if self.strides:
            return items.as_strided(shape, (*items.stride()[:-1], *self.strides))
        return items.view(shape)

    def view(self, buffers: torch.Tensor) -> torch.Tensor:
        return self.typed(self.bytes_in(buffers))

    def detached(self, buffer: torch.Tensor) -> torch.Tensor:
        """The same memory, but through DLPack: a storage and a version counter of its own."""
        return self.typed(from_dlpack(torch._C._to_dlpack(self.bytes_in(buffer))))

    def store(self, buffer: torch.Tensor, tensor: torch.Tensor) -> None:
        """Write a contiguous tensor's values into a buffer, or into each of several."""
        if not self.strides:
            self.bytes_in(buffer).copy_(bytes_of(tensor))
            return
        self.bytes_in(buffer).fill_(_GAP_BYTE)
        once = (..., *(slice(None) if stride else slice(1) for stride in self.strides))
        self.view(buffer)[once].copy_(tensor[once])

    def numbers(self, data: torch.Tensor) -> torch.Tensor:
        """As `typed`, in a type that torch computes with: FP4 unpacked, unsigned as int64."""
        if self.dtype is DType.FLOAT4_E2M1:
            return fp4.unpack(data.view(*data.shape[:-1], *(self.shape or (1,))))
        is_rare = self.dtype in (DType.UINT16, DType.UINT32, DType.UINT64)
        values = self.typed(data).contiguous() if self.strides else self.typed(data)
        return values.long() if is_rare else values

    def of_call(self, values: torch.Tensor, shapes: Mapping[str, Sequence[int]]) -> torch.Tensor:
        """One call's numbers, in the shape that it gave them."""
        if not self.variable_size:
            return values
        return values[: math.prod(shapes[self.name])].view(shapes[self.name])


@dataclass(frozen=True)
class Layout:
    inputs: tuple[Span, ...]
    """The tensor inputs; Python scalars are not in a buffer."""
    outputs: tuple[Span, ...]
    input_bytes: int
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
    at = input_bytes = GUARD_BYTES
    for name, spec in (definition.inputs | definition.outputs).items():
        is_input, shape = name in definition.inputs, shape_of(definition, spec, axes)
        if is_input and shape is None:
            continue
        strides = tuple(sizes_of(definition, axes)[axis] for axis in spec.strides or ())
        room = (math.prod(shape or ()),) if spec.variable_size else tuple(shape or ())
        span = Span(name, at, room, spec.dtype, name in constants, strides, spec.variable_size)
        (inputs if is_input else outputs).append(span)
        at = -(-span.end // _ALIGNMENT) * _ALIGNMENT + GUARD_BYTES
        input_bytes = at if is_input else input_bytes
    return Layout(tuple(inputs), tuple(outputs), input_bytes, at)
