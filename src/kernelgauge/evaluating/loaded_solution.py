"""A solution in a candidate's process: its buffers for one workload, and its calls."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelgauge.backends.base import Backend, is_out_of_memory, mixes_devices
from kernelgauge.backends.signals import Signals
from kernelgauge.building.builder import build_on
from kernelgauge.building.cache import extensions_folder
from kernelgauge.building.extensions import building_extensions, builds_extension
from kernelgauge.building.live_parameters import Constant, live_solution, updated_buffers
from kernelgauge.building.returns import returning_outputs
from kernelgauge.building.runnable import entry_function
from kernelgauge.building.tracebacks import describe
from kernelgauge.building.training import (
    TrainingStep,
    model_function,
    requiring_gradients,
    same_parameters,
    tensors_of,
)
from kernelgauge.checking.allocations import GuardedAllocations, has_compiled
from kernelgauge.checking.layout import lay_out
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.calling import Caller
from kernelgauge.evaluating.deriving import names_no_device
from kernelgauge.evaluating.messages import (
    Build,
    Gradients,
    Open,
    Reply,
    Run,
    VaryParameters,
)
from kernelgauge.evaluating.parking import Barrier
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats.definition import conventions
from kernelgauge.formats.solution import solution_hash

_GUARDED_ALLOCATION_BYTES = 1 << 26
# Torch's words for a custom operator, a built-in one and a Function that lack a backward.
_NO_FORMULA = re.compile("no autograd formula|derivative for .* not implemented|must implement")


class LoadedSolution:
    def __init__(
        self, order: Build, backend: Backend, arena_address: int, barrier: Barrier | None
    ) -> None:
        self._order, self._backend, self._arena_address = order, backend, arena_address
        self._device, self._barrier = backend.device, barrier
        self._caller: Caller | None = None
        self._live: Any = None
        """The model with other values in its parameters, until it is called."""
        self._is_placed = False
        self._parameter_names: dict[str, str] | None = None
        self._gradients: Gradients | None = None
        """Set while the calls are training steps."""
        self.sampler = backend.sampler(order.settings.clock, order.settings.cache)
        self._key = solution_hash(order.solution)[:32]
        with extensions_folder(self._key):
            self._runnable = build_on(order.settings.build, order.definition, order.solution)

    @contextlib.contextmanager
    def building(self, is_first_call: bool) -> Iterator[None]:
        """Some solutions call `load_inline` only once they have their inputs."""
        if is_first_call and builds_extension(self._order.solution):
            with extensions_folder(self._key), building_extensions(self._order.settings.build):
                yield
        else:
            yield

    def open(self, order: Open) -> None:
        if order.definition:
            self._order = self._order.model_copy(update={"definition": order.definition})
            path = self._order.settings.build
            self._runnable = build_on(path, order.definition, self._order.solution)
        definition, self._gradients = order.training or (self._order.definition, None)
        self._caller = None
        self._layout = lay_out(definition, order.axes, self._order.settings.constants)
        # FlashInfer-Bench stopped taking dicts when it began to ask for the calling style.
        is_older = self._order.solution.spec.destination_passing_style is None
        with _allocating():
            self._caller = Caller(
                definition,
                self._layout,
                order.scalars,
                self._backend,
                self.sampler,
                may_return_dict=is_older or conventions(definition).may_return_dict,
            )

    def run(self, order: Run) -> Reply:
        """Code that is right on the CPU may leave a tensor there when we move its inputs."""
        definition = self._order.definition
        try:
            return self._run(order)
        except RuntimeError as error:
            is_portable = conventions(definition).has_models or names_no_device(
                definition.reference, definition.reference_files
            )
            is_lenient = is_portable and self._order.settings.rule == "default"
            if not (order.is_first and is_lenient and mixes_devices(error)):
                raise
        self._is_placed = True
        return self._run(order)

    def _run(self, order: Run) -> Reply:
        caller, size = self._caller, self._layout.size
        assert caller is not None, "the judge opens a workload first"
        if order.moves:
            with _allocating():
                caller.move(shift=order.low_memory)
        slots = caller.slots(self._arena_address, order)
        inputs = caller.inputs[: len(self._order.definition.inputs)]
        function, takes_destinations, weights = self._entry(caller, slots[0])
        model = None
        if order.is_live and self._live is not None and weights:
            model, self._live = weights.place(self._live, self._device), None
            function = weights.problem.kernelgauge_caller(model)
            function = returning_outputs(function, self._order.definition)
        if self._gradients:
            function, takes_destinations = self._step(self._gradients, inputs, model), False
        elif order.is_first and self._barrier:
            # If CUPTI misses the copy of its outputs, that would overwrite another job's buffers.
            function = functools.partial(_call_then, self._barrier.wait, function)
        room = _GUARDED_ALLOCATION_BYTES + (0 if order.low_memory else 2 * size)
        guards = GuardedAllocations(self._device, room)
        guarded = order.guards_allocations and not has_compiled()
        plain, seeds = len(slots) - guarded, order.seeds
        caller.take_shapes()  # those of calls that failed
        manner = order.timed, order.gated, seeds, order.measures_memory, order.in_slots
        samples = caller.run(function, takes_destinations, slots[:plain], *manner)
        if guarded:
            function = functools.partial(_call_within, guards, function)
            samples += caller.run(
                function, takes_destinations, slots[plain:], False, False, seeds[plain:]
            )
        if overrun := guards.overrun():
            raise Rejection("out_of_bounds", overrun)
        reply = Reply(
            samples=samples,
            cache=self.sampler.cache,
            warnings=self.sampler.warnings,
            shapes=caller.take_shapes(),
            peak_bytes=caller.peak_bytes,
            was_placed=self._is_placed,
            unmatched=weights.unmatched if weights else [],
        )
        if order.guards_allocations and (guards.ran_out_of_room or not guarded):
            reply.unguarded = "large" if guarded else "compiled"
        return reply

    def call_held(self, order: Run, signals: Signals) -> Reply:
        caller = self._caller
        assert caller is not None, "the judge opens a workload first"
        (slot,) = caller.slots(self._arena_address, order)
        function, takes_destinations, _ = self._entry(caller, slot)
        return caller.call_held(function, takes_destinations, slot, order, signals)

    def _entry(self, caller: Caller, slot: int) -> tuple[Callable[..., Any], bool, Any]:
        """What to call, whether it takes destinations, and a model's weights if it has any."""
        inputs = caller.inputs[: len(self._order.definition.inputs)]
        destinations = caller.destinations[: len(self._order.definition.outputs)]
        function, takes_destinations = entry_function(
            self._runnable, inputs, destinations, lambda: caller.refill(slot)
        )
        weights = getattr(function, "kernelgauge_weights", None)
        if self._is_placed and weights:
            weights.moves_attributes = True
            weights.place(weights.model, self._device)
        elif self._is_placed:
            function = functools.partial(_call_within, self._device, function)
        return function, takes_destinations, weights

    def vary_parameters(self, order: VaryParameters) -> Reply:
        caller, reply = self._caller, Reply()
        assert caller is not None, "the judge opens a workload first"
        inputs = caller.inputs[: len(self._order.definition.inputs)]
        function, _ = entry_function(self._runnable, inputs)
        if (weights := getattr(function, "kernelgauge_weights", None)) is None:
            return Reply(updated=order.buffers)  # a plain function, whose state is not known
        if order.buffers:
            reply.updated = updated_buffers(weights.model, lambda: function(*inputs))
        if order.constants:
            wanted = {name: Constant(*facts) for name, facts in order.constants.items()}
            self._live, reply.varied = live_solution(weights, wanted, order.seed)
        return reply

    def try_backward(self, wanted: Gradients) -> Reply:
        """Find the outputs that have a backward pass. Its faults show later, in a trial."""
        assert self._caller is not None, "the judge opens a workload first"
        inputs, names = self._caller.inputs, [*wanted.definition.outputs]
        held = self._parameters(inputs)
        parameters = {name: form for name, form in wanted.parameters.items() if name in held}
        wanted = wanted.model_copy(update={"outputs": [], "parameters": parameters})
        reply = Reply(parameters=[*parameters])
        try:
            values = dict(zip(names, self._step(wanted, inputs).forward(*inputs), strict=True))
        except Exception as error:
            if self._backend.is_broken() or is_out_of_memory(error):
                raise
            return Reply(no_backward=f"it fails where gradients are required ({describe(error)})")
        wanted.outputs = reply.differentiable = requiring_gradients(names, [*values.values()])
        if wanted.outputs:
            step = self._step(wanted, inputs)
            step.forward(*inputs, *(torch.ones_like(values[name]) for name in wanted.outputs))
            try:
                step.backward()
            except RuntimeError as error:
                if not _NO_FORMULA.search(str(error)):
                    raise
                return Reply(no_backward=f"it has no backward ({describe(error)})")
        return reply

    def _step(self, gradients: Gradients, inputs: list[Any], model: Any = None) -> TrainingStep:
        function, takes_destinations = entry_function(self._runnable, inputs)
        parameters = []
        if weights := getattr(function, "kernelgauge_weights", None):
            model = weights.model if model is None else model
            function = model_function(model, weights.problem, gradients.definition)
            held = tensors_of(model)
            parameters = [held[self._parameters(inputs)[name]] for name in gradients.parameters]
        elif takes_destinations:
            function = self._runnable.call_value_returning
        if self._is_placed and not weights:
            function = functools.partial(_call_within, self._device, function)
        return TrainingStep(
            function, gradients.definition, gradients.inputs, gradients.outputs, parameters
        )

    def _parameters(self, inputs: list[Any]) -> dict[str, str]:
        """The solution's name for each of the problem's parameters that it holds."""
        if self._parameter_names is None:
            function, _ = entry_function(self._runnable, inputs)
            self._parameter_names = {}
            if weights := getattr(function, "kernelgauge_weights", None):
                original, _ = weights.problem.kernelgauge_model(weights.problem.Model)
                wanted = dict(original.named_parameters())
                self._parameter_names = same_parameters(weights.model, wanted)
        return self._parameter_names


@contextlib.contextmanager
def _allocating() -> Iterator[None]:
    """A failure to allocate the harness's buffers is the machine's, and not the solution's."""
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        raise UnavailableError(
            f"the workload's tensors could not be set up ({describe(error)}); "
            "free memory on the device"
        ) from error


def _call_then(afterwards: Callable[[], None], function: Callable[..., Any], *args: Any) -> Any:
    result = function(*args)
    afterwards()
    return result


def _call_within(context: Any, function: Callable[..., Any], *args: Any) -> Any:
    with context:
        return function(*args)
