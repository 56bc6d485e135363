"""Counts the bytes and operations that a reference's result needs, by watching one call.

Temporaries count for nothing, since a fused kernel has none. Nor does what the reference computes
and then drops, such as a whole cache cast to float32 before a few of its pages are picked.

An operator's rule looks at one call as it happens, and returns its step back. Steps run last to
first. Each passes the need for its results on to its inputs, and returns the operations that those
results took. A step keeps no tensor of the reference's but indices and masks.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelgauge.checking.dataflow import OperatorMode, operator_of, tensors_in
from kernelgauge.checking.layout import bytes_of
from kernelgauge.formats import DType
from kernelgauge.limits.computing_rules import (
    MOVES,
    along,
    attention,
    opaque,
    pointwise,
    product,
    recurrent,
    unknown,
)
from kernelgauge.limits.moving_rules import constant, gather, joined, picked, rearranged, scatter
from kernelgauge.limits.needed_elements import SECTOR_BYTES, Buffer, View, count_set, sectors_of
from kernelgauge.limits.operator_call import Call, Step, Uncountable

_MOST_STEPS = 50_000
_MOST_KEPT_BYTES = 1 << 31
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HALVES = {torch.float16: DType.FLOAT16, torch.bfloat16: DType.BFLOAT16}
_NAMES: dict[Callable[[Call], Step], str] = {
    constant: """fill zero empty_like zeros_like ones_like full_like new_empty new_empty_strided
        new_zeros new_ones new_full rand_like randn_like randint_like normal uniform""",
    pointwise: " ".join(MOVES),
    along: """sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean
        linalg_vector_norm logsumexp _softmax _safe_softmax _log_softmax cumsum cumprod sort
        topk""",
    product: "mm bmm mv dot addmm baddbmm addmv _addmm_activation _int_mm _scaled_mm",
    gather: "index _unsafe_index index_select embedding gather take masked_select",
    scatter: """index_put _index_put_impl index_copy index_fill index_add index_reduce scatter
        scatter_add scatter_reduce""",
    picked: "nll_loss_forward nll_loss2d_forward trace",
    joined: "cat stack",
    rearranged: "repeat flip roll constant_pad_nd",
    recurrent: "_cudnn_rnn mkldnn_rnn_layer",
    unknown: """grid_sampler_2d grid_sampler_3d cudnn_grid_sampler searchsorted bucketize
        _embedding_bag _embedding_bag_forward_only _trilinear _cdist_forward _euclidean_dist addbmm
        _grouped_mm _scaled_grouped_mm _scaled_mm_v2 _weight_int4pack_mm _weight_int8pack_mm
        _native_multi_head_attention _transformer_encoder_layer_fwd _flash_attention_forward
        _efficient_attention_forward""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
_MAKE_MASKS = {"where", "masked_fill", "tril", "triu", "diag_embed", "eye"}


@dataclass(frozen=True)
class Work:
    reads: dict[int, int]
    """Bytes, for each tensor argument by its position."""
    buffers: dict[int, Buffer]
    """Which bytes those are. Their masks can be large."""
    written_bytes: int
    flops: int
    held_bytes: int = 0
    """Read from tensors that the reference keeps for itself, such as a module's weights."""
    multiplied_in: frozenset[DType] = frozenset()
    """The 16-bit types of its products. Under autocast, no input need have them."""

    @property
    def read_bytes(self) -> int:
        return sum(self.reads.values()) + self.held_bytes


def count(
    reference: Callable[..., Any], arguments: Sequence[Any], in_place: Sequence[int] = ()
) -> Work:
    """Raises Uncountable. The arguments at the positions `in_place` are results too."""
    copies, tape = copies_of(arguments), _Tape()
    inputs = {at: tape.view(copy) for at, copy in enumerate(copies) if torch.is_tensor(copy)}
    with tape:
        returned = reference(*copies)
    reused = tape.written - {inputs[at].buffer for at in in_place}  # as room for an output
    given = {view.buffer for view in inputs.values()} - reused
    results = [tape.view(tensor) for tensor in tensors_in(returned)]
    made = [view for view in results if view.buffer not in given]  # a view of an input is free
    written_bytes = sum(view.distinct_bytes for view in dict.fromkeys(made))
    for view in made:
        view.add()
    for at in in_place:
        changed = _changed(arguments[at], copies[at])
        inputs[at].add(changed.view(inputs[at].shape))
        sectors = count_set(sectors_of(changed, inputs[at].item_bytes))
        written_bytes += min(SECTOR_BYTES * sectors, inputs[at].distinct_bytes)
    del returned, copies
    flops = sum(step() for step in reversed(tape.steps))
    reads = {at: view.buffer.needed_bytes() for at, view in inputs.items()}
    if written_bytes and inputs and not any(reads.values()):
        raise Uncountable("the reference reads its inputs through none of torch's operators")
    buffers = {at: view.buffer for at, view in inputs.items()}
    held_bytes = sum(buffer.needed_bytes() for buffer in tape.held)
    return Work(
        reads, buffers, written_bytes, round(flops), held_bytes, frozenset(tape.multiplied_in)
    )


def copies_of(arguments: Sequence[Any]) -> list[Any]:
    return [value.clone() if torch.is_tensor(value) else value for value in arguments]


def _changed(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """By bits, so that a NaN equals itself."""
    kind = _INTEGERS[before.itemsize]
    return bytes_of(before.contiguous()).view(kind) != bytes_of(after.contiguous()).view(kind)


class _Schema(NamedTuple):
    parameters: list[str]
    outs: list[str]
    """The parameters that only take results."""
    mutates: bool


@functools.cache
def _schema(operator: Any) -> _Schema:
    schema = operator._schema
    return _Schema(
        [parameter.name for parameter in schema.arguments],
        [parameter.name for parameter in schema.arguments if parameter.is_out],
        schema.is_mutable,
    )


class _Tape(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.held: list[Buffer] = []
        self.written: set[Buffer] = set()
        self.multiplied_in: set[DType] = set()
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._kept_bytes = 0

    def dispatch(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        schema, (name, is_view, _) = _schema(func), operator_of(func)
        returned = func(*args, **kwargs)
        if name == "lift_fresh":  # a literal from `torch.tensor`, not a weight
            self.view(returned)
        if is_view:
            return returned
        arguments = dict(zip(schema.parameters, args, strict=False))
        arguments |= {name: value for name, value in kwargs.items() if name not in schema.outs}
        results = list(tensors_in(returned))
        self._record(Call(func, name, arguments, results, self.view, self._keep), schema)
        return returned

    def _record(self, call: Call, schema: _Schema) -> None:
        sources = [self.view(tensor, is_read=True).buffer for tensor in call.inputs]
        targets = [self.view(tensor).buffer for tensor in call.results]
        if targets and not schema.mutates and all(target in sources for target in targets):
            return  # a view, though its schema does not say so
        if len(self.steps) >= _MOST_STEPS:
            raise Uncountable(f"the reference calls more than {_MOST_STEPS:,} operators")
        rule = rule_for(call.operator, call.name)
        self.steps.append(rule(call))
        if rule in (product, attention) or call.name == "convolution":
            self.multiplied_in |= {_HALVES[t.dtype] for t in call.inputs if t.dtype in _HALVES}
        self.written.update(targets if schema.mutates else ())
        for target in targets if yields_mask(call) else ():
            target.masked = True

    def view(self, tensor: torch.Tensor, is_read: bool = False) -> View:
        if tensor.layout is not torch.strided:
            raise Uncountable("the reference uses sparse tensors")
        storage, width = tensor.untyped_storage(), tensor.itemsize
        buffer = self._buffers.get(storage)
        if buffer is None:
            is_mask = tensor.dtype is torch.bool
            buffer = self._buffers[storage] = Buffer(0, width, tensor.device, is_mask)
            if is_read:
                self.held.append(buffer)
        buffer.size_bytes = max(buffer.size_bytes, storage.nbytes())
        buffer.grain_bytes = min(buffer.grain_bytes, width)
        offset = int(tensor.storage_offset())
        return View(buffer, tuple(tensor.shape), tensor.stride(), offset, width)

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        self._kept_bytes += tensor.nbytes
        if self._kept_bytes > _MOST_KEPT_BYTES:
            raise Uncountable("the reference's masks and indices are too large to follow")
        return tensor


def rule_for(operator: Any, name: str) -> Callable[[Call], Step]:
    if operator.namespace != "aten":
        raise Uncountable(f"the reference calls `{operator}`, which is not one of torch's own")
    if name.startswith("_scaled_dot_product"):
        return attention
    if name not in _RULES and name.lstrip("_").startswith("linalg"):
        return unknown
    return _RULES.get(name, pointwise if torch.Tag.pointwise in operator.tags else opaque)


def yields_mask(call: Call) -> bool:
    """Whether its results have zeros by design. Those of a mask last until the next product."""
    if call.name in _MAKE_MASKS:
        return True
    ends_them = rule_for(call.operator, call.name) in (product, attention, constant)
    return not ends_them and any(map(call.is_masked, call.inputs))
