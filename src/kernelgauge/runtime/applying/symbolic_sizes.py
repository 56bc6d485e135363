"""Calls with symbolic sizes within torch.compile, which only a checked range can serve.

Guards keep the graph to the span in which kernels win, and its operator picks one at each call.
A graph can't fall back, so where none suits, the operator runs the code that they replace.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch

from kernelgauge.building.builder import build_reference
from kernelgauge.building.returns import returned_values
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import AxisExpr, definition_hash
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.formats.expressions import value_of
from kernelgauge.runtime.applying.call_wrappers import Run, written_indices
from kernelgauge.runtime.applying.dispatch_table import DispatchEntry, DispatchTable
from kernelgauge.runtime.applying.fast_path import ALIGNMENT, is_autocast
from kernelgauge.runtime.arguments import ArgSpec, Call, arg_specs_of
from kernelgauge.runtime.choosing.rows import Mode
from kernelgauge.runtime.sizes_and_scalars import Scalar, rounded
from kernelgauge.runtime.switch import MISS, Args, switch, without_adapters
from kernelgauge.torch_internals import (
    constant_when_compiled,
    has_declared_bounds,
    has_tangents,
    is_capturing,
    is_in_functorch,
)
from kernelgauge.warn_once import WarnOnce

Objection = Callable[[Definition, str, Mapping[str, int], torch.device], str | None]
"""Why a solution that wins at these sizes should still not serve compiled code, if so."""
Span = dict[str, tuple[int, int]]

_NO_RANGE = "symbolic sizes without a range"
_MOST_SIZES = 4096


@dataclass
class _Plan:
    planner: "SymbolicPlanner"
    definition: Definition
    caller: str | None
    device: torch.device
    scalars: dict[int, Scalar]
    """By their place among the arguments."""
    named_scalars: dict[str, Scalar]
    written: list[int]
    spans: list[Span]
    replaced: Run
    entries: dict[Hashable, DispatchEntry] = field(default_factory=dict)


@dataclass
class SymbolicPlanner:
    """One runtime's plans. The graph's operators are global, and find a plan by its handle."""

    table: DispatchTable
    objection: Objection
    warn_once: WarnOnce
    plans: dict[str, _Plan] = field(default_factory=dict)

    def activate(self) -> None:
        global _planner
        _planner = self
        _plans.update(self.plans)


_planner: SymbolicPlanner
_plans: dict[str, _Plan] = {}


def call(key: Any, args: Args) -> Any:
    """Dynamo traces this, for plain arguments of which a size or a number is symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    # Without a range nothing is asked of a symbol: a guard on one would compile again.
    if not _has_range(switch.name, f"{key[0]}_*" if isinstance(key, tuple) else key):
        return MISS
    if not all(has_static_value(value) for value in args if isinstance(value, int)):
        return MISS  # such as a position, which has another value at each call
    if isinstance(key, tuple):  # its widths and its epsilon
        key = tuple(guard_scalar(p) if isinstance(p, (int, float)) else p for p in key)
    kinds = tuple(v.dtype if isinstance(v, torch.Tensor) else guard_scalar(v) for v in args)
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    device = tensors[0].device
    if not all(
        t.device == device and t.layout == torch.strided and t.is_contiguous() for t in tensors
    ):
        return MISS
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    planned = _plan(switch.name, key, kinds, device, trains)
    if planned is None:
        return MISS
    handle, written, allocates = planned
    matched = torch.ops.kernelgauge.match_span(handle, tensors)
    if len(matched) == 0:
        _count_miss(handle)
        return MISS
    read = [v for at, v in enumerate(args) if isinstance(v, torch.Tensor) and at not in written]
    if written:  # an operator that writes to its arguments can't also return tensors
        outputs = matched[1:] if allocates else []
        torch.ops.kernelgauge.run_span_(handle, read, [(*args, *outputs)[at] for at in written])
    else:
        outputs = torch.ops.kernelgauge.run_span(handle, read)
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if outputs else None


@constant_when_compiled
def _has_range(router: str, pattern: str) -> bool:
    """Counts a miss if not. Passing `router` makes Dynamo guard on the runtime's name."""
    rows = (row for row in _planner.table.winners.rows if fnmatchcase(row.definition, pattern))
    if any(pick.ranges for row in rows for pick in row.picks()):
        return True
    _planner.table.count_miss(pattern, _NO_RANGE)
    remedy = 'check one with "kernelgauge run --range", or give torch.compile dynamic=False'
    words = f"calls with symbolic sizes get no kernel without a range; {remedy}"
    _planner.warn_once("symbols", words)
    return False


@constant_when_compiled
def _count_miss(handle: str) -> None:
    _planner.table.count_miss(_plans[handle].definition.name, "symbolic sizes outside the range")


@constant_when_compiled
def _plan(
    router: str, key: Any, kinds: tuple[Any, ...], device: torch.device, trains: bool
) -> tuple[str, tuple[int, ...], bool] | None:
    """The plan's handle, the places of the written arguments, and whether to allocate outputs.

    `kinds` has each tensor's dtype, and each scalar.
    """
    name, caller, reason = _planner.table.resolve(key)
    if trains or has_tangents():
        reason = "needs gradients"
    elif torch.compiler.is_exporting() or is_autocast(device) or is_in_functorch():
        reason = "under export, autocast or a transform"
    plan = reason or _new_plan(_planner.table.definitions[name], caller, kinds, device)
    if isinstance(plan, str):
        _planner.table.count_miss(name, plan)
        return None
    handle = digest([definition_hash(plan.definition), repr((key, kinds, device, plan.spans))])
    _plans[handle] = _planner.plans.setdefault(handle, plan)
    return handle, tuple(plan.written), max(plan.written, default=0) >= len(kinds)


def _new_plan(
    definition: Definition, caller: str | None, kinds: tuple[Any, ...], device: torch.device
) -> _Plan | str:
    specs, inputs = definition.inputs | definition.outputs, len(definition.inputs)
    if len(kinds) not in (inputs, len(specs)):
        return "another number of arguments"
    scalars, named = dict[int, Scalar](), dict[str, Scalar]()
    for at, (kind, (name, spec)) in enumerate(zip(kinds, specs.items(), strict=False)):
        if at < inputs and spec.shape is None and not isinstance(kind, torch.dtype):
            scalars[at], named[name] = kind, rounded(kind, spec.dtype)
        elif kind is not torch_dtype(spec.dtype) or (at < inputs and spec.shape is None):
            return "another dtype"
    winners, mode = _planner.table.winners, _mode_on(device)
    winners.prepare(device)
    index = winners.index_for(definition.name, caller, device)
    spans, reason = dict[str, Span](), _NO_RANGE
    for row, pick in index.ranged(named, mode) if index else ():
        sizes = {axis: row.workload.axes[axis] for axis in definition.var_axes}
        if objection := _planner.objection(definition, pick.solution, sizes, device):
            reason = objection
            continue
        for checked in pick.ranges:
            span = spans.setdefault(checked.name, {})
            for axis, size in sizes.items():
                span[axis] = min(size, *span.get(axis, [size])), max(size, *span.get(axis, [size]))
    if not spans:
        return reason
    try:
        replaced = winners.library_call(definition.name, caller) or build_reference(definition)
    except Exception:  # noqa: BLE001 - raised by the dataset's code
        return "what it replaces does not build"
    writes = any(spec.in_place for spec in definition.inputs.values()) or len(kinds) > inputs
    written = written_indices(definition, Call({}, named, with_destinations=writes))
    return _Plan(
        _planner, definition, caller, device, scalars, named, written, [*spans.values()], replaced
    )


def _mode_on(device: torch.device) -> Mode:
    return "graph" if device.type == "cuda" else "eager"


def _sizes(plan: _Plan, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Every axis, from a call's tensors. `sizes_of` would fix a symbol at its present value."""
    definition = plan.definition
    given = (name for name, spec in definition.inputs.items() if spec.shape is not None)
    inputs = dict(zip(given, tensors, strict=False))
    bindings = definition.var_axes_bindings.items()
    sizes: dict[str, Any] = {axis: inputs[name].shape[at] for axis, (name, at) in bindings}
    sizes |= definition.const_axes
    for name, axis in definition.axes.items():
        if isinstance(axis, AxisExpr):
            sizes[name] = torch.sym_int(value_of(axis.expression, sizes))
    return sizes


def _is_in_span(plan: _Plan, tensors: Sequence[torch.Tensor]) -> bool:
    """Each comparison of a symbol becomes one of the graph's guards."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    definition = plan.definition
    # A guard that narrows the bounds given to `mark_dynamic` would fail the whole compilation.
    ask: Callable[[Any], bool] = statically_known_true if has_declared_bounds(tensors[0]) else bool
    shapes = [spec.shape for spec in definition.inputs.values() if spec.shape is not None]
    shapes += [spec.shape or [] for spec in definition.outputs.values()]
    pairs = [*zip(tensors, shapes, strict=False)]
    if any(tensor.dim() != len(shape) for tensor, shape in pairs):
        return False
    sizes = _sizes(plan, tensors)
    return (
        any(
            all(ask(low <= sizes[a]) and ask(sizes[a] <= high) for a, (low, high) in span.items())
            for span in plan.spans
        )
        and all(n == sizes[a] for t, shape in pairs for n, a in zip(t.shape, shape, strict=True))
        and all(_holds(each, plan.named_scalars | sizes) for each in definition.constraints)
    )


def _holds(constraint: str, values: Mapping[str, Any]) -> bool:
    try:
        return bool(value_of(constraint, values))
    except InputError:  # it reads a tensor
        return True


def _new_outputs(handle: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    plan = _plans[handle]
    sizes = _sizes(plan, tensors)
    return [
        tensors[0].new_empty([sizes[a] for a in spec.shape or ()], dtype=torch_dtype(spec.dtype))
        for spec in plan.definition.outputs.values()
    ]


def _matched(handle: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors[0].new_empty(0), *_new_outputs(handle, tensors)]


def _match(handle: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Nothing if the call is outside the spans; else a marker, and tensors for its outputs.

    Only an operator's fake gets the symbols themselves, and only its result gets back to Dynamo.
    """
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        return _matched(handle, tensors) if _is_in_span(_plans[handle], tensors) else []
    except (GuardOnDataDependentSymNode, InputError):
        return []


def _entry_for(plan: _Plan, arg_specs: Sequence[ArgSpec]) -> DispatchEntry:
    table, definition, capturing = plan.planner.table, plan.definition, is_capturing()
    how = (arg_specs, plan.device, _mode_on(plan.device), capturing)
    entry = table.entry_for(definition.name, plan.caller, *how, is_called_next=not capturing)
    if entry.is_hit:
        axes = definition.get_axes_values(s[1] if isinstance(s, tuple) else None for s in arg_specs)
        if reason := plan.planner.objection(definition, entry.outcome, axes, plan.device):
            entry = table.miss(definition.name, reason)
    if len(plan.entries) >= _MOST_SIZES:
        plan.entries.clear()
    if not capturing:  # else a miss for a kernel that is not warm yet would be kept for good
        plan.entries[tuple(arg_specs)] = entry
    return entry


def _run(handle: str, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor] = ()) -> Any:
    plan, sources = _plans[handle], (iter(read), iter(written))
    args = tuple(
        plan.scalars[at] if at in plan.scalars else next(sources[at in plan.written])
        for at in range(len(read) + len(written) + len(plan.scalars))
    )
    if all(map(_is_dense, (*read, *written))):
        arg_specs = arg_specs_of(args)
        entry = plan.entries.get(tuple(arg_specs)) or _entry_for(plan, arg_specs)
    else:
        entry = plan.planner.table.miss(plan.definition.name, "not aligned")
    entry.calls += 1
    result = without_adapters(entry.run, *args)
    if is_miss := result is MISS:
        inputs = len(plan.definition.inputs)
        result = without_adapters(plan.replaced, *args[:inputs])
    if written and not is_miss:
        return None
    values = returned_values(result, [*plan.definition.outputs])
    if not is_miss and all(map(_is_dense, values)):
        return values
    # The graph needs tensors that are dense, aligned and shared with nothing.
    outputs: Any = args[len(plan.definition.inputs) :] if written else _new_outputs(handle, read)
    for output, value in zip(outputs, values, strict=True):
        output.copy_(torch.as_tensor(value, dtype=output.dtype, device=output.device))
    return None if written else outputs


def _is_dense(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_contiguous() and not value.data_ptr() % ALIGNMENT


_library = torch.library.Library("kernelgauge", "FRAGMENT")
for _schema, _real, _fake in (
    ("match_span(str handle, Tensor[] tensors) -> Tensor[]", _matched, _match),
    ("run_span(str handle, Tensor[] read) -> Tensor[]", _run, _new_outputs),
    ("run_span_(str handle, Tensor[] read, Tensor(a!)[] written) -> ()", _run, lambda *_: None),
):
    _name = _library.define(_schema)
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelgauge::{_name}", _fake, lib=_library)
