"""Calls a solution or a reference: refill the same buffers, call, copy everything aside."""

import copy as copying
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from kernelgauge.backends.base import Backend, Copy
from kernelgauge.backends.signals import Signals
from kernelgauge.building.returns import ReturnError, returned_values
from kernelgauge.building.training import TrainingStep
from kernelgauge.checking.inputs import Scalar
from kernelgauge.checking.layout import Layout, Span
from kernelgauge.evaluating.messages import Loan, Reply, Run, Shapes
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import conventions, optional_outputs
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.gc_pause import collector_paused
from kernelgauge.timing.sampling import Call, Gating, Sample, Sampler

# Results are read through torch's C type and raw addresses. A solution can patch torch.Tensor,
# but not these, so it has no way to finish its work while it is being read.
_Raw: Any = torch._C.TensorBase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_without_modes = torch._C.DisableTorchFunction
_without_dispatch = torch._C._DisableTorchDispatch

_SHIFT_BYTES = 3 * 512  # keeps the alignment, and is no whole number of the usual rows


class Caller:
    """Owns the buffer whose tensors the function sees. Each call is fed from a slot, which is
    another buffer, and leaves its outputs and what became of its inputs in that slot. A reference's
    slot may be the buffer itself.
    """

    def __init__(
        self,
        definition: Definition,
        layout: Layout,
        scalars: Mapping[str, Scalar],
        backend: Backend,
        sampler: Sampler,
        trusted: bool = False,
        may_return_dict: bool = True,
    ) -> None:
        self._definition, self._layout, self._scalars = definition, layout, scalars
        self._backend, self._device = backend, backend.device
        self._sampler, self._trusted = sampler, trusted
        self._optional = set() if trusted else optional_outputs(definition)
        self._may_return_dict = may_return_dict
        self._may_widen = conventions(definition).may_return_narrower
        self._blocks: list[torch.Tensor] = []
        self._has_variable_size = any(span.variable_size for span in layout.outputs)
        self._shapes: list[Shapes] = []
        self._slot_tensors: dict[int, dict[Span, torch.Tensor]] = {}
        self._held: tuple[Run, Reply] | None = None
        """The order and the reply of a held call, whose permuted outputs stay as they lie."""
        self.copies_inputs_back = True
        """Off when the slots are the reference data itself, which a reference that overwrites its
        inputs would corrupt. Calls with destinations always copy them back.
        """
        self.peak_bytes: int | None = None
        """What the calls that were measured took, with their outputs."""
        self.move()

    def move(self, shift: bool = False) -> None:
        """Go on at new addresses. The old buffer stays allocated, so none is handed out again.

        With `shift` the buffer only slides along in its block, which takes no more memory.
        """
        layout = self._layout
        if not shift:
            size = layout.size + _SHIFT_BYTES
            self._blocks.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        self._use(self._blocks[-1][_SHIFT_BYTES * shift :][: layout.size], {})
        # A solution may rightly plan or capture anew.
        self._gating, self._backward = Gating(), Gating()

    def _use(self, buffer: torch.Tensor, kept: Mapping[Span, torch.Tensor]) -> None:
        layout, self.buffer, self._address = self._layout, buffer, buffer.data_ptr()
        self._tensors = {span: span.detached(buffer) for span in layout.inputs + layout.outputs}
        self._tensors |= kept
        self._forms = [_form(tensor) for tensor in self._tensors.values()]
        self._refilled = [tensor for span, tensor in self._tensors.items() if not span.constant]
        values = {**self._scalars, **{span.name: t for span, t in self._tensors.items()}}
        self.inputs = [values[name] for name in self._definition.inputs]
        self.destinations = [self._tensors[span] for span in layout.outputs]

    def _within(self, slot: int) -> "Caller":
        """One whose buffer is the slot itself. The constants stay where they are.

        A solution gets the same tensors for the same slot, so that `_version` keeps rising. A cache
        keyed by address and version would otherwise miss that the inputs are new.
        """
        constants = {span: tensor for span, tensor in self._tensors.items() if span.constant}
        caller = copying.copy(self)
        kept = self._slot_tensors.get(slot, {}) | constants
        caller._use(self._backend.bytes_at(slot, self._layout.size), kept)
        if not self._trusted:
            self._slot_tensors[slot] = caller._tensors
        return caller

    def take_shapes(self) -> list[Shapes]:
        """Those of the calls since it was last asked; none unless an output's size varies."""
        shapes, self._shapes = self._shapes, []
        return shapes

    def slots(self, address: int, run: Run) -> list[int]:
        """The addresses of a run's slots, among the buffers that begin at this address."""
        return [address + (run.slot + call) * self._layout.size for call in range(run.calls)]

    def refill(self, slot: int) -> None:
        self._refill(self._backend.copier(), slot, self._layout.size)

    def run(
        self,
        function: Callable[..., Any],
        takes_destinations: bool,
        slots: Sequence[int],
        timed: bool,
        gated: bool = True,
        seeds: Sequence[int] = (),
        measures_memory: bool = False,
        in_slots: bool = False,
    ) -> list[Sample]:
        """One call for each slot, given by its address. Any `seeds` are torch's, a call each."""
        if not slots:
            return []
        copy = self._backend.copier()
        is_step = isinstance(function, TrainingStep)
        calls = [
            call
            for slot, seed in itertools.zip_longest(slots, seeds[: len(slots)])
            for caller in [self._within(slot) if in_slots else self]
            for call in caller._calls(function, takes_destinations, copy, slot, seed)
        ]
        for call in () if gated else calls:
            call.gating = Gating()
        if measures_memory:
            with self._backend.watching_memory() as peak:
                samples = self._sampler.run(calls, timed)
            given_bytes = sum(span.size for span in self._layout.outputs) * takes_destinations
            self.peak_bytes = peak[0] + given_bytes if peak else None
        else:
            samples = self._sampler.run(calls, timed)
        if is_step:
            samples = [*map(Sample.of_parts, zip(samples[::2], samples[1::2], strict=True))]
        for (span, tensor), form in zip(self._tensors.items(), self._forms, strict=True):
            if _form(tensor) != form:
                raise Rejection(
                    "changed_input",
                    f'changed the shape, strides or memory of its argument "{span.name}"; '
                    "work on a view, and write results with copy_",
                )
        return samples

    def call_held(
        self,
        function: Callable[..., Any],
        takes_destinations: bool,
        slot: int,
        order: Run,
        signals: Signals,
    ) -> Reply:
        """In the slot itself. Only a returned output that the judge does not watch is copied."""
        caller, reply = self._within(slot), Reply()
        caller._held, caller._shapes = (order, reply), reply.shapes
        copy, seed = self._backend.copier(), next(iter(order.seeds), None)
        (call,) = caller._calls(function, takes_destinations, copy, slot, seed)
        call.reset()
        call.before()
        with collector_paused(), self._backend.held(signals):
            is_converted = call.after(call.run()) is None
        reply.has_converted = is_converted and not self._has_variable_size
        return reply

    def _calls(
        self,
        function: Callable[..., Any],
        takes_destinations: bool,
        copy: Copy,
        slot: int,
        seed: int | None,
    ) -> list[Call]:
        """One, or two for a training step, whose passes are timed apart."""
        layout, keep = self._layout, functools.partial(self._keep_returned, copy, slot)
        if isinstance(function, TrainingStep):
            forward = functools.partial(function.forward, *self.inputs)
            keep_outputs = functools.partial(keep, layout.outputs[: function.count], False)
            keep_gradients = functools.partial(keep, layout.outputs[function.count :], True)
            calls = [
                Call(forward, self._gating, after=keep_outputs),
                Call(function.backward, self._backward, after=keep_gradients),
            ]
        elif takes_destinations:
            run = functools.partial(function, *self.inputs, *self.destinations)
            after = functools.partial(self._keep_destinations, copy, slot)
            calls = [Call(run, self._gating, after=after)]
        else:
            run = functools.partial(function, *self.inputs)
            calls = [Call(run, self._gating, after=functools.partial(keep, layout.outputs, True))]
        refilled = layout.size if takes_destinations else layout.input_bytes
        calls[0].before = functools.partial(self._refill, copy, slot, refilled)
        if seed is not None:
            calls[0].reset = functools.partial(self._backend.seed, seed)
        return calls

    def _refill(self, copy: Copy, slot: int, size: int) -> None:
        if slot != self._address:
            copy(self._address, slot, size)
        increment_version(self._refilled)

    def _keep_destinations(self, copy: Copy, slot: int, result: object) -> int:
        input_bytes, size = self._layout.input_bytes, self._layout.size
        if slot == self._address:
            return 0
        if size > input_bytes:  # outputs first, before anything left running can finish them
            copy(slot + input_bytes, self._address + input_bytes, size - input_bytes)
        copy(slot, self._address, input_bytes)
        return 2

    def _keep_returned(
        self, copy: Copy, slot: int, spans: Sequence[Span], is_last: bool, result: object
    ) -> int | None:
        names = [span.name for span in spans]
        copies_inputs = self.copies_inputs_back and is_last and slot != self._address
        try:
            values = returned_values(result, names, self._optional, self._may_return_dict)
        except ReturnError as error:
            raise Rejection("wrong_return", str(error)) from None
        converted = False
        if self._has_variable_size:
            self._shapes.append({})
        with _without_modes():
            for span, value in zip(spans, values, strict=True):
                if value is None and span.name in self._optional:
                    continue  # its poison stays, which tells the judge
                tensor = self._dense(span, value)
                converted |= tensor is not value
                size = span.size
                if span.variable_size:
                    self._shapes[-1][span.name] = list(_Raw.size(tensor))
                    size = _Raw.numel(tensor) * _Raw.element_size(tensor)
                if size and not self._lends(span, tensor, may_lend=tensor is value):
                    copy(slot + span.start, _Raw.data_ptr(tensor), size)
        if copies_inputs:
            copy(slot, self._address, self._layout.input_bytes)
        copies = sum(value is not None for value in values) + copies_inputs
        return None if converted or self._has_variable_size else copies

    def _lends(self, span: Span, tensor: Any, may_lend: bool) -> bool:
        """Whether the judge takes the output from where it lies. A converted one is not lent,
        since the next conversion could reuse its memory.
        """
        if self._held is None:
            return False
        (order, reply), address = self._held, _Raw.data_ptr(tensor)
        if may_lend and not span.variable_size:
            offset = address - self._address
            is_in_slot = 0 <= offset < self._layout.size
            if place := ("", offset) if is_in_slot else self._backend.lend(address):
                reply.loans[span.name] = Loan(*place)
        is_watched = reply.loans.get(span.name) in order.watched.get(span.name, ())
        reply.has_copied |= not is_watched
        return is_watched

    def _dense(self, span: Span, value: Any) -> Any:
        """A returned value as the bytes of its output, or a Rejection."""
        subject, dtype = f'output "{span.name}"', torch_dtype(span.dtype)
        if not span.shape and type(value) in (bool, int, float):
            if type(value) is float and not dtype.is_floating_point:
                raise Rejection(
                    "wrong_dtype", f"{subject}: expected {span.dtype.value}, found float"
                )
            return torch.full((), value, dtype=dtype, device=self._device)
        if type(value) not in _PLAIN:
            raise Rejection(
                "wrong_return",
                f"{subject}: expected a plain torch.Tensor, found {type(value).__name__}",
            )
        shape, found, device, layout = (
            field.__get__(value) for field in (_Raw.shape, _Raw.dtype, _Raw.device, _Raw.layout)
        )
        if span.variable_size and shape.numel() > span.shape[0]:
            raise Rejection(
                "wrong_shape",
                f"{subject}: expected at most {span.shape[0]} elements, found {list(shape)}",
            )
        if shape != span.shape and not span.variable_size:
            raise Rejection(
                "wrong_shape", f"{subject}: expected shape {list(span.shape)}, found {list(shape)}"
            )
        if found is not dtype and not (self._may_widen and _widens(found, dtype)):
            name = str(found).removeprefix("torch.")
            raise Rejection("wrong_dtype", f"{subject}: expected {span.dtype.value}, found {name}")
        if layout is not torch.strided or (
            device != self._device and span.shape and not self._trusted
        ):
            raise Rejection(
                "wrong_return",
                f"{subject}: expected a dense tensor on {self._device}, found {layout} on {device}",
            )
        if found is dtype and device == self._device and not _Raw.is_neg(value):
            if _Raw.is_contiguous(value):
                return value
            order = sorted(range(len(shape)), key=_Raw.stride(value).__getitem__, reverse=True)
            if (
                self._held
                and not span.variable_size
                and _Raw.is_contiguous(_Raw.permute(value, order))
            ):
                self._held[1].orders[span.name] = order
                return value
        with _without_dispatch():
            return _Raw.contiguous(_Raw.resolve_neg(_Raw.to(value, self._device, dtype)))


def _widens(found: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether every value of one type is a value of the other."""
    is_alike = found.is_floating_point == wanted.is_floating_point and not found.is_complex
    return is_alike and found.itemsize < wanted.itemsize and wanted.is_signed


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return _Raw.data_ptr(tensor), _Raw.size(tensor), _Raw.stride(tensor), tensor.dtype
