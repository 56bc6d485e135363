"""Calls within torch.compile. The choice is made once, while tracing, and a kernel enters the
graph as one opaque operator. A call that gets none is compiled as if `apply` were not there.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgauge.building.returns import returned_values
from kernelgauge.evaluating.autotuning import UncheckedConfig
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import definition_hash
from kernelgauge.runtime.applying import symbolic_sizes
from kernelgauge.runtime.applying.call_wrappers import Run, output_makers, overlaps, written_indices
from kernelgauge.runtime.applying.dispatch_table import DispatchEntry, DispatchTable
from kernelgauge.runtime.applying.fast_path import ALIGNMENT, is_autocast
from kernelgauge.runtime.applying.mapped_weights import align_if_mapped
from kernelgauge.runtime.applying.rivals import (
    NO_COMPILED_TIME,
    NO_TF32_TIME,
    Rivals,
    why_not_compiled,
)
from kernelgauge.runtime.arguments import ArgSpec, is_plain, read_call
from kernelgauge.runtime.capturing.matching import is_plain_or_buffer
from kernelgauge.runtime.switch import MISS, Args, switch, without_adapters
from kernelgauge.torch_internals import (
    constant_when_compiled,
    gradients_of,
    has_tangents,
    is_in_functorch,
    seeming_compiled,
)
from kernelgauge.warn_once import WarnOnce


@dataclass(frozen=True)
class Plan:
    entry: DispatchEntry
    arg_specs: tuple[ArgSpec, ...]
    written: list[int]
    makers: list[Run]
    trained: tuple[bool, ...]
    """For each tensor argument, whether it needs a gradient."""


@dataclass
class Planner:
    """One runtime's plans. The graph's operators are global, and find a plan by its handle."""

    table: DispatchTable
    rivals: Rivals
    warn_once: WarnOnce
    plans: dict[str, Plan] = field(default_factory=dict)

    def activate(self) -> None:
        """Two runtimes may use one handle, so without this a graph would run the other's kernel."""
        global _planner
        _planner = self
        plans.update(self.plans)


_planner: Planner
plans: dict[str, Plan] = {}


def call(key: Hashable, args: Args) -> Any:
    """Dynamo traces this."""
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if not (tensors and all(is_plain(value) or is_plain_or_buffer(value) for value in args)):
        return MISS
    if not _is_static(key, args, tensors):
        return symbolic_sizes.call(key, args)
    if not all(
        t.device == tensors[0].device and t.layout == torch.strided and t.is_contiguous()
        for t in tensors
    ):
        return MISS
    arg_specs = tuple(
        (v.dtype, tuple(int(size) for size in v.shape)) if isinstance(v, torch.Tensor) else v
        for v in args
    )
    device, wants_gradients = tensors[0].device, torch.is_grad_enabled()
    trained = tuple(wants_gradients and tensor.requires_grad for tensor in tensors)
    planned = _plan(switch.name, key, arg_specs, device, trained)
    if planned is None:
        return MISS
    handle, written, to_allocate = planned
    read = [v for at, v in enumerate(args) if isinstance(v, torch.Tensor) and at not in written]
    if written:  # an operator that writes to its arguments can't also return tensors
        outputs = [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in to_allocate]
        torch.ops.kernelgauge.run_(handle, read, [(*args, *outputs)[at] for at in written])
    elif any(trained):
        outputs = torch.ops.kernelgauge.run_forward(handle, read)
    else:
        outputs = torch.ops.kernelgauge.run(handle, read)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


def _is_static(key: Hashable, args: Args, tensors: list[torch.Tensor]) -> bool:
    """Asks nothing of a symbolic size, since a guard on one would compile again for each value."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # sympy is slow to import

    parts = [*args, *(key if isinstance(key, tuple) else ())]
    numbers = [part for part in parts if isinstance(part, (int, float))]
    numbers += [size for tensor in tensors for size in tensor.shape]
    return all(has_static_value(number) for number in numbers)


@constant_when_compiled
def _plan(
    router: str,
    key: Any,
    arg_specs: tuple[ArgSpec, ...],
    device: torch.device,
    trained: tuple[bool, ...],
) -> tuple[str, tuple[int, ...], tuple[Any, ...]] | None:
    """The plan's handle, the indices of the written arguments, and the outputs to allocate.

    Dynamo runs this instead of tracing it. Passing `router` makes it guard on the runtime's name;
    without that, another runtime would reuse this one's graphs.
    """
    table = _planner.table
    name, caller, reason = table.resolve(key)
    read = _miss_reason(device) or reason or read_call(table.definitions[name], arg_specs)
    if isinstance(read, str):
        table.count_miss(name, read)
        return None
    definition = table.definitions[name]
    if any(trained) and (caller or written_indices(definition, read)):
        table.count_miss(name, "needs gradients")
        return None
    shapes = [tuple(shape or ()) for shape in definition.get_output_shapes(read.axes)]
    outputs = tuple(zip(definition.torch_output_dtypes, shapes, strict=True))
    to_allocate = (
        outputs if written_indices(definition, read) and not read.with_destinations else ()
    )
    if to_allocate:
        arg_specs, read = (*arg_specs, *to_allocate), replace(read, with_destinations=True)
    with seeming_compiled():  # the table asks, and torch 2.11 would deny it here
        entry = table.entry_for(
            name, caller, arg_specs, device, "graph" if device.type == "cuda" else "eager"
        )
    if not (entry.is_hit and entry.is_certain):
        table.count_miss(name, "may have to fall back" if entry.is_hit else entry.outcome)
        return None
    tensors = [name for name, spec in definition.inputs.items() if spec.shape is not None]
    gradients = [*itertools.compress(tensors, trained)]
    passes = _planner.rivals.passes(definition, entry.outcome, read.axes, device)
    if reason := why_not_compiled(definition, passes, device, gradients):
        if reason in (NO_COMPILED_TIME, NO_TF32_TIME):
            _planner.warn_once(name, f'"{name}" gets no kernel within torch.compile: {reason}')
        table.count_miss(name, reason)
        return None
    # Inductor's cache on the disk knows the operator by this text alone.
    handle = digest(
        [definition_hash(definition), entry.outcome, repr((arg_specs, device, trained))]
    )
    written = written_indices(definition, read)
    makers = output_makers(definition, read, device)
    plans[handle] = _planner.plans[handle] = Plan(entry, arg_specs, written, makers, trained)
    return handle, tuple(written), to_allocate


def _miss_reason(device: torch.device) -> str | None:
    if torch.compiler.is_exporting():  # the operator would mean nothing in another process
        return "being exported"
    if is_autocast(device) or is_in_functorch():
        return "under autocast or a transform"
    return "needs gradients" if has_tangents() else None


def _call(plan: Plan, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> Any:
    """The graph can't fall back any more, so tensors that don't suit the kernel are copied."""
    sources = (iter(read), iter(written))
    given: list[Any] = [
        next(sources[index in plan.written]) if isinstance(spec, tuple) else spec
        for index, spec in enumerate(plan.arg_specs)
    ]
    is_aliased = bool(written) and overlaps(tuple(given), plan.written)
    args: list[Any] = [_suitable(v, is_aliased) if torch.is_tensor(v) else v for v in given]
    plan.entry.calls += 1
    result = without_adapters(plan.entry.run, *args)
    if result is MISS:
        raise UncheckedConfig(
            f'no configuration of "{plan.entry.outcome}" that was checked suits these values, and '
            'compiled code can\'t fall back; add a workload like them, and use "kernelgauge run"'
        )
    for index, tensor in zip(plan.written, written, strict=True):
        if args[index] is not tensor:
            tensor.copy_(args[index])
    return result


def _suitable(tensor: torch.Tensor, must_copy: bool = False) -> torch.Tensor:
    if tensor.data_ptr() % ALIGNMENT:
        align_if_mapped(tensor)
    if must_copy or tensor.data_ptr() % ALIGNMENT or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _returning(handle: str, read: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    plan = plans[handle]
    values = returned_values(_call(plan, read, ()), ["output"] * len(plan.makers))
    return [
        _suitable(value) if torch.is_tensor(value) else make().fill_(value)
        for value, make in zip(values, plan.makers, strict=True)
    ]


def _writing(handle: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
    _call(plans[handle], read, written)


def _backward(
    handle: str, read: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """No graph can carry what the kernel saves for its backward pass, so it runs forward again."""
    plan = plans[handle]
    with torch.inference_mode(False), torch.enable_grad():  # an operator runs with autograd off
        pairs = zip(read, plan.trained, strict=True)
        inputs = [tensor.detach().requires_grad_(is_trained) for tensor, is_trained in pairs]
        ends = zip(_returning(handle, inputs), incoming, strict=True)
        outputs, given = zip(
            *((end, _suitable(g)) for end, g in ends if end.requires_grad), strict=True
        )
        leaves = [*itertools.compress(inputs, plan.trained)]
        found = without_adapters(gradients_of, outputs, given, leaves)
    plan.entry.calls -= 1
    # An operator's results may share memory with nothing else.
    seen, gradients = {t.untyped_storage().data_ptr() for t in (*read, *incoming)}, []
    for leaf, gradient in zip(leaves, found, strict=True):
        gradient = torch.zeros_like(leaf) if gradient is None else gradient
        gradients.append(_suitable(gradient, gradient.untyped_storage().data_ptr() in seen))
        seen.add(gradient.untyped_storage().data_ptr())
    return gradients


def _backward_shapes(
    handle: str, read: Sequence[torch.Tensor], incoming: Any
) -> list[torch.Tensor]:
    return [t.new_empty(t.shape) for t in itertools.compress(read, plans[handle].trained)]


def _save_inputs(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: Any) -> None:
    ctx.handle = inputs[0]
    ctx.save_for_backward(*inputs[1])


def _differentiate(ctx: Any, incoming: list[torch.Tensor]) -> tuple[None, list[Any]]:
    found = iter(torch.ops.kernelgauge.run_backward(ctx.handle, [*ctx.saved_tensors], incoming))
    return None, [next(found) if is_trained else None for is_trained in plans[ctx.handle].trained]


def _forward(handle: str, read: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        return _returning(handle, [tensor.detach() for tensor in read])


def _output_shapes(handle: str, read: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [make() for make in plans[handle].makers]


_library = torch.library.Library("kernelgauge", "DEF")
_library.define("run(str handle, Tensor[] read) -> Tensor[]")
_library.define("run_(str handle, Tensor[] read, Tensor(a!)[] written) -> ()")
_library.impl("run", _returning, "CompositeExplicitAutograd")
_library.impl("run_", _writing, "CompositeExplicitAutograd")
torch.library.register_fake("kernelgauge::run_", lambda handle, read, written: None, lib=_library)
torch.library.register_fake("kernelgauge::run", _output_shapes, lib=_library)
_library.define("run_forward(str handle, Tensor[] read) -> Tensor[]")
_library.define("run_backward(str handle, Tensor[] read, Tensor[] incoming) -> Tensor[]")
_library.impl("run_forward", _forward, "CompositeExplicitAutograd")
_library.impl("run_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("kernelgauge::run_forward", _output_shapes, lib=_library)
torch.library.register_fake("kernelgauge::run_backward", _backward_shapes, lib=_library)
torch.library.register_autograd(
    "kernelgauge::run_forward", _differentiate, setup_context=_save_inputs, lib=_library
)
