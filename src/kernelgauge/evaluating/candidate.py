"""A candidate's process: builds and calls one solution at a time, as the judge orders."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from kernelgauge.backends import claim_backend
from kernelgauge.backends.base import Backend, is_out_of_memory
from kernelgauge.backends.signals import Signals
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.builder import unload_all
from kernelgauge.building.returns import ReturnError
from kernelgauge.building.tracebacks import describe, users_traceback
from kernelgauge.checking.allocations import GuardedAllocations, has_compiled
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.evaluating.autotuning import Autotuning
from kernelgauge.evaluating.loaded_solution import LoadedSolution
from kernelgauge.evaluating.messages import (
    Build,
    Order,
    Ready,
    Reply,
    Run,
    Share,
)
from kernelgauge.evaluating.parking import Barrier
from kernelgauge.evaluating.processes import own_folder
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.children import die_first_without_memory
from kernelgauge.evaluating.processes.state import ProcessState
from kernelgauge.evaluating.provenance import ProvenanceWatch
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.sandbox import entering
from kernelgauge.timing.activity import MEMCPY, MEMSET
from kernelgauge.timing.cores import set_affinity
from kernelgauge.timing.launchers import LaunchWatch
from kernelgauge.timing.locking import trust_callers_lock

_OF_THE_SANDBOX = (errno.EACCES, errno.EPERM, errno.EFBIG, errno.EAGAIN)


def serve(channel: Channel, descriptors: list[int], may_be_reused: bool = False) -> None:
    trust_callers_lock()
    die_first_without_memory(900)  # but after a dry run, whose end costs nothing
    backend, share = claim_backend(), channel.receive(Share)
    arena_address = backend.open_shared(descriptors[0], share.arena)
    candidate = _Candidate(backend, arena_address, Signals(descriptors[1]), descriptors[2:])
    if may_be_reused:
        candidate.note_state()
    cores = os.sched_getaffinity(0)
    channel.send(Ready(pid=os.getpid()))
    while True:
        order = channel.receive(Order)
        set_affinity(0, cores)  # the judge may have pinned it, to wake it on the judge's own core
        for reply in candidate.obey(order):
            cores = os.sched_getaffinity(0)
            channel.send(reply)


class _Candidate:
    def __init__(
        self, backend: Backend, arena_address: int, signals: Signals, pages: list[int]
    ) -> None:
        """`pages` has its barrier's descriptor, unless it is confined."""
        self._backend, self._arena_address, self._signals = backend, arena_address, signals
        self._folder = Path.cwd()
        self._barrier = Barrier(pages[0], self._folder) if pages and backend.can_park else None
        backend.warm_up()
        watching = LaunchWatch().watching() if backend.device.type == "cuda" else nullcontext()
        with watching, GuardedAllocations(backend.device, 8) as guards:  # loads what these need
            torch.empty(1, device=backend.device)
        guards.overrun()
        entering.seal()
        # Not in the sandbox: a dry run may have planted code in the compilers' caches, and the
        # judge measures its overheads in this process before any of the solution has run.
        if not entering.is_inside:
            backend.load_compilers()
        self._autotuning = Autotuning(backend.device.index)
        self._provenance = ProvenanceWatch()
        self._usual_warnings = backend.sampler("auto", "cold").warnings
        self._watch, self._timed_kernels = LaunchWatch(), set[str]()
        self._start: ProcessState | None = None
        self._order: Build | None = None
        self._solution: LoadedSolution | None = None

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
        if run and run.is_held and not run.calls:
            with self._backend.held(self._signals):
                return Reply()
        if order.build:
            if (
                self._solution
            ):  # the same code for another definition must learn nothing from the last
                own_folder.empty(self._folder)
                if has_compiled():
                    torch.compiler.reset()
            self._order = order.build
            with self._watching(True), self._parkable(True):  # it may capture a graph as it loads
                self._solution = LoadedSolution(
                    order.build, self._backend, self._arena_address, self._barrier
                )
        solution = self._solution
        assert solution is not None, "the judge has a solution built first"
        if order.open:
            solution.open(order.open)
        if order.vary_parameters:
            return solution.vary_parameters(order.vary_parameters)
        if order.try_backward:
            with self._autotuning.by_our_timer(True), solution.building(True):
                return solution.try_backward(order.try_backward)
        if run is None:
            return Reply()
        if run.is_held:
            return solution.call_held(run, self._signals)
        # Watching slows launches, so the last calls get it only if the timed ones had new kernels.
        has_new = run.guards_allocations and not self._timed_kernels <= self._watch.owners.keys()
        with (
            self._autotuning.by_our_timer(run.is_first),
            solution.building(run.is_first),
            self._watching(run.is_first or has_new),
            self._parkable(run.is_first),
        ):
            reply = solution.run(run)
        self._timed_kernels.update(*(sample.kernels for sample in reply.samples))
        self._timed_kernels -= {MEMCPY, MEMSET}
        if run.guards_allocations and self._watch.has_watched:
            reply.owners = self._watch.owners
        return reply

    def _watching(self, is_wanted: bool) -> AbstractContextManager[None]:
        assert self._order is not None, "the judge has a solution built first"
        uses_cupti = self._order.settings.clock in ("auto", "cupti")
        is_possible = uses_cupti and self._backend.device.type == "cuda"
        return self._watch.watching() if is_wanted and is_possible else nullcontext()

    def _parkable(self, may_compile: bool) -> AbstractContextManager[None]:
        barrier = self._barrier if may_compile else None
        return barrier.arming(self._watch.watch_calls) if barrier else nullcontext()

    def _unload(self) -> str | None:
        """Forget the solution. Returns how the process still differs from a new one, if at all."""
        if self._start is None:
            return "its process had not noted its state"
        self._backend.synchronize()
        warnings = self._solution.sampler.warnings if self._solution else []
        self._solution = None
        self._provenance.forget()
        self._watch, self._timed_kernels = LaunchWatch(), set()
        if not unload_all():
            return "something still refers to its code"
        if warnings and warnings != self._usual_warnings:  # as when a profiler has taken CUPTI
            return "the timer had to fall back"
        if not own_folder.empty(self._folder):
            return "it left files that can't be removed"
        return self._start.restore()

    def _is_in_own_folder(self, name: object) -> bool:
        return isinstance(name, str) and (self._folder / name).is_relative_to(self._folder)

    def _diagnose(self, error: BaseException) -> Rejection:
        assert self._order is not None, "no solution's code runs before its order"
        origin = (error.__cause__ or error) if isinstance(error, BuildError) else error
        words = str(error) if isinstance(error, BuildError) else describe(error)
        blame_machine(origin, self._order.solution)
        if self._backend.is_broken():
            return Rejection("broken_context", f"broke its CUDA context: {words}")
        if is_out_of_memory(origin):
            return Rejection("out_of_memory", f"ran out of memory: {words}")
        if isinstance(origin, FileNotFoundError) and self._is_in_own_folder(origin.filename):
            words += "; a solution runs in an empty folder, so give the file's whole path"
        if entering.is_inside and getattr(origin, "errno", 0) in _OF_THE_SANDBOX:
            words += "; the sandbox does not allow that"
        if isinstance(origin, ReturnError):
            return Rejection("wrong_return", str(origin))
        if isinstance(origin, SystemExit):
            return Rejection("exit", f"tried to exit its process: {words}")
        return Rejection("build_error" if self._solution is None else "exception", words)
