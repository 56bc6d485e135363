"""A worker is one device with its judge. Here are their interface, and this machine's workers."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Protocol

from kernelgauge.backends import host_memory, selecting
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import (
    Assignment,
    Compile,
    Compiled,
    Derive,
    Derived,
    Devices,
    FindDevices,
    Hello,
    Ready,
    Report,
    Start,
)
from kernelgauge.evaluating.precompiling.orders import mark_of, uses_torch_headers
from kernelgauge.evaluating.processes.children import STOPPED, Child, Ended, Lost
from kernelgauge.evaluating.processes.launching import ForkServer, fork_server
from kernelgauge.evaluating.sandbox.warden import breach_of
from kernelgauge.formats import Solution


class Worker(Protocol):
    """One device with its judge. Each method raises Lost once the worker is gone."""

    name: str
    host: str
    """Workers on one host share its cores and its build cache."""
    build_slots: int
    """How many builds its host can take at once. Known after `hello`."""

    def hello(self) -> Hello:
        """Waits until the judge is ready. Raises UnavailableError if the device can't be used."""

    def ping(self) -> None: ...

    def compile(self, order: Compile) -> Compiled:
        """May be called from many threads, also during `evaluate`."""

    def evaluate(self, assignment: Assignment) -> Report: ...

    def derive(self, order: Derive, limit_s: float) -> Derived:
        """Each of a task's workloads has the limit to itself."""


class Cluster(Protocol):
    patience_s: float | None
    """How long to wait for a missing worker. None if all must start, and none comes later."""

    def new_workers(self) -> Sequence[Worker]:
        """At first all of them, then those that have joined or replace a lost one."""

    def preload(self, package: str) -> None:
        """Import a package once, for all solutions to come."""

    def close(self) -> None: ...


_START_S = 600  # importing torch from a cold network disk takes minutes
_JUDGING_S = 600
_LONGEST_S = 1e9
_HUNG_BEFORE = (
    "reference: it did not finish on a workload that is no larger; "
    "fix the definition, or raise the timeout"
)
_BYTES_PER_BUILD = 3 << 30  # torch's headers take a compiler about two


class LocalCluster:
    patience_s: float | None = None

    def __init__(self, devices: Sequence[str] | None, spares: int = 0) -> None:
        """The first judges share out the `spares`: see `Start`."""
        self._devices, self._spares, self._server = devices, spares, fork_server()
        self._found: list[tuple[str, dict[str, str]]] = []
        self._workers: list[LocalWorker] = []
        self._lock, self._is_closed = threading.RLock(), False

    def new_workers(self) -> list["LocalWorker"]:
        """A fork server that has worked and then ends is replaced, with all of its workers."""
        self._found = self._found or self._find(self._devices)
        with self._lock:
            has_worked = any(worker.has_worked for worker in self._workers)
            if self._is_closed or (self._workers and not (has_worked and self._server.has_ended())):
                return []
            if self._workers:
                self._server.close()
                self._server = ForkServer()
            spares, self._spares = -(-self._spares // max(1, len(self._found))), 0
            self._workers = [LocalWorker(self._server, *device, spares) for device in self._found]
            return self._workers

    def preload(self, package: str) -> None:
        self._server.preload(package)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._server.close()

    def _find(self, names: Sequence[str] | None) -> list[tuple[str, dict[str, str]]]:
        """Each device's name, and the environment variables that select it."""
        with closing(Child(self._server.requests, "census")) as census:
            census.send(FindDevices(names=None if names is None else [*names]))
            try:
                devices = census.receive(Devices, _START_S)
            except (Ended, TimeoutError):
                raise UnavailableError(
                    f"torch could not count the GPUs; choose the device cpu\n{census.take_output()}"
                ) from None
        if devices.problem:
            raise UnavailableError(devices.problem)
        return [
            (name, selecting(name.partition(":")[0], visible))
            for name, visible in devices.visible.items()
        ]


class LocalWorker:
    """A handle on a judge's process, which it replaces when that is spent."""

    def __init__(
        self, server: ForkServer, name: str, variables: dict[str, str], spares: int = 0
    ) -> None:
        """`variables` select the device."""
        self._server, self.name, self._variables = server, name, variables
        self.host, self.build_slots, self.has_worked = "local", _build_slots(), False
        self._fatal: dict[tuple[str | None, object], str] = {}
        """By run and workload, why a reference ended its judge. With no run, it holds for all."""
        self._hung: dict[tuple[str, str], int] = {}
        """By run and definition, the size of the smallest workload whose reference has hung."""
        self._unsound: dict[object, list[str]] = {}
        """By workload, the hard inputs that did: an index out of range ends a CUDA context."""
        self._hello: Hello | None = None
        self._preparing, self._has_headers = threading.Lock(), False
        self._start(spares)

    def hello(self) -> Hello:
        if self._hello is None:
            try:
                with self._minding_the_server():
                    self._pid = self._process.receive(Ready, None).pid
                    report = self._process.receive(Report, None)  # it may wait for a lock
            except Ended as ended:
                report = Report(skipped=f"it {ended}. {self._process.last_words()}".strip())
            if report.hello is None:
                raise UnavailableError(
                    f"{self.name} can't be used ({report.skipped}); choose another device"
                )
            self._hello, self.has_worked = report.hello, True
        return self._hello

    def ping(self) -> None:
        if self._server.has_ended():
            raise Lost(STOPPED)

    def compile(self, order: Compile) -> Compiled:
        with self._minding_the_server():
            if order.sandbox and order.build == "fast":
                self._prepare_headers(order.solution)
            if order.dry_run:  # it runs the solution's code, so nothing that it says counts
                with suppress(Ended, OSError, ValueError):
                    self._dry_run(order)
                return Compiled()
            try:
                return self._compile(order, {}, None)
            except (Ended, OSError) as error:
                if order.sandbox and (breach := breach_of(getattr(error, "status", 0))):
                    return Compiled(failure=("build_error", f"its build {breach}"))
                return Compiled(unavailable=f"the build's process failed: {error}")

    def evaluate(self, assignment: Assignment) -> Report:
        job = assignment.job
        if self._hello and self._process.has_ended():  # while idle, so this job has no part in it
            self._process.close()
            self._start()
        fatal = self._fatal.get((None, job.reference_key)) or self._fatal.get(
            (job.run, job.reference_key)
        )
        if job.size_bytes >= self._hung.get((job.run, job.definition_hash), math.inf):
            fatal = fatal or _HUNG_BEFORE
        is_unbuilt = assignment.compiled and assignment.compiled.failure  # that needs no reference
        report = Report(skipped=None if is_unbuilt else fatal)
        with self._minding_the_server():
            if job.sandbox and job.settings.build == "fast":
                self._prepare_headers(job.solution)
            if report.skipped is None:
                report = self._ask(assignment)
                # A judge can outlive the server for a moment, and give up on the job for that.
                if report.skipped and (STOPPED in report.skipped or self._server.has_ended()):
                    raise Lost(STOPPED)
        if report.spent:
            self._process.close()
            self._start()
        return self.evaluate(assignment) if report.resend else report

    def derive(self, order: Derive, limit_s: float) -> Derived:
        with closing(Child(self._server.requests, "deriver", self._variables)) as child:
            try:
                child.send(order)
                pid = child.receive(Ready, None).pid
                derived = child.receive(Derived, None)  # it may wait for a lock
                while derived == Derived():
                    derived = TimeLimit(limit_s).wait(pid, partial(child.receive, Derived))
                return derived
            except (Ended, TimeoutError) as error:
                return Derived(problem=f"its process {str(error) or 'ran out of time'}")

    @contextmanager
    def _minding_the_server(self) -> Iterator[None]:
        try:
            yield
        except Lost:
            self._server.close()  # so that the cluster sees that it has ended
            raise

    def _prepare_headers(self, solution: Solution) -> None:
        """What a confined build makes serves it alone, so each would compile these again."""
        if uses_torch_headers(solution):
            with self._preparing:
                if not self._has_headers:
                    with (
                        closing(Child(self._server.requests, "preparer")) as child,
                        suppress(Ended),
                    ):
                        child.receive(Compiled, None)
                    self._has_headers = True

    def _dry_run(self, order: Compile) -> None:
        mark = mark_of(order)
        if mark and mark.exists():
            return
        self._compile(order, selecting("cpu"), order.limit_s)
        if mark:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _compile(
        self, order: Compile, variables: dict[str, str], limit_s: float | None
    ) -> Compiled:
        child = Child(self._server.requests, "compiler", variables, sandbox=order.sandbox)
        with closing(child):
            # Inside, it can't see whether its compilers wait for a core, and they can stop it.
            is_timed_here = order.sandbox and not order.dry_run
            child.send(order.model_copy(update={"limit_s": _LONGEST_S} if is_timed_here else {}))
            pid = child.receive(Ready, _START_S).pid
            if not is_timed_here:
                return child.receive(Compiled, limit_s)
            try:
                return TimeLimit(order.limit_s).wait(pid, partial(child.receive, Compiled))
            except TimeoutError:
                return Compiled(failure=("timeout", f"did not compile within {order.limit_s:g} s"))

    def _start(self, spares: int = 0) -> None:
        requests = self._server.requests
        self._process = Child(requests, "judge", self._variables, [requests.fileno()])
        self._process.send(Start(spares=spares))
        self._hello = None

    def _ask(self, assignment: Assignment) -> Report:
        job = assignment.job
        self.hello()
        limit_s = job.settings.timeout_seconds
        limits = {"waiting": None, "reference": 2 * limit_s + 10, "solution": limit_s + _JUDGING_S}
        report = Report(stage="waiting")
        unsound = self._unsound.get(job.reference_key, [])
        self._process.send(assignment.model_copy(update={"unsound_variants": unsound}))
        try:
            while report.stage != "done":
                report = self._next_report(report.limit_s or limits[report.stage])
        except (Ended, TimeoutError) as error:
            if report.variant and report.variant not in unsound:
                self._unsound[job.reference_key] = [*unsound, report.variant]
                return Report(spent=True, resend=True)
            fate = str(error) or f"did not finish within {limits[report.stage]:g} s"
            if report.stage != "reference":
                last = self._process.last_words()
                return Report(skipped=f"the judge {fate}; run it again. {last}".strip(), spent=True)
            reason = f"reference: its process {fate}; fix the definition, or raise the timeout"
            report = Report(skipped=reason, spent=True)
            # A death may be the machine's doing, and costs little to try again in a later run.
            self._fatal[job.run if isinstance(error, Ended) else None, job.reference_key] = reason
            if isinstance(error, TimeoutError):
                self._hung[job.run, job.definition_hash] = job.size_bytes
                report.has_hung = True
        self._process.take_output()
        return report

    def _next_report(self, limit_s: float | None) -> Report:
        receive = partial(self._process.receive, Report)
        return receive(None) if limit_s is None else TimeLimit(limit_s).wait(self._pid, receive)


def _build_slots() -> int:
    room = host_memory.available_bytes() // _BYTES_PER_BUILD
    return max(1, min(len(os.sched_getaffinity(0)), room))
