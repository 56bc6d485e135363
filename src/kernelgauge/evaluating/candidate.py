"""A candidate's process: builds and calls one solution at a time, as the judge orders."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from kernelgauge.backends import claim_backend
from kernelgauge.backends.base import Backend, is_out_of_memory, mixes_devices
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.builder import build_on, unload_all
from kernelgauge.building.cache import extensions_folder
from kernelgauge.building.extensions import building_extensions, builds_extension
from kernelgauge.building.live_parameters import Constant, live_solution, updated_buffers
from kernelgauge.building.runnable import entry_function
from kernelgauge.building.tracebacks import describe, users_traceback
from kernelgauge.checking.allocations import GuardedAllocations, has_compiled
from kernelgauge.checking.layout import lay_out
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.evaluating.autotuning import Autotuning
from kernelgauge.evaluating.calling import Caller
from kernelgauge.evaluating.deriving import names_no_device
from kernelgauge.evaluating.messages import (
    Build,
    Open,
    Order,
    Ready,
    Reply,
    Run,
    Share,
    VaryParameters,
)
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.children import die_first_without_memory
from kernelgauge.evaluating.processes.state import ProcessState
from kernelgauge.evaluating.provenance import ProvenanceWatch
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats.definition import conventions
from kernelgauge.formats.solution import solution_hash
from kernelgauge.timing.locking import trust_callers_lock

_GUARDED_ALLOCATION_BYTES = 1 << 26


def serve(channel: Channel, descriptors: list[int]) -> None:
    trust_callers_lock()
    die_first_without_memory(900)  # but after a dry run, whose end costs nothing
    backend, share = claim_backend(), channel.receive(Share)
    candidate = _Candidate(backend, backend.open_shared(descriptors[0], share.arena))
    if share.may_be_reused:
        candidate.note_state()
    channel.send(Ready(pid=os.getpid()))
    while True:
        for reply in candidate.obey(channel.receive(Order)):
            channel.send(reply)


class _Candidate:
    def __init__(self, backend: Backend, arena_address: int) -> None:
        self._backend, self._arena_address = backend, arena_address
        backend.warm_up()
        with GuardedAllocations(backend.device, 8) as guards:  # loads the kernels that this needs
            torch.empty(1, device=backend.device)
        guards.overrun()
        self._autotuning = Autotuning(backend.device.index)
        self._provenance = ProvenanceWatch()
        self._usual_warnings = backend.sampler("auto", "cold").warnings
        self._start: ProcessState | None = None
        self._order: Build | None = None
        self._solution: _LoadedSolution | None = None

    def note_state(self) -> None:
        self._start = ProcessState(self._backend)

    def obey(self, order: Order) -> Iterator[Reply]:
        if order.open:
            self._provenance.open_workload()
        runs: Sequence[Run | None] = order.runs or (None,)
        for run in runs:
            reply = self._reply_to(order, run)
            reply.provenance, order.open = self._provenance.current(), None
            yield reply
            if reply.failure or reply.unavailable:
                return

    def _reply_to(self, order: Order, run: Run | None) -> Reply:
        try:
            try:
                return self._carry_out(order, run)
            except (UnavailableError, Rejection):
                raise
            except BaseException as error:  # noqa: BLE001 - whatever the solution raises
                print(users_traceback(error), end="", file=sys.stderr)
                raise self._diagnose(error) from None
        except UnavailableError as error:
            return Reply(unavailable=str(error))
        except Rejection as rejection:
            return Reply(failure=(rejection.cause, str(rejection)))

    def _carry_out(self, order: Order, run: Run | None) -> Reply:
        if order.unload:
            return Reply(leftover=self._unload())
        if order.build:
            self._order = order.build
            self._solution = _LoadedSolution(order.build, self._backend, self._arena_address)
        solution = self._solution
        assert solution is not None, "the judge has a solution built first"
        if order.open:
            solution.open(order.open)
        if order.vary_parameters:
            return solution.vary_parameters(order.vary_parameters)
        if run is None:
            return Reply()
        with self._autotuning.by_our_timer(run.is_first), solution.building(run.is_first):
            return solution.run(run)

    def _unload(self) -> str | None:
        """Forget the solution. Returns how the process still differs from a new one, if at all."""
        if self._start is None:
            return "its process had not noted its state"
        self._backend.synchronize()
        warnings = self._solution.sampler.warnings if self._solution else []
        self._solution = None
        self._provenance.forget()
        if not unload_all():
            return "something still refers to its code"
        if warnings and warnings != self._usual_warnings:  # as when a profiler has taken CUPTI
            return "the timer had to fall back"
        return self._start.restore()

    def _diagnose(self, error: BaseException) -> Rejection:
        assert self._order is not None, "no solution's code runs before its order"
        origin = (error.__cause__ or error) if isinstance(error, BuildError) else error
        words = str(error) if isinstance(error, BuildError) else describe(error)
        blame_machine(origin, self._order.solution)
        if self._backend.is_broken():
            return Rejection("broken_context", f"broke its CUDA context: {words}")
        if is_out_of_memory(origin):
            return Rejection("out_of_memory", f"ran out of memory: {words}")
        if isinstance(origin, SystemExit):
            return Rejection("exit", f"tried to exit its process: {words}")
        return Rejection("build_error" if self._solution is None else "exception", words)


class _LoadedSolution:
    def __init__(self, order: Build, backend: Backend, arena_address: int) -> None:
        self._order, self._backend, self._arena_address = order, backend, arena_address
        self._device = backend.device
        self._caller: Caller | None = None
        self._live: Callable[..., Any] | None = None
        self._is_placed = False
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
            self._runnable = build(order.definition, self._order.solution)
        definition, self._caller = self._order.definition, None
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
        function, takes_destinations = entry_function(
            self._runnable, caller.inputs, caller.destinations, lambda: caller.refill(slots[0])
        )
        weights = getattr(function, "kernelgauge_weights", None)
        if self._is_placed and weights:
            weights.moves_attributes = True
            weights.place(weights.model, self._device)
        elif self._is_placed:
            function = functools.partial(_call_within, self._device, function)
        if order.is_live and self._live:
            function, self._live = self._live, None
        room = _GUARDED_ALLOCATION_BYTES + (0 if order.low_memory else 2 * size)
        guards = GuardedAllocations(self._device, room)
        guarded = order.guards_allocations and not has_compiled()
        plain, seeds = len(slots) - guarded, order.seeds
        caller.take_shapes()  # those of calls that failed
        samples = caller.run(
            function, takes_destinations, slots[:plain], order.timed, order.gated, seeds
        )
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
            was_placed=self._is_placed,
            unmatched=weights.unmatched if weights else [],
        )
        if order.guards_allocations and (guards.ran_out_of_room or not guarded):
            reply.unguarded = "large" if guarded else "compiled"
        return reply

    def vary_parameters(self, order: VaryParameters) -> Reply:
        caller, reply = self._caller, Reply()
        assert caller is not None, "the judge opens a workload first"
        function, _ = entry_function(self._runnable, caller.inputs)
        if (weights := getattr(function, "kernelgauge_weights", None)) is None:
            return Reply(updated=order.buffers)  # a plain function, whose state is not known
        if order.buffers:
            reply.updated = updated_buffers(weights.model, lambda: function(*caller.inputs))
        if order.constants:
            wanted = {name: Constant(*facts) for name, facts in order.constants.items()}
            self._live, reply.varied = live_solution(weights, wanted, order.seed)
        return reply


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


def _call_within(context: Any, function: Callable[..., Any], *args: Any) -> Any:
    with context:
        return function(*args)
