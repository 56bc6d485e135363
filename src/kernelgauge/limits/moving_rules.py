"""The rules for operators that only make, pick or place elements."""

from typing import Any

import torch

from kernelgauge.limits.operator_call import Call, Step, need_all


def constant(call: Call) -> Step:
    """Fills and factories read nothing but the value."""
    results = [call.view(result) for result in call.results]
    values = call.views("self")

    def back() -> float:
        if sum(result.take().share for result in results):
            need_all(values)
        return 0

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
        need_all(others)
        return 0

    return back


def picked(call: Call) -> Step:
    """A loss reads one class of each sample, and a trace the diagonal."""
    source, others = call.view(call.arguments["self"]), call.views("self")
    results, axis = [call.view(result) for result in call.results], min(1, len(source.shape) - 1)
    classes = call.arguments.get("target")
    if classes is not None:  # one that is to be ignored may be any number
        classes = call.keep(classes.clamp(0, source.shape[axis] - 1).unsqueeze(axis).long())
    flops = min(source.shape) if classes is None else classes.numel()

    def back() -> float:
        if not sum(result.take().share for result in results):
            return 0
        if classes is None:
            source.paint(lambda mask: mask.diagonal().fill_(True))
        else:
            source.paint(lambda mask: mask.scatter_(axis, classes, True))
        need_all(others)
        return flops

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
        need_all(others)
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
            need_all(parts)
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
