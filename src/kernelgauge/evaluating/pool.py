"""The one owner of a judge's candidate processes.

A CUDA context takes long to make and to end, and either disturbs a kernel that is being timed. So
both happen in the background, and `settle` waits for them before any timing. Where it can,
one process serves many solutions in turn.
"""

import contextlib
import os
import signal
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from kernelgauge.backends import selection
from kernelgauge.backends.base import Arena
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import Job, Order, Ready, Reply, Sandbox, Share
from kernelgauge.evaluating.parking import BarrierControl, Parked
from kernelgauge.evaluating.processes.children import Child, Ended
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.sandbox.warden import breach_of
from kernelgauge.evaluating.stopwatch import stopwatch
from kernelgauge.formats import Cause
from kernelgauge.formats.provenance import Provenance
from kernelgauge.timing.cores import current_core, pinned_to, set_affinity

_START_S, _UNLOADING_S = 120, 10
_FORGOTTEN_S = 600  # a parked process that has long waited for its turn belongs to a cancelled run
_CORES_PER_PARKED = 4
_MOST_SOLUTIONS = 64  # Triton never unloads a kernel, so a process grows a little with each


class DidNotStart(UnavailableError):
    """No solution has had a part in it, or in its words."""


@dataclass(frozen=True)
class Overheads:
    """What timing a candidate's held call costs, as measured before it has loaded a solution."""

    handover_ns: int
    evicting_ns: int
    copying_ns_per_byte: float


class CandidateHandle:
    def __init__(
        self,
        requests: socket.socket,
        arena: Arena,
        may_be_reused: bool,
        sandbox: Sandbox | None = None,
        shares_a_core: bool = False,
    ) -> None:
        self._barrier, shared = BarrierControl(), [arena.descriptor, arena.signals.descriptor]
        shared += [] if sandbox else [self._barrier.descriptor]
        role = "reusable candidate" if may_be_reused else "candidate"
        self.process = Child(requests, role, selection(), shared, sandbox)
        os.close(self._barrier.descriptor)
        self.is_device_quiet: Callable[[], bool] | None = None
        """Set while it may be parked."""
        self.parked_order: Order | None = None
        """Sending this again lets it go on."""
        self.ordered_ns = 0
        self.overheads: Overheads | None = None
        self.is_confined = sandbox is not None
        self.process.send(Share(arena=arena.handle))
        self.solutions = 0
        """How many it has loaded before the current one."""
        self.is_spoilt = False
        """It has crashed or hung, or still owes replies."""
        self._limit = TimeLimit(0)
        self._shares_a_core = shares_a_core
        self._core: int | None = None
        """The core that it was last woken on. The judge waits for its reply on the same core."""
        self._handle: psutil.Process | None = None
        self.provenance: Provenance | None = None
        """As of its last reply."""

    def wait_until_ready(self) -> psutil.Process:
        """No solution's code has run yet, so a failure here is the machine's."""
        try:
            self._handle = self._handle or psutil.Process(self.process.receive(Ready, _START_S).pid)
        except (Ended, TimeoutError, psutil.Error) as error:
            self.process.close()
            last = self.process.last_words()
            raise DidNotStart(
                f"a process for the solution did not start ({last or str(error) or 'timed out'}); "
                "check that the device is free and not in an exclusive compute mode"
            ) from None
        return self._handle

    def is_alive(self) -> bool:
        """Waits until it has started. One that has not is closed."""
        with contextlib.suppress(UnavailableError):
            if self.wait_until_ready() and not self.process.has_ended():
                return True
        self.process.close()
        return False

    def pause(self, paused: bool = True) -> None:
        """Stop its threads, which could otherwise slow down what the judge times meanwhile."""
        with contextlib.suppress(psutil.Error):
            self.wait_until_ready().send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def allow(self, seconds: float) -> None:
        """Start an evaluation's time limit, which only the candidate's own time runs down."""
        self._limit = TimeLimit(seconds)

    def ask(self, order: Order) -> Reply:
        self.send(order)
        return self.receive()

    def send(self, order: Order) -> None:
        if self.parked_order:
            assert self.parked_order.runs == order.runs, "a job begins as it did before"
            self.parked_order = None
            self._barrier.open()
        else:
            self._order, self.ordered_ns = order, time.perf_counter_ns()
            if self._shares_a_core:
                self._core = current_core()
                set_affinity(self.wait_until_ready().pid, {self._core})  # it unpins on waking
            with pinned_to(self._core):
                self.process.send(order)

    def is_compiling(self) -> bool:
        """Of one that is parked."""
        pid = self.wait_until_ready().pid
        return not self.process.has_ended() and self._barrier.is_compiling(pid, self._limit)

    def unload(self) -> str | None:
        """Have it forget its solution. Returns why it can't serve another, if it can't."""
        self.solutions += 1
        if self.solutions >= _MOST_SOLUTIONS:
            return f"its process had served {self.solutions} solutions"
        self.allow(_UNLOADING_S)
        try:
            return self.ask(Order(unload=True)).leftover
        except (Rejection, UnavailableError) as error:
            return f"unloading it failed: {error}"
        finally:
            self.process.take_output()

    def receive(self) -> Reply:
        pid, limit = self.wait_until_ready().pid, self._limit

        def attempt(seconds: float) -> Reply:
            try:
                with pinned_to(self._core):
                    return self.process.receive(Reply, seconds)
            except TimeoutError:
                self._core = None  # or each check of its progress would preempt it
                if self.is_device_quiet and self._barrier.try_to_park(pid, self.is_device_quiet):
                    self.parked_order = self._order
                    raise Parked from None
                raise

        try:
            reply = limit.wait(pid, attempt)
        except TimeoutError:
            reason = f"did not finish within {limit.seconds:g} s"
            if limit.was_stopped:
                reason = f"its process was stopped by a signal, and {reason}"
            raise Rejection("timeout", reason) from None
        except Ended as ended:
            if self.is_confined and (breach := breach_of(ended.status)):
                raise Rejection("exit", breach) from None
            cause: Cause = "exit" if ended.status >= 0 else "crash"
            raise Rejection(cause, f"its process {ended}") from None
        except ValueError:
            raise Rejection("tampering", "wrote into the judge's own pipe") from None
        self.provenance = reply.provenance
        if reply.unavailable:
            raise UnavailableError(reply.unavailable)
        if reply.failure:
            raise Rejection(*reply.failure)
        return reply


@dataclass
class _Parking:
    candidate: CandidateHandle
    job: Job
    run: str | None
    inputs: Callable[[], object] | None
    """A weak reference to its reference data."""
    busy_s: float
    """When it was last seen to compile."""


class Pool:
    def __init__(
        self, requests: socket.socket, arena: Arena, most_spares: int, shares_a_core: bool = False
    ) -> None:
        self.shares_a_core = shares_a_core
        self._requests, self._arena, self._most_spares = requests, arena, most_spares
        self._spares: list[CandidateHandle] = []
        self._finished: list[CandidateHandle] = []
        self._ending: list[CandidateHandle] = []
        self._idle: CandidateHandle | None = None
        """The last run's process, which holds no solution and is as it started."""
        self._run: str | None = None
        self.parked: dict[str, _Parking] = {}
        """By the key of each one's job."""
        self._acquired = self._replacements = 0
        self.current: CandidateHandle | None = None
        self.leftover: str | None = None
        """Why the last process could not serve the next solution of its run."""

    @stopwatch.stage("processes")
    def acquire(self, run: str | None, may_be_reused: bool) -> CandidateHandle:
        """A process that holds no solution: the last one, if it served the same run and is as it
        started, and otherwise a new one. With no run, always a new one.
        """
        last, last_run, self._run = self.current, self._run, run
        self._acquired += 1
        if self._idle and run == last_run and self._idle.is_alive():
            self.current, self._idle = self._idle, None
            return self.current
        if last and run and run == last_run:
            self.leftover = last.unload()
            if self.leftover is None:
                return last
        self.retire()
        self.settle()
        self._replacements += self._acquired > 1
        candidate = self._spares.pop() if self._spares else self._start(may_be_reused)
        candidate.wait_until_ready()
        self.current = candidate
        return candidate

    @stopwatch.stage("processes")
    def acquire_confined(self, sandbox: Sandbox) -> CandidateHandle:
        """Always a new one, since its walls are built for one solution.

        It never shares the judge's core: in a held call, both run at once.
        """
        self.kill()
        self.current = CandidateHandle(self._requests, self._arena, False, sandbox)
        self.current.wait_until_ready()
        return self.current

    @property
    def has_room_to_park(self) -> bool:
        cores = len(os.sched_getaffinity(0))
        return len(self.parked) < min(self._most_spares, max(1, cores // _CORES_PER_PARKED))

    def park(self, job: Job, data: object) -> None:
        """The current one, which has raised Parked. `data` is the job's reference data, if any."""
        assert self.current is not None, "it was waited for"
        inputs = weakref.ref(data) if data else None
        self.parked[job.key] = _Parking(self.current, job, self._run, inputs, time.monotonic())
        self.current = None

    def kill_conflicting_parked(self, job: Job, data: object) -> None:
        """Another with the same sources may hold the lock on the job's extensions. The job's own
        would be rejected if its first call began on reference data that has since been made again.
        """
        for key, parking in [*self.parked.items()]:
            has_same_sources = key != job.key and parking.job.solution_hash == job.solution_hash
            order, inputs = parking.candidate.parked_order, parking.inputs
            has_begun = key == job.key and order is not None and bool(order.runs)
            if has_same_sources or (has_begun and not (data and inputs and inputs() is data)):
                self.parked.pop(key).candidate.process.close()

    @stopwatch.stage("processes")
    def resume(self, key: str) -> None:
        self.retire()
        self.settle()
        parking = self.parked.pop(key)
        self.current, self._run = parking.candidate, parking.run

    def compiling(self) -> list[str]:
        """The keys of the parked ones that have no use for the GPU yet."""
        keys = [key for key, parking in self.parked.items() if parking.candidate.is_compiling()]
        for key, parking in [*self.parked.items()]:
            if key in keys:
                parking.busy_s = time.monotonic()
            elif time.monotonic() - parking.busy_s > _FORGOTTEN_S:
                self._finished.append(self.parked.pop(key).candidate)
        return keys

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the judge's own timing."""
        self.settle()
        if candidate := self.current:
            candidate.pause()
        try:
            yield
        finally:
            if candidate:
                candidate.pause(False)

    def retire(self) -> None:
        """Set the current process aside. It is idle, and stays paused until it is ended."""
        self._kill_finished()
        for process in filter(None, (self.current, self._idle)):
            process.pause()
            self._finished.append(process)
        self.current = self._idle = None

    def kill(self, spares_too: bool = False) -> None:
        """End the current process and the finished ones, or all of them, and wait for that."""
        self.retire()
        if spares_too:
            self._finished += [*self._spares, *(each.candidate for each in self.parked.values())]
            self._spares, self.parked = [], {}
        self._kill_finished()
        self.settle()

    @stopwatch.stage("processes")
    def start_spares(self, solutions_ahead: int) -> None:
        """For as many of those as have needed a new process so far. Spares start together, which
        is quicker than one by one.
        """
        expected = -(-solutions_ahead * self._replacements // max(1, self._acquired))
        if not self._spares:
            count = min(expected, 2 * self._replacements, self._most_spares)
            self._spares = [self._start(self._run is not None) for _ in range(count)]
        self._kill_finished()

    def stand_by(self, keeps_current: bool = False) -> None:
        """Have a new process ready for the next run, and perhaps the current one too."""
        if keeps_current and self._run and self.current and self.current.unload() is None:
            self._idle, self.current = self.current, None
        else:
            self.retire()
        self.start_ahead(may_be_reused=keeps_current)
        self._kill_finished()

    def start_ahead(self, may_be_reused: bool, count: int = 1) -> None:
        """Begin the processes that `acquire` will wait for, unless some are left."""
        count = min(count, self._most_spares)
        self._spares = self._spares or [self._start(may_be_reused) for _ in range(count)]

    @stopwatch.stage("processes")
    def settle(self) -> None:
        """Wait until no context is being made or ended."""
        while self._ending:
            self._ending.pop().process.close()
        self._spares = [spare for spare in self._spares if spare.is_alive()]

    def _start(self, may_be_reused: bool) -> CandidateHandle:
        return CandidateHandle(
            self._requests, self._arena, may_be_reused, shares_a_core=self.shares_a_core
        )

    def _kill_finished(self) -> None:
        while self._finished:
            self._ending.append(self._finished.pop())
            self._ending[-1].process.kill()
