"""Calls within torch.compile. The choice is made once, while tracing, and a kernel enters the
graph as one opaque operator. A call that gets none is compiled as if `apply` were not there.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch

from kernelgauge.building.runnable import returned_values
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import definition_hash
from kernelgauge.runtime import guarding
from kernelgauge.runtime.binding import Run, output_makers, overlaps, written_places
from kernelgauge.runtime.calls import MISS, Args, constant_when_compiled, switch
from kernelgauge.runtime.guarding import Way
from kernelgauge.runtime.matching import Call, Shown, read_call

if TYPE_CHECKING:
    from kernelgauge.runtime.applying import ApplyRuntime


@dataclass(frozen=True)
class _Plan:
    way: Way
    shown: tuple[Shown, ...]
    written: list[int]
    makers: list[Run]
    """Of the outputs that the operator returns."""


_plans: dict[str, _Plan] = {}


def call(key: Hashable, args: Args) -> Any:
    """Dynamo traces this. It asks nothing of a symbolic size, so it adds no guard on one."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # sympy is slow to import

    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    if not (tensors and all(guarding.is_plain(value) for value in args)):
        return MISS
    numbers = [value for value in args if not isinstance(value, torch.Tensor)]
    numbers += [size for tensor in tensors for size in tensor.shape]
    numbers += (
        [part for part in key if isinstance(part, (int, float))] if isinstance(key, tuple) else []
    )
    if not all(has_static_value(number) for number in numbers):
        return MISS
    device = tensors[0].device
    if not all(
        t.device == device and t.layout == torch.strided and t.is_contiguous() for t in tensors
    ):
        return MISS
    shown = tuple(
        (v.dtype, tuple(int(size) for size in v.shape)) if isinstance(v, torch.Tensor) else v
        for v in args
    )
    is_tracked = any(tensor.requires_grad for tensor in tensors)
    planned = _plan(switch.name, key, shown, device, is_tracked)
    if planned is None:
        return MISS
    handle, written = planned
    read = [v for at, v in enumerate(args) if isinstance(v, torch.Tensor) and at not in written]
    if written:
        outputs = torch.ops.kernelgauge.run_(handle, read, [args[at] for at in written])
    else:
        outputs = torch.ops.kernelgauge.run(handle, read)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


@constant_when_compiled
def _plan(
    session: str, key: Any, shown: tuple[Shown, ...], device: torch.device, is_tracked: bool
) -> tuple[str, tuple[int, ...]] | None:
    """Runs for real. `session` is only read, so that another runtime gets other code."""
    runtime = cast("ApplyRuntime", switch.session)
    name, caller, reason = runtime.subject_of(key)
    if (is_tracked and torch.is_grad_enabled()) or guarding.has_tangents():
        reason = "needs gradients"
    if guarding.is_autocast(device) or torch._C._are_functorch_transforms_active():
        reason = "under autocast or a transform"
    if reason:
        runtime.refuse(name, reason)
        return None
    way = runtime.way(name, caller, shown, device, "graph" if device.type == "cuda" else "eager")
    if not (way.is_hit and way.is_certain):
        runtime.refuse(name, "may fall back, and is compiled" if way.is_hit else way.outcome)
        return None
    definition = runtime.definitions[name]
    read = cast(Call, read_call(definition, shown))
    makers = [] if read.with_destinations else output_makers(definition, read, device)
    # Inductor's cache on the disk knows the operator by this text alone.
    handle = f"{name}:{digest([definition_hash(definition), way.outcome, repr((shown, device))])}"
    _plans[handle] = _Plan(way, shown, written_places(definition, read), makers)
    return handle, tuple(_plans[handle].written)


def _run(handle: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> Any:
    """The graph can't fall back any more, so tensors that don't suit the kernel are copied."""
    plan, sources = _plans[handle], (iter(read), iter(written))
    given: list[Any] = [
        next(sources[place in plan.written]) if isinstance(shown, tuple) else shown
        for place, shown in enumerate(plan.shown)
    ]
    is_tangled = bool(written) and overlaps(tuple(given), plan.written)
    args: list[Any] = [
        _suitable(v, is_tangled) if isinstance(v, torch.Tensor) else v for v in given
    ]
    plan.way.calls += 1
    result = plan.way.run(*args)
    for place, tensor in zip(plan.written, written, strict=True):
        if args[place] is not tensor:
            tensor.copy_(args[place])
    values = returned_values(result, [handle] * len(plan.makers))
    return [
        _suitable(value) if torch.is_tensor(value) else make().fill_(value)
        for value, make in zip(values, plan.makers, strict=True)
    ]


def _suitable(tensor: torch.Tensor, must_copy: bool = False) -> torch.Tensor:
    if must_copy or tensor.data_ptr() % guarding.ALIGNMENT or not tensor.is_contiguous():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _fake(handle: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> Any:
    return [make() for make in _plans[handle].makers]


_library = torch.library.Library("kernelgauge", "DEF")
for _name, _more in (("run", ""), ("run_", ", Tensor(a!)[] written")):
    _library.define(f"{_name}(str handle, Tensor[] read{_more}) -> Tensor[]")
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgauge::{_name}", _fake, lib=_library)
