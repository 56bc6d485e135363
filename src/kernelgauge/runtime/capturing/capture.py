"""One call of a module or function, as a definition and a binding."""

import contextlib
import copy
import functools
import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import ValidationError
from torch.multiprocessing.reductions import StorageWeakRef

from kernelgauge.building.tracebacks import describe
from kernelgauge.formats import Definition, DType, TensorSpec
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.reading import explain
from kernelgauge.runtime.adapters.base import is_plain_tensor
from kernelgauge.runtime.capturing.axes import Axes, ShapeChecks, variable_sizes
from kernelgauge.runtime.capturing.bindings import Binding
from kernelgauge.runtime.capturing.code_guards import unwrapped
from kernelgauge.runtime.capturing.code_log import CodeLog
from kernelgauge.runtime.capturing.guards import Guards, Reached
from kernelgauge.runtime.capturing.hooks import has_global_hooks
from kernelgauge.runtime.capturing.layouts import Order, in_memory, inverse, order_of, permuting
from kernelgauge.runtime.capturing.modes import autocast_check, autocast_dtype
from kernelgauge.runtime.capturing.names import loaded
from kernelgauge.runtime.capturing.objects import (
    Change,
    Path,
    Shadow,
    Uncapturable,
    call_with,
    literal,
    tensors_in,
)
from kernelgauge.runtime.capturing.outside_guards import OutsideGuards
from kernelgauge.runtime.capturing.printing import Names, Printer, needed
from kernelgauge.runtime.capturing.recording import Recorder
from kernelgauge.runtime.capturing.replay import Replay, isolated
from kernelgauge.runtime.capturing.results import Rebuilder
from kernelgauge.runtime.capturing.tensor_attributes import TensorAttributes
from kernelgauge.torch_internals import Symbols, is_intercepted, version_of

TAG = "captured"
HIDDEN_WRITE = "hidden_write:"
"""A tag's start, before the name of an input that the original updates behind autograd's back."""
AUTOCAST_TAGS = {"autocast:float16": torch.float16, "autocast:bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Capture:
    definition: Definition
    binding: Binding
    replay: Replay
    obstacle: str | None
    """Why no kernel can take such a call's place, in words that follow "it"."""
    may_index: bool
    why_fixed: str | None = None
    """Why the capture with variable sizes failed, also in words that follow "it"."""

    @property
    def orders(self) -> dict[Path, Order]:
        """The layout of each permuted tensor, by its path in the pair (result, arguments)."""
        paths = [*((1, *path) for path in self.replay.inputs), *self.replay.outputs]
        pairs = zip(paths, self.replay.input_orders + self.replay.output_orders, strict=True)
        return {path: order for path, order in pairs if order}


def capture(
    target: str,
    function: Callable[..., Any],
    arguments: dict[Any, Any],
    name: str | None = None,
    earlier_orders: Mapping[Path, Order] | None = None,
) -> Capture:
    """Raises Uncapturable. With `name`, the definition has the function's own parameters.

    A tensor with an axis of size 1 fits several layouts. `earlier_orders` picks the one that an
    earlier capture had, so that both calls can share a definition.
    """
    attempt = functools.partial(_capture, target, function, arguments, name, earlier_orders or {})
    *choices, fixed = variable_sizes(*_activations_and_weights(arguments))
    why_fixed = None
    for variable in choices:
        try:
            return replace(attempt(variable), why_fixed=why_fixed)
        except Uncapturable as reason:  # much code needs its sizes as numbers
            why_fixed = str(reason)
    return replace(attempt(fixed), why_fixed=why_fixed)


def _activations_and_weights(
    arguments: dict[Any, Any],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    modules = [value for value in arguments.values() if isinstance(value, torch.nn.Module)]
    tensors = [tensor for _, tensor in tensors_in(arguments)]
    if not tensors:
        raise Uncapturable("takes no tensor")
    if odd := next((type(t) for t in tensors if not is_plain_tensor(t)), None):
        raise Uncapturable(f"has a tensor of the subclass {odd.__name__}")
    if any(t.layout is not torch.strided or t.is_nested or t.is_meta for t in tensors):
        raise Uncapturable("has a tensor that is nested, sparse or on the meta device")
    weights = {id(tensor): tensor for _, tensor in tensors_in(modules)}
    weights |= {id(t): t for t in tensors if isinstance(t, torch.nn.Parameter)}
    return [tensor for tensor in tensors if id(tensor) not in weights], [*weights.values()]


def _capture(
    target: str,
    function: Callable[..., Any],
    arguments: dict[Any, Any],
    name: str | None,
    earlier_orders: Mapping[Path, Order],
    variable: frozenset[int],
) -> Capture:
    with isolated(), _quietly():
        call = _Call(function, arguments, variable, name is not None, earlier_orders)
        if call.counts and all(type(change.old) is int for change in call.counts):
            # A binding can keep a count, such as a cache's length, if no tensor depends on it.
            with contextlib.suppress(Uncapturable):
                counting = _Call(
                    function, arguments, variable, name is not None, earlier_orders, call.counts
                )
                return _checked(counting, target, name)
        return _checked(call, target, name)


def _checked(call: "_Call", target: str, name: str | None) -> Capture:
    arguments, definition, replay = call.arguments, call.definition(target), call.replay()
    seen = replay.check(definition, arguments)
    if call.lay_out_like(seen.outputs):  # only a real call shows the layout that a library picks
        definition, replay = call.definition(target), call.replay()
        replay.check(definition, arguments)
    for key in seen.written:  # such as batch_norm's statistics, which torch does not declare
        if not definition.inputs[key].in_place:
            definition.inputs[key].in_place = True
            definition.tags.append(HIDDEN_WRITE + key)
    for spec in definition.inputs.values():
        spec.requires_grad &= not spec.in_place
    for place, (key, spec) in enumerate(definition.inputs.items()):
        if spec.shape is None and not _is_parameter(call, target, definition, place):
            definition.constraints.append(f"{key} == {literal(arguments[place])}")
    definition.name = name or f"{definition.op_type}_{definition_hash(definition)[:8]}"
    binding = call.binding(target, definition)
    return Capture(definition, binding, replay, next(iter(call.obstacles), None), call.may_index)


def _is_parameter(call: "_Call", target: str, definition: Definition, place: int) -> bool:
    """Whether the reference is the same for another value of this scalar input."""
    value = call.arguments[place]
    other = not value if isinstance(value, bool) else 2 * value + 1
    try:
        again = _Call(call.function, call.arguments | {place: other}, call.variable, True, {})
        return again.definition(target).reference == definition.reference
    except Uncapturable:
        return False


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch logs each operator that fails without memory, and the model would warn twice."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class _Integer(int):
    """Has an identity, by which a scalar input is known where it is used."""


class _Float(float):
    pass


class _Call:
    """The call, made on tensors without memory."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: dict[Any, Any],
        variable: frozenset[int],
        is_named: bool,
        earlier_orders: Mapping[Path, Order],
        kept: Sequence[Change] = (),
    ) -> None:
        """The counts that are `kept` become symbols too. One below 2 stays as it is."""
        self.function, self.arguments, self._is_named = function, arguments, is_named
        self.variable, self._symbols, self._code = variable, Symbols(), CodeLog(has_values=False)
        self._attributes, self._earlier_orders = TensorAttributes(), earlier_orders
        self._orders = {id(t): self._order((1, *path), t) for path, t in tensors_in(arguments)}
        self.obstacles: list[str] = []
        self._kept = {
            (c.owner, c.key): (c.old, self._symbols.size(c.old)) for c in kept if c.old > 1
        }
        self._result = self._record()
        self.obstacles += [f"changes {label}" for label in self._code.changed]
        self.obstacles += [f"sets {name} on a tensor" for name in self._attributes.written]
        changes = [*self._shadow.changes()]
        self.counts = [] if kept else [change for change in changes if change.is_count]
        self.obstacles += [f"computes with a number that it changes, {c.key}" for c in self.counts]
        unread = {*self._kept, *((change.owner, change.key) for change in self.counts)}
        self._outside = OutsideGuards(self._code)
        self._guards = Guards(arguments, self._shadow, unread, self._outside)
        self._reached = {id(self._shadow.copies[k]): r for k, r in self._guards.reached.items()}
        """By the id of the copy."""
        self.obstacles += self._guards.obstacles
        for reached in self._reached.values():
            is_inner = isinstance(reached.value, torch.nn.Module) and reached.path != (0,)
            if is_inner and is_intercepted(reached.value):
                raise Uncapturable(f"calls {self._label(reached.path)}, which has hooks")
        if self._guards.calls_modules and has_global_hooks():
            raise Uncapturable("calls a module while all modules have hooks")
        self._outputs = self._find_outputs(changes)
        self._changes = [change for change in changes if not (self.counts and change.is_count)]
        self._statements = needed(self._recorder.statements, self._outputs.values())
        if not self._statements:
            raise Uncapturable("computes nothing")
        self.may_index = any(statement.may_index for statement in self._recorder.statements)
        self._names = Names()
        self._inputs = self._find_inputs()
        self._input_orders = [self._orders.get(id(r.value), ()) for r in self._inputs.values()]
        self._output_orders: list[Order] = [() for _ in self._outputs]
        if is_named and autocast_dtype(self._device):  # its other calls would get the same kernel
            raise Uncapturable("is called under autocast; name it with --target instead")

    def _order(self, path: Path, tensor: torch.Tensor) -> Order:
        """Nothing is permuted under `apply("name")`, whose kernels get the arguments as given."""
        return () if self._is_named else order_of(tensor, self._earlier_orders.get(path, ()))

    def lay_out_like(self, outputs: Sequence[torch.Tensor]) -> bool:
        """Gives the definition's outputs these real ones' layouts. True if any is permuted."""
        self._output_orders = [*map(self._order, self._outputs, outputs)]
        return any(self._output_orders)

    def _record(self) -> Any:
        self._shadow, fakes = self._without_memory()
        for (owner, key), (_, symbol) in self._kept.items():
            self._shadow.replace(owner, key, symbol)
        if self._is_named:
            for key, value in self.arguments.items():
                if isinstance(key, int) and type(value) in (int, float):
                    self._shadow.arguments[key] = (_Integer if type(value) is int else _Float)(
                        value
                    )
        self._recorder = Recorder(fakes, self._device)
        real = {id(self._shadow.copies[id(t)]): t for _, t in tensors_in(self.arguments)}
        try:
            with (
                self._symbols.faking(),
                self._recorder,
                self._shadow.noting_reads(),
                self._attributes.lending(type(fakes[0]), real),
                self._code.watching(self.function, self.arguments),
            ):
                return call_with(self.function, self._shadow.arguments)
        except Uncapturable:
            raise
        except self._symbols.needs_values:
            raise Uncapturable("has sizes or branches that depend on a tensor's values") from None
        except Exception as error:  # noqa: BLE001 - raised by the model's code
            raise Uncapturable(f"can't run on tensors without memory: {describe(error)}") from None

    def _without_memory(self) -> tuple[Shadow, list[torch.Tensor]]:
        self._weights = {*map(id, _activations_and_weights(self.arguments)[1])}
        tensors = (tensor for _, tensor in tensors_in(self.arguments))
        self._device = max(tensors, key=torch.Tensor.numel).device
        symbols, fakes = {size: self._symbols.size(size) for size in sorted(self.variable)}, []

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            sizes = {} if id(tensor) in self._weights else symbols
            shape = [sizes.get(size, size) for size in tensor.shape]
            with self._symbols.faking():
                order = self._orders[id(tensor)] or (*range(tensor.dim()),)
                made = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
                if _needs_gradient(tensor):  # a leaf could not be updated in place
                    made = made.requires_grad_().clone()
            fakes.append(made)
            return made

        return Shadow(self.arguments, fake), fakes

    def _find_outputs(self, changes: list[Change]) -> dict[Path, torch.Tensor]:
        """The new tensors, by their paths from the result (0) or from the arguments (1)."""
        if self._is_named:
            values = self._result if isinstance(self._result, tuple | list) else [self._result]
            if self._result is not None and not all(map(torch.is_tensor, values)):
                raise Uncapturable("returns something else than tensors")
            return {(0, *path): tensor for path, tensor in tensors_in(self._result)}
        old = {*map(id, self._shadow.copies.values())}
        places: list[tuple[Path, Any]] = [((0,), self._result)]
        for owner, key, _, new in changes:
            if reached := self._guards.reached.get(owner):
                places.append(((1, *reached.path, key), new))
        found: dict[int, tuple[Path, torch.Tensor]] = {}
        for start, value in places:
            for path, tensor in tensors_in(value, skipped=old):
                found.setdefault(id(tensor), ((*start, *path), tensor))
        return dict(found.values())

    def _find_inputs(self) -> dict[str, Reached]:
        """Activations come first, and then weights."""
        if self._is_named:
            given = [(k, v) for k, v in self.arguments.items() if isinstance(k, int)]
            if not all(torch.is_tensor(v) or isinstance(v, int | float) for _, v in given):
                raise Uncapturable("has an argument that is neither a tensor nor a number")
            found = [Reached("", (key,), value) for key, value in given]
        else:
            used = {id(tensor) for statement in self._statements for tensor in statement.operands}
            found = [reached for key, reached in self._reached.items() if key in used]
            found.sort(key=lambda reached: id(reached.value) in self._weights)
        devices = {reached.value.device for reached in found if torch.is_tensor(reached.value)}
        if devices != {self._device}:
            raise Uncapturable("has tensors on several devices" if devices else "reads no tensor")
        return {self._names(self._label(reached.path)): reached for reached in found}

    def _label(self, path: Path) -> str:
        """Such as `q_proj.weight`. A cache's has no layer's index, so that all layers agree."""
        first, *rest = path
        if isinstance(self.arguments[first], torch.nn.Module) and rest:
            return ".".join(map(str, rest))
        if isinstance(first, int):
            first = [*parameter_names(self.function), *["input"] * (first + 1)][first]
        if any(isinstance(key, str) for key in rest):
            rest = [key for key in rest if isinstance(key, str)][-1:]
        return ".".join(map(str, [first, *rest]))

    def definition(self, target: str) -> Definition:
        inputs = {name: self._stand_in(reached) for name, reached in self._inputs.items()}
        outputs, names = [*self._outputs.values()], copy.deepcopy(self._names)
        with self._symbols.faking():
            stored = dict(
                zip(inputs, in_memory([*inputs.values()], self._input_orders), strict=True)
            )
            returned = in_memory(outputs, self._output_orders)
        axes = Axes(self._symbols, stored, names)

        def spec(value: Any, **flags: bool) -> TensorSpec:
            if not torch.is_tensor(value):
                kind = DType.BOOL if isinstance(value, bool) else DType.INT64
                return TensorSpec(
                    shape=None, dtype=DType.FLOAT32 if isinstance(value, float) else kind
                )
            if (dtype := str(value.dtype).removeprefix("torch.")).upper() not in DType.__members__:
                raise Uncapturable(f"has a tensor of {value.dtype}, which no definition can have")
            used = {flag: True for flag, is_on in flags.items() if is_on}
            return TensorSpec.model_validate({"shape": axes.shape(value), "dtype": dtype, **used})

        specs = {
            name: spec(
                value,
                in_place=torch.is_tensor(value) and version_of(inputs[name]) > 0,
                requires_grad=_needs_gradient(self._inputs[name].value),
            )
            for name, value in stored.items()
        }
        printer = Printer(inputs, names, axes.number, self._device)
        ends = [*zip(outputs, self._output_orders, strict=True)]
        reference = printer.reference(self._statements, self._input_orders, ends, axes.sizes)
        results = {names("output"): spec(tensor) for tensor in returned}
        casts = {statement.autocast for statement in self._statements}
        words = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z]{2})", "_", target)
        try:
            return Definition(
                name=target,
                op_type=re.split("[.:]", words)[-1].strip("_").lower(),
                description=f"A call of {target}.",
                tags=[TAG, *(tag for tag, dtype in AUTOCAST_TAGS.items() if dtype in casts)],
                axes=axes.declared,
                inputs=specs,
                outputs=results,
                constraints=axes.constraints(),
                reference=reference,
            )
        except ValidationError as error:
            raise Uncapturable(f"gives no valid definition ({explain(error)})") from None

    def _stand_in(self, reached: Reached) -> Any:
        if self._is_named:
            return self._shadow.arguments[reached.path[0]]
        return self._shadow.copies[id(reached.value)]

    def replay(self) -> Replay:
        paths = [reached.path for reached in self._inputs.values()]
        return Replay(
            self.function, paths, [*self._outputs], self._input_orders, self._output_orders
        )

    def binding(self, target: str, definition: Definition) -> Binding:
        tensors = {
            reached.variable: (reached.value, self._shadow.copies[id(reached.value)])
            for reached in self._reached.values()
            if torch.is_tensor(reached.value)
        }
        checks = [*self._guards.checks]
        checks += [f"{name}.dtype is {real.dtype}" for name, (real, _) in tensors.items()]
        counts = {
            source: self._kept[key]
            for key, source in self._guards.skipped.items()
            if key in self._kept
        }
        shapes = ShapeChecks(self._symbols, tensors, counts)
        inputs, more = self._input_sources(definition) if not self._is_named else ([], [])
        more += self._outside_checks(target)
        given = {StorageWeakRef(fake.untyped_storage()) for _, fake in tensors.values()}
        if any(StorageWeakRef(t.untyped_storage()) in given for t in self._outputs.values()):
            self.obstacles.append("returns a view of an input")
        first = next(r for r in self._inputs.values() if torch.is_tensor(r.value))
        known = {id(self._stand_in(first)): self._guards.reached[id(first.value)].variable}
        known |= {key: reached.variable for key, reached in self._reached.items()}
        for at, tensor in enumerate(self._outputs.values()):
            output = f"outputs[{at}]" if len(self._outputs) > 1 else "outputs"
            known[id(tensor)] = permuting(output, inverse(self._output_orders[at]))
        copied = [*map(id, self._shadow.copies.values())]
        rebuilder = Rebuilder(known, copied, shapes.number, self.obstacles)
        return Binding(
            target=target,
            checks=(*checks, *shapes.checks, autocast_check(self._device), *more),
            inputs=(*inputs,),
            updates=(
                *(rebuilder.update(c, self._guards.reached.get(c.owner)) for c in self._changes),
            ),
            result=rebuilder.source(self._result),
            autocast=self._device.type if autocast_dtype(self._device) else None,
        )

    def _outside_checks(self, target: str) -> list[str]:
        """A call that changes what is outside of it gets no kernel, and no two would be alike."""
        if self._code.changed:
            return []
        if unwrapped(loaded(target)) is unwrapped(self.function):
            self._outside.add(f"loaded({target!r})", self.function)
        tensors = {k: r for k, r in self._guards.reached.items() if torch.is_tensor(r.value)}
        for key, reached in tensors.items():
            for name, value in self._attributes.read.get(key, {}).items():
                self._outside.add(f"getattr({reached.variable}, {name!r}, ...)", value)
        checks = [f"torch.get_default_dtype() is {torch.get_default_dtype()}"]
        if self._code.names("requires_grad"):
            checks += [
                f"{r.variable}.requires_grad == {r.value.requires_grad}" for r in tensors.values()
            ]
        checks += self._outside.checks()
        self.obstacles += self._outside.obstacles
        return checks

    def _input_sources(self, definition: Definition) -> tuple[list[str], list[str]]:
        """The expressions that give the inputs, and the checks that they need."""
        sources, checks, trained = [], [], []
        views = self.replay().inputs_in(self.arguments)
        for name, order, view in zip(self._inputs, self._input_orders, views, strict=True):
            variable, _, tensor = self._inputs[name]
            is_dense, source = view.is_contiguous(), permuting(variable, order)
            if is_dense or any(self._output_orders):  # the results' layouts follow from the inputs'
                checks.append(f"{'' if is_dense else 'not '}{source}.is_contiguous()")
            if tensor.is_floating_point():
                trained.append(
                    f"{'' if _needs_gradient(tensor) else 'not '}{variable}.requires_grad"
                )
            if not is_dense and (definition.inputs[name].in_place or id(tensor) in self._weights):
                self.obstacles.append(f'has "{name}", which has gaps or repeats in memory')
            sources.append(source if is_dense else f"{source}.contiguous()")
        if trained:  # only these gradients have been replayed
            checks.append(f"not torch.is_grad_enabled() or ({' and '.join(trained)})")
        return sources, [f"{variable}.device.type == {self._device.type!r}", *checks]


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Of those that can be given by position."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin
        return []
    return [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _needs_gradient(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad and torch.is_grad_enabled()
