"""For each kind of torch operator: what it needs of its inputs, and what it computes.

A rule looks at one call as it happens, and returns its step back. Steps run last to first. Each
passes the need for its results on to its inputs, and returns the operations that those results
took. A step keeps no tensor of the reference's but indices and masks.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgauge.limits.needs import View, count_set

Step = Callable[[], float]

# An additive mask below this leaves nothing of its entry after a softmax.
_MASKED_OUT = -9000.0


class Uncountable(BaseException):
    """The work can't be known. No Exception, so that a reference's own `try` lets it through."""


@dataclass
class Call:
    operator: Any
    name: str
    """Without the overload, and without the underscore of an in-place variant."""
    arguments: dict[str, Any]
    """By the names in the operator's schema, without `out`."""
    results: list[torch.Tensor]
    view: Callable[[torch.Tensor], View]
    keep: Callable[[torch.Tensor], torch.Tensor]
    """Takes a tensor that the step will hold on to."""

    @functools.cached_property
    def inputs(self) -> list[torch.Tensor]:
        return list(tensors_in(list(self.arguments.values())))

    def views(self, *but: str) -> list[View]:
        rest = [value for name, value in self.arguments.items() if name not in but]
        return [self.view(tensor) for tensor in tensors_in(rest)]

    def is_masked(self, tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and self.view(tensor).buffer.masked


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _need_all(views: Sequence[View]) -> None:
    for view in views:
        view.add()


def _both(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second.to(first.device)


def _on(view: View, mask: torch.Tensor | None) -> torch.Tensor | None:
    """An operator may take a scalar from, or copy to, another device."""
    return None if mask is None else mask.to(view.buffer.device)


def _density(mask: torch.Tensor) -> float:
    return count_set(mask) / max(1, mask.numel())


def constant(call: Call) -> Step:
    """Fills and factories read nothing but the value."""
    results = [call.view(result) for result in call.results]
    values = call.views("self")

    def back() -> float:
        if sum(result.take().share for result in results):
            _need_all(values)
        return 0

    return back


def pointwise(call: Call) -> Step:
    results = [call.view(result) for result in call.results]
    gates = _gates(call)
    reads = [
        (call.view(value), gates.get(name))
        for name, value in call.arguments.items()
        if isinstance(value, torch.Tensor) and (call.name, name) != ("copy", "self")
    ]
    computes = call.name not in _MOVES and call.results[0].is_floating_point()

    def back() -> float:
        flops = 0.0
        for result in results:
            need = result.take()
            for view, gate in reads if need.share else ():
                view.add(_on(view, _both(need.mask, gate)))
            flops += computes * need.share * result.numel
        return flops

    return back


def _gates(call: Call) -> dict[str, torch.Tensor]:
    """For the arguments that a mask hides in part, the elements that get through."""
    given, gates = call.arguments, {}
    if call.name == "where":
        gates = {"self": given["condition"] != 0, "other": given["condition"] == 0}
    elif call.name == "masked_fill":
        gates = {"self": ~given["mask"]}
    elif call.name in ("tril", "triu"):
        ones = torch.ones(given["self"].shape[-2:], dtype=torch.bool, device=given["self"].device)
        gates = {"self": getattr(ones, call.name)(given.get("diagonal", 0))}
    elif call.name in ("mul", "add"):
        for name, partner in (("self", given["other"]), ("other", given["self"])):
            if call.is_masked(partner) and call.name == "mul":
                gates[name] = partner != 0
            elif call.is_masked(partner) and partner.is_floating_point():
                gates[name] = partner > _MASKED_OUT
    return {name: call.keep(gate) for name, gate in gates.items()}


def along(call: Call) -> Step:
    """Reductions, scans and sorts: a result needs all of its input along the given axes."""
    source = call.view(call.arguments["self"])
    results, others = [call.view(result) for result in call.results], call.views("self")
    given, rank = call.arguments.get("dim"), len(source.shape)
    if given is None and call.name in ("sort", "topk"):
        given = -1
    listed = [given] if isinstance(given, int) else given or range(rank)
    axes = sorted({axis % rank for axis in listed}) if rank else []
    kept = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    flops = _operations(call)

    def back() -> float:
        shares = []
        for need in (result.take() for result in results):
            mask = need.mask
            if mask is not None:
                for axis in axes if mask.dim() == rank else ():
                    mask = mask.any(axis, keepdim=True)
                mask = mask.reshape(kept)
            if need.share:
                source.add(mask)
                _need_all(others)
            shares.append(need.share)
        return max(shares) * flops

    return back


def product(call: Call) -> Step:
    """Matrix products. An entry that a mask has made zero costs nothing, nor does its partner."""
    left, right = call.inputs[1:3] if "add" in call.name else call.inputs[:2]
    result, views = call.view(call.results[0]), [call.view(left), call.view(right)]
    addends = [call.view(call.inputs[0])] * ("add" in call.name)
    scales = [call.view(tensor) for tensor in call.inputs[2 + len(addends) :]]
    flops = 2.0 * result.numel * left.shape[-1]
    are_matrices = left.dim() > 1 and right.dim() > 1
    used: list[torch.Tensor | None] = [None, None]
    for side, (factor, axis) in enumerate(((left, -2), (right, -1))):
        if are_matrices and call.is_masked(factor) and factor.itemsize > 1:
            present = factor != 0
            flops *= _density(present)
            if not (inner := present.any(axis, keepdim=True).mT).all():
                used[1 - side] = call.keep(inner)

    def back() -> float:
        need = result.take()
        if not need.share:
            return 0
        for view, axis, inner in zip(views, (-1, -2), used, strict=True):
            outer = None
            if need.mask is not None and are_matrices:
                outer = need.mask.any(axis, keepdim=True)
            view.add(_both(None if outer is None or outer.all() else outer, inner))
        for addend in addends:
            addend.add(need.mask)
        _need_all(scales)
        return flops * need.share

    return back


def attention(call: Call) -> Step:
    """The fused forms of `scaled_dot_product_attention`, on [batch, heads, tokens, width]."""
    given = call.arguments
    query, key, value = given["query"], given["key"], given["value"]
    rows, columns = query.shape[-2], key.shape[-2]
    seen = None
    if (bias := given.get("attn_mask", given.get("attn_bias"))) is not None:
        seen = bias if bias.dtype is torch.bool else bias > _MASKED_OUT
        seen = seen[(None,) * (4 - seen.dim())]
    if given.get("is_causal"):
        tokens = torch.arange(max(rows, columns), device=query.device)
        seen = _both(seen, (tokens[:rows, None] >= tokens[:columns])[None, None])
    pairs = math.prod(query.shape[:-1]) * columns * (1 if seen is None else _density(seen))
    flops: float = 2 * pairs * (query.shape[-1] + value.shape[-1])
    used = None if seen is None else call.keep(seen.any(2).any(1)[:, None, :, None])
    cache, others = [call.view(key), call.view(value)], call.views("key", "value")
    result, name = call.view(call.results[0]), call.name

    def back() -> float:
        if share := _most_of([result], name):
            for view in cache:
                view.add(used)
            _need_all(others)
        return share * flops

    return back


def gather(call: Call) -> Step:
    source_name = "weight" if call.name == "embedding" else "self"
    source, result = call.view(call.arguments[source_name]), call.view(call.results[0])
    others, name = call.views(source_name), call.name
    indices, axis = _indices(call), call.arguments.get("dim", 0)

    def back() -> float:
        need = result.take()
        if not need.share:
            return 0
        device = source.buffer.device
        values = torch.ones((), dtype=torch.bool, device=device) if need.mask is None else need.mask
        adds = need.mask is not None  # an index may repeat, needed in one place only
        if name == "gather":
            spread = values.expand(result.shape)
            source.paint(lambda mask: mask.scatter_add_(axis, indices[0], spread))
        elif name == "take":
            spread = values.expand(result.shape)
            source.paint(lambda mask: mask.put_(indices[0], spread, accumulate=True))
        else:
            source.paint(lambda mask: torch.ops.aten.index_put_(mask, indices, values, adds))
        _need_all(others)
        return 0

    return back


def scatter(call: Call) -> Step:
    """What is not overwritten stays as it was, in place or in a copy."""
    given, name = call.arguments, call.name
    target, result = call.view(given["self"]), call.view(call.results[0])
    others, indices, axis = call.views("self"), _indices(call), given.get("dim", 0)
    combines = "add" in name or bool(given.get("accumulate") or given.get("reduce"))
    flops = combines * call.results[0].is_floating_point() * others[-1].numel

    def clear(mask: torch.Tensor) -> None:
        if name == "scatter":
            mask.scatter_(axis, indices[0], False)
        else:
            torch.ops.aten.index_put_(mask, indices, mask.new_zeros(()))

    def back() -> float:
        if result.buffer.need is False:
            return 0
        if not combines:
            result.erase(clear)
        if target.buffer is not result.buffer and (need := result.take()).share:
            target.add(need.mask)
        _need_all(others)
        return flops

    return back


def _indices(call: Call) -> list[Any]:
    """A call's indices as `index_put_` takes them; those of `gather` and the like stand alone."""
    given = call.arguments
    listed: Any = given.get("indices", given.get("index", given.get("mask")))
    if call.name.startswith("index_") and "dim" in given:
        listed = [None] * (given["dim"] % max(1, given["self"].dim())) + [listed.reshape(-1)]
    listed = listed if isinstance(listed, list | tuple) else [listed]
    return [None if index is None else call.keep(index.clone()) for index in listed]


def joined(call: Call) -> Step:
    result = call.view(call.results[0])
    axis = call.arguments.get("dim", 0) % len(result.shape)
    parts = [view for view in call.views() if view.numel]
    sizes = [1 if call.name == "stack" else part.shape[axis] for part in parts]

    def back() -> float:
        need = result.take()
        if need.mask is not None:
            for part, mask in zip(parts, need.mask.split(sizes, axis), strict=True):
                part.add(mask.reshape(part.shape))
        elif need.share:
            _need_all(parts)
        return 0

    return back


def rearranged(call: Call) -> Step:
    """Operators that only move elements show where each went when they move its number."""
    source, result = call.view(call.arguments["self"]), call.view(call.results[0])
    operator = call.operator
    rest = {name: value for name, value in call.arguments.items() if name not in ("self", "value")}

    def back() -> float:
        need = result.take()
        if need.mask is not None:
            numbers = torch.arange(1, source.numel + 1, device=source.buffer.device)
            mask = torch.zeros(source.numel + 1, dtype=torch.bool, device=numbers.device)
            mask[operator(numbers.view(source.shape), **rest)[need.mask]] = True
            source.add(mask[1:].view(source.shape))
        elif need.share:
            source.add()
        return 0

    return back


def opaque(call: Call) -> Step:
    """Any other operator is taken to need all of its inputs. One that returns a Python number
    steers the reference, and is always needed.
    """
    results, inputs = [call.view(result) for result in call.results], call.views()
    name, flops = call.name, _operations(call)

    def back() -> float:
        if share := _most_of(results, name) if results else 1:
            _need_all(inputs)
        return share * flops

    return back


def _most_of(results: Sequence[View], name: str) -> float:
    """The needed share of an operator's results, for those that can't tell part from whole."""
    share = max([result.take().share for result in results])
    if 0 < share < 0.5 and results[0].distinct_bytes > _NEGLIGIBLE_BYTES:
        raise Uncountable(f"the reference uses only {share:.0%} of what `{name}` computes")
    return share


def _operations(call: Call) -> float:
    given = call.arguments
    if call.name in ("convolution", "_convolution"):
        swept = given["input"] if given["transposed"] else call.results[0]
        return float(2 * swept.numel() * math.prod(given["weight"].shape[1:]))
    if not (call.results and call.inputs and call.inputs[0].is_floating_point()):
        return 0
    return _OPERATIONS_PER_ELEMENT.get(call.name, 1) * call.inputs[0].numel()


def sparse(call: Call) -> Step:
    """Operators that read some of an input, by no rule that is known here."""
    results, inputs, name = [call.view(result) for result in call.results], call.views(), call.name

    def back() -> float:
        if sum(result.take().share for result in results):
            if max(view.distinct_bytes for view in inputs) > _NEGLIGIBLE_BYTES:
                raise Uncountable(f"what `{name}` reads can't be followed")
            _need_all(inputs)
        return 0

    return back


_NEGLIGIBLE_BYTES = 1 << 16
_MOVES = {"copy", "_to_copy", "clone", "lift_fresh_copy", "where", "masked_fill", "tril", "triu"}
_OPERATIONS_PER_ELEMENT = {
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "logsumexp"), 4),
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "_fused_rms_norm"), 4),
    **dict.fromkeys(("sort", "topk", "argmax", "argmin"), 0),
}
_NAMES: dict[Callable[[Call], Step], str] = {
    constant: """fill zero empty_like zeros_like ones_like full_like new_empty new_empty_strided
        new_zeros new_ones new_full rand_like randn_like randint_like normal uniform""",
    pointwise: " ".join(_MOVES),
    along: """sum mean prod amax amin max min argmax argmin any all var std var_mean std_mean
        linalg_vector_norm logsumexp _softmax _safe_softmax _log_softmax cumsum cumprod sort
        topk""",
    product: "mm bmm mv dot addmm baddbmm addmv _addmm_activation _int_mm _scaled_mm",
    gather: "index _unsafe_index index_select embedding gather take masked_select",
    scatter: """index_put _index_put_impl index_copy index_fill index_add index_reduce scatter
        scatter_add scatter_reduce""",
    joined: "cat stack",
    rearranged: "repeat flip roll constant_pad_nd",
    sparse: """grid_sampler_2d grid_sampler_3d cudnn_grid_sampler searchsorted bucketize
        _embedding_bag _embedding_bag_forward_only""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
MAKES_MASKS = {"where", "masked_fill", "tril", "triu", "diag_embed", "eye"}


def rule_for(operator: Any, name: str) -> Callable[[Call], Step]:
    if operator.namespace != "aten":
        raise Uncountable(f"the reference calls `{operator}`, which is not one of torch's own")
    if name.startswith("_scaled_dot_product"):
        return attention
    return _RULES.get(name, pointwise if torch.Tag.pointwise in operator.tags else opaque)
