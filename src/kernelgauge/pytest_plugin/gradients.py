"""A call's gradients, from a backward pass through the graph that the call has just built.

The outputs' gradients are ours, and the same in every run. A test's own would often be the ones of
`sum().backward()`, under which a softmax or a norm has no gradient but rounding errors.
"""

import contextlib
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from kernelgauge.pytest_plugin.behavior import FirstCall
from kernelgauge.pytest_plugin.cells import ArrayCell, Cell, global_generators
from kernelgauge.pytest_plugin.objects import exact_value, is_a
from kernelgauge.pytest_plugin.repeats import Refused, muted, put_back
from kernelgauge.pytest_plugin.snapshots import Nonlocals, Snapshot
from kernelgauge.torch_internals import backward_hook_count

# A gradient that moves this much when the outputs' gradients are nudged is mostly rounding error.
_NUDGE, _MOST_MOVE = 1 + 2**-5, 0.25
# Errors that come from our way of calling backward, and say nothing of the function.
_OUR_FAULT = re.compile("retain_graph|use_reentrant|out of memory")


class Gradients:
    """Made before the call, since an update in place gives an argument a new history."""

    def __init__(self, call: FirstCall) -> None:
        self._call = call
        self._tensors = _requiring_grad(call.before)
        self._nodes = {path: tensor.grad_fn for path, tensor in self._tensors.items()}
        self._edges = {
            path: _torch().autograd.graph.get_gradient_edge(tensor) if tensor.grad_fn else tensor
            for path, tensor in self._tensors.items()
        }

    def record(self) -> None:
        """Add them to the call's behaviour, unless the test could notice the backward pass."""
        call, observed = self._call, self._call.observed
        updated = [t for path, t in self._tensors.items() if t.grad_fn is not self._nodes[path]]
        outputs = [t for t in (*_requiring_grad(call.returned).values(), *updated) if t.grad_fn]
        if not (outputs and self._edges) or (kept := self._state_behind(outputs)) is None:
            return
        paths = self._independent_inputs()
        edges = [self._edges[path] for path in paths]
        try:
            found, nudged = (_backward(outputs, edges, scale, kept) for scale in (1, _NUDGE))
        except Refused:
            return
        except Exception as error:  # noqa: BLE001 - the user's backward
            if not _OUR_FAULT.search(str(error)):
                observed.behavior.gradients = {"": exact_value(f"raises {type(error).__name__}")}
            return
        leaves = Snapshot(dict(zip(paths, found, strict=True))).leaves
        observed.behavior.gradients = {path: observed.value(leaves[path]) for path in paths}
        for path, first, second in zip(paths, found, nudged, strict=True):
            if first is not None and second is not None:
                move = _rms(second - first)
                if move > _MOST_MOVE * _rms(first):
                    observed.behavior.gradient_noise[path] = move

    def _independent_inputs(self) -> list[str]:
        """Without those that another input was computed from, whose gradients would pass through
        the caller's code too.
        """
        nodes = filter(None, self._nodes.values()) if len(self._nodes) > 1 else ()
        earlier = _graph(before for node in nodes for before, _ in node.next_functions)
        leaves = {id(getattr(node, "variable", None)) for node in earlier}
        return [
            path
            for path, tensor in self._tensors.items()
            if self._nodes[path] not in earlier and id(tensor) not in leaves
        ]

    def _state_behind(self, outputs: Sequence[Any]) -> list[Cell] | None:
        """All that a backward pass may change. None if some of it can't be put back."""
        call = self._call
        seen = [*_requiring_grad(call.after).values(), *outputs]
        if any(backward_hook_count(tensor) or tensor.retains_grad for tensor in seen):
            return None
        saved = Snapshot(dict(global_generators()))
        nodes = _graph((tensor.grad_fn for tensor in outputs), {*self._nodes.values()})
        contexts = [node for node in nodes if is_a(node, "torch.autograd.function", "FunctionCtx")]
        for context in contexts:  # a backward may overwrite what its forward saved
            saved.add("ctx", vars(context))
            with contextlib.suppress(RuntimeError):  # freed, and then it can't run either
                saved.add("ctx.saved_tensors", context.saved_tensors)
        nonlocals = Nonlocals(call.function, call.target.package, call.after)
        if contexts and (saved.obstacle or nonlocals.obstacle):
            return None
        cells = [*saved.cells, *call.after.cells, *call.returned.cells, *nonlocals.cells]
        return cells + nonlocals.statistics


def _torch() -> Any:
    return sys.modules["torch"]


def _requiring_grad(snapshot: Snapshot) -> dict[str, Any]:
    arrays = {cell.name: cell.live for cell in snapshot.cells if isinstance(cell, ArrayCell)}
    return {
        p: live
        for p, live in arrays.items()
        if is_a(live, "torch", "Tensor") and live.requires_grad
    }


def _graph(starts: Iterable[Any], ends: Collection[Any] = ()) -> set[Any]:
    """Autograd's nodes from these on, short of `ends`."""
    found, waiting = set(), [*starts]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and node not in ends:
            found.add(node)
            waiting += [before for before, _ in node.next_functions]
    return found


def _backward(
    outputs: Sequence[Any], inputs: Sequence[Any], scale: float, kept: list[Cell]
) -> list[Any]:
    torch = _torch()
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = [
        torch.randn(t.shape, generator=generator, dtype=torch.float32, device="cpu")
        for t in outputs
    ]
    given = [
        (scale * values).to(t.device, t.dtype) for values, t in zip(drawn, outputs, strict=True)
    ]
    # On this thread, which is the one whose calls are not gauged and reach no mock.
    with put_back(kept), muted(), torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(outputs, inputs, given, retain_graph=True, allow_unused=True)
        # Copied before the state is put back: a gradient may lie in a saved tensor's memory.
        return [None if each is None else each.detach().to_dense().clone() for each in found]


def _rms(tensor: Any) -> float:
    values = tensor.abs() if tensor.is_complex() else tensor
    return float(values.cpu().double().square().mean().sqrt())
