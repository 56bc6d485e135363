"""The judge: one process per device that makes inputs, runs references and decides.

It never imports a solution's code, and expected outputs never leave it.
"""

import functools
import os
import re
import select
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from kernelgauge import torch_internals
from kernelgauge.backends import claim_backend
from kernelgauge.backends.base import NO_IPC, Arena, is_out_of_memory
from kernelgauge.building.architecture import local_architecture
from kernelgauge.building.blame import extension_fault, printed_output
from kernelgauge.building.needs import check_device
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.comparison import errors_of
from kernelgauge.checking.default_rule import Scaled, typical_rms
from kernelgauge.checking.layout import Layout, lay_out
from kernelgauge.checking.variants import Variant
from kernelgauge.errors import InputError, KernelgaugeError, UnavailableError
from kernelgauge.evaluating.judging import backward
from kernelgauge.evaluating.judging.hard_phase import HardPhase
from kernelgauge.evaluating.judging.overheads import overheads_of
from kernelgauge.evaluating.judging.reference_cache import ReferenceCache
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.judging.verdict import TrialRunner, evaluation_of
from kernelgauge.evaluating.messages import (
    Assignment,
    Build,
    Hello,
    Job,
    Order,
    Ready,
    Report,
    Start,
)
from kernelgauge.evaluating.parking import Parked
from kernelgauge.evaluating.pool import CandidateHandle, DidNotStart, Overheads, Pool
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.state import torch_settings
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.stopwatch import stopwatch
from kernelgauge.formats import DType, Evaluation, Measurement
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.formats.provenance import Provenance
from kernelgauge.limits import peaks
from kernelgauge.timing.cores import spin_until_readable

_REFERENCES_SHARE = 4  # of the device's free memory, as a divisor
_ARENA_SHARE = 32
_BYTES_PER_SPARE = 8 << 30  # a context takes about half a gigabyte
_MOST_SPARES = 16
_NEXT_JOB_WAIT_S = 1
_SPIN_S = 0.01  # the next job of a run comes within a few milliseconds
_PARKED_POLLS, _PARKED_POLL_S = 20, 0.005
# A workload usually needs four sets, the arena, the candidate's buffer at two addresses, and room
# to compute. In low-memory mode it needs only the arena and the candidate's buffer.
_USUAL_BUFFERS, _LOW_MEMORY_BUFFERS = 10, 2
# Rechecks run the reference a dozen times, in float64 too, and may build a model first.
_VARIANT_S, _CALLS_PER_VARIANT = 120, 200
_FROM_OUTSIDE = re.compile(r"its process was (stopped|killed by SIG(KILL|TERM|HUP|INT)\b)")
_USUAL_TYPES = {DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16}


def serve(channel: Channel, descriptors: list[int]) -> None:
    channel.send(Ready(pid=os.getpid()))
    try:
        judge = _Judge(channel, socket.socket(fileno=descriptors[0]))
    except (KernelgaugeError, RuntimeError) as error:
        channel.send(Report(skipped=describe(error), spent=True))
        return
    channel.send(Report(hello=judge.hello))
    if spares := channel.receive(Start).spares:
        judge.start_spares(spares)
    while True:
        assignment = channel.receive(Assignment)
        stopwatch.restart()
        report = judge.report_on(assignment)
        report.compiling, report.seconds = judge.pool.compiling(), stopwatch.restart()
        report.replaced, judge.pool.leftover = judge.pool.leftover, None
        channel.send(report)
        # The worker may skip the jobs that were to follow.
        if (
            judge.has_confined
            and not select.select([channel.connection], [], [], _NEXT_JOB_WAIT_S)[0]
        ):
            judge.release_device()
        if assignment.expect_more and not assignment.job.sandbox:
            judge.pool.stand_by(keeps_current=bool(assignment.job.session))
        if judge.pool.shares_a_core:
            spin_until_readable(channel.connection, _SPIN_S)


class _Judge:
    def __init__(self, channel: Channel, requests: socket.socket) -> None:
        self._channel = channel
        backend = self._backend = claim_backend()
        self._free_bytes, usable = backend.free_bytes(), backend.usable_bytes()
        gpu = backend.gpu_properties()
        self.hello = Hello(
            environment=backend.environment(),
            architecture=local_architecture() if gpu else None,
            gpu=gpu,
            budget_bytes=usable // _REFERENCES_SHARE,
        )
        self._references = ReferenceCache(backend, self.hello.budget_bytes)
        self._arena = Arena(backend, usable // _ARENA_SHARE // 4096 * 4096)
        spares = min(max(1, usable // _BYTES_PER_SPARE), _MOST_SPARES)
        self.pool = Pool(requests, self._arena, spares, backend.shares_a_core)
        torch_internals.choose_attention_order(backend.device)
        self._torch_settings, self._last_definition = torch_settings(), ""
        self._is_warm = False
        self._built: tuple[object, str, str] | None = None
        self._build_failure: tuple[Rejection, str, Provenance | None] | None = None
        self._overheads: Overheads | None = None
        """The last that were measured on a quiet device."""
        self._locks = ExitStack()
        peaks.before_measuring.append(self._end_confined)

    @property
    def has_confined(self) -> bool:
        return self.pool.current is not None and self.pool.current.is_confined

    def start_spares(self, count: int) -> None:
        """While the first problems are sized and built. A fault shows again in the first job."""
        with suppress(KernelgaugeError, RuntimeError, OSError), self._backend.lock():
            self._arena.resize(0)
            self.pool.start_ahead(may_be_reused=False, count=count)
            self.pool.settle()

    def release_device(self) -> None:
        """A confined process can't be paused, so the device stays locked while one lives."""
        with self._locks:
            self._end_confined()

    def report_on(self, assignment: Assignment) -> Report:
        job, compiled = assignment.job, assignment.compiled
        if self._built != _load_key(job):
            self.release_device()
        if self._stays_parked(job):
            return Report(is_parked=True)
        is_new = job.definition_hash != self._last_definition
        if is_new and torch_settings() != self._torch_settings:
            return Report(spent=True, resend=True)  # the last reference would affect this one
        self._last_definition = job.definition_hash
        try:
            if compiled and compiled.unavailable:
                raise UnavailableError(compiled.unavailable)
            if compiled and compiled.failure:
                environment, rejection = self.hello.environment, Rejection(*compiled.failure)
                return Report(
                    evaluation=evaluation_of(job, environment, None, rejection, compiled.log)
                )
            try:
                check_device(job.solution, on_gpu=self.hello.architecture is not None)
            except UnavailableError as error:
                if compiled:
                    raise UnavailableError(f"it compiles, but {error}") from None
                raise
            self._references.drop_expired(job)
            self._references.find(job)  # one known to be faulty needs no lock and no build
            if assignment.only_prepares and self._references.is_finished(job):
                return Report()
            with stopwatch.stage("waiting for the device"):
                self._locks.enter_context(self._backend.lock())
            self._channel.send(Report(stage="solution"))
            try:
                if assignment.only_prepares:
                    self._prepare_ahead(job)
                    return Report()
                return Report(evaluation=self._evaluate(assignment))
            except Parked:
                self.pool.park(job, self._references.find(job))
                return Report(is_parked=True)
            finally:
                self.pool.settle()
        except KernelgaugeError as error:
            return Report(skipped=str(error), spent=self._backend.is_broken())
        except (RuntimeError, MemoryError, OSError) as error:
            remedy = "; free memory on the device" if is_out_of_memory(error) else ""
            traceback.print_exc()
            return Report(skipped=f"the judge failed: {describe(error)}{remedy}", spent=True)
        finally:
            needed = (each.job.reference_key for each in self.pool.parked.values())
            if not (assignment.keep_reference or job.reference_key in needed):
                self._references.drop(job)
            if not (self.has_confined and assignment.is_continued):
                self.release_device()

    def _stays_parked(self, job: Job) -> bool:
        """Waits a moment, since such a job is sent only when there is no other."""
        parking = self.pool.parked.get(job.key)
        for _ in range(_PARKED_POLLS):
            if not (parking and parking.candidate.is_compiling()):
                return False
            time.sleep(_PARKED_POLL_S)
        return True

    def _end_confined(self) -> None:
        if self.has_confined:
            self.pool.kill()

    def _evaluate(self, assignment: Assignment, is_alone: bool = False) -> Evaluation:
        job, trial = assignment.job, None
        outcome: Measurement | Rejection
        try:
            trial = self._prepare(assignment, may_park=not is_alone, is_alone=is_alone)
            outcome = trial.run()
            if backward.is_wanted(job):
                warnings = (*outcome.warnings, *self._check_backward(assignment, trial))
                outcome = outcome.model_copy(update={"warnings": tuple(dict.fromkeys(warnings))})
        except (Rejection, UnavailableError) as error:
            is_short = is_out_of_memory(error) or getattr(error, "cause", "") == "out_of_memory"
            # Spares and other workloads may have taken the memory, and anyone can send a signal.
            if (is_short or _FROM_OUTSIDE.match(str(error))) and not is_alone:
                traceback.clear_frames(error.__traceback__)
                self.pool.kill(spares_too=True)
                self._references.clear_for(job)
                self._channel.send(Report(stage="solution"))  # the worker's time limit starts anew
                return self._evaluate(assignment.model_copy(update={"batches_ahead": 0}), True)
            if (
                isinstance(error, DidNotStart)
                and NO_IPC in str(error)
                and self._backend.avoid_ipc()
            ):
                self.pool.kill(spares_too=True)
                self._arena.resize(0)
                return self._evaluate(assignment, is_alone)
            is_reused = self.pool.current is not None and self.pool.current.solutions > 0
            if is_reused and getattr(error, "may_be_inherited", True):
                traceback.clear_frames(error.__traceback__)
                self.pool.kill()
                self._channel.send(Report(stage="solution"))  # the worker's time limit starts anew
                return self._evaluate(assignment, is_alone)
            if isinstance(error, UnavailableError):
                self.pool.kill()
                raise
            outcome = error.copy()
        candidate = self.pool.current
        log = candidate.process.take_output() if candidate else ""
        provenance = candidate.provenance if candidate else None
        if candidate and candidate.is_spoilt:
            self.pool.kill()
        if isinstance(outcome, Rejection):
            output = printed_output(str(outcome), log)
            if outcome.spoils_process or trial is None or output:
                self.pool.kill()
            if output:  # raises UnavailableError if it shows that the machine lacks something
                outcome = outcome.copy(f"{outcome}: {extension_fault(output, job.solution)}")
            if trial is None:  # it would fail to build for every workload alike
                self._build_failure = self._build_failure or (outcome, log, provenance)
                outcome, log, provenance = self._build_failure
        return evaluation_of(job, self.hello.environment, trial, outcome, log, provenance)

    def _check_backward(self, assignment: Assignment, trial: TrialRunner) -> list[str]:
        """Judge the training step of a solution whose forward pass is right. Returns warnings."""
        job, is_required = assignment.job, bool(assignment.job.settings.backward)
        try:
            wanted = trial.data.possible_gradients
            gradients, warning = backward.in_common(wanted, trial.try_backward(wanted), is_required)
            if gradients is None:
                return [warning]
            job = backward.training_job(job, gradients)
            training = self._prepare(assignment.model_copy(update={"job": job}))
            warnings = training.run().warnings
        except Rejection as rejection:
            rejection.phase = "backward"
            raise
        except InputError as error:
            if is_required:
                raise InputError(f"backward: {error}; fix that, or drop --backward") from None
            return [f"gradients were not checked: {error}"]
        trial.take_in(training)
        return [*filter(None, [warning]), *warnings]

    def _prepare(
        self, assignment: Assignment, may_park: bool = False, is_alone: bool = False
    ) -> TrialRunner:
        job = assignment.job
        layout = lay_out(job.definition, job.workload.axes, ())
        buffer_bytes = layout.size
        if _USUAL_BUFFERS * buffer_bytes > self._free_bytes:  # another program may have ended since
            self._free_bytes = max(self._free_bytes, self._backend.free_bytes())
        if _USUAL_BUFFERS * buffer_bytes > self._free_bytes:
            self._make_low_memory(job, layout)
            may_park = False
        self._fit_arena(buffer_bytes)
        self.pool.kill_conflicting_parked(job, self._references.find(job))
        # Otherwise two jobs could end each other's processes for ever.
        may_park &= not assignment.was_parked or job.key in self.pool.parked
        # A confined process can't be paused, and a first call may leave too little memory.
        if job.sandbox or is_alone:
            self._finish_reference(job, buffer_bytes)
        self._load(assignment, may_park)
        data = self._begin_reference(job, buffer_bytes)
        finish = functools.partial(self._finish_reference, job, buffer_bytes)
        hard_inputs = functools.partial(self._references.hard_inputs, job)
        guard = functools.partial(self._on_variant, data)
        phase = HardPhase(data, hard_inputs, guard, assignment.unsound_variants)
        return TrialRunner(assignment, data, finish, self.pool, self._arena, phase)

    def _prepare_ahead(self, job: Job) -> None:
        buffer_bytes = lay_out(job.definition, job.workload.axes, ()).size
        if _USUAL_BUFFERS * buffer_bytes > self._free_bytes:
            return
        if not job.sandbox:
            self._fit_arena(buffer_bytes)
            self.pool.start_ahead(may_be_reused=not job.isolated)
        self._warm_up(job)
        self._finish_reference(job, buffer_bytes)

    def _begin_reference(
        self, job: Job, buffer_bytes: int, low_memory: bool = False
    ) -> ReferenceData:
        if data := self._references.find(job):
            return data
        with self._on_reference(job):
            slots = self._arena.capacity(buffer_bytes)
            return self._references.begin(job, buffer_bytes, slots, low_memory)

    def _finish_reference(self, job: Job, buffer_bytes: int, low_memory: bool = False) -> None:
        self._begin_reference(job, buffer_bytes, low_memory)
        if not self._references.is_finished(job):
            with self._on_reference(job):
                self._references.finish(job)

    @contextmanager
    def _on_reference(self, job: Job) -> Iterator[None]:
        """Nothing disturbs the reference, and it has a time limit of its own."""
        if job.sandbox:
            self.pool.kill()  # a pause would not stop its children or its kernels
        with self.pool.paused():
            self._channel.send(Report(stage="reference"))
            try:
                with stopwatch.stage("reference"):
                    yield
            finally:
                self._channel.send(Report(stage="solution"))

    @contextmanager
    def _on_variant(self, data: ReferenceData, variant: Variant) -> Iterator[None]:
        """If the reference hangs here or ends this process, the next judge skips the variant."""
        limit_s = _VARIANT_S + _CALLS_PER_VARIANT * data.call_ns / 1e9
        self._channel.send(Report(stage="reference", variant=variant.name, limit_s=limit_s))
        try:
            yield
        finally:
            if self._backend.is_broken():
                os._exit(1)
            self._channel.send(Report(stage="solution"))

    def _make_low_memory(self, job: Job, layout: Layout) -> None:
        """The reference has the device to itself, and then the solution has."""
        buffer_bytes = layout.size
        needed = _LOW_MEMORY_BUFFERS * buffer_bytes + sum(span.size for span in layout.outputs)
        if needed > self._free_bytes:
            raise InputError(
                f"the workload does not fit in the device's memory: checking its "
                f"{buffer_bytes / 1e9:.1f} GB needs {needed / 1e9:.1f} GB, and "
                f"{self._free_bytes / 1e9:.1f} GB are free; use a smaller workload"
            )
        self.pool.kill(spares_too=True)
        self._references.clear_for(job)
        if not self._references.is_finished(job):
            self._arena.resize(0)
            self._finish_reference(job, buffer_bytes, low_memory=True)
            self._references.clear_for(job)

    def _fit_arena(self, buffer_bytes: int) -> None:
        if not self._arena.suits(buffer_bytes):
            self.pool.kill(spares_too=True)
            self._arena.resize(buffer_bytes)

    def _load(self, assignment: Assignment, may_park: bool) -> None:
        job = assignment.job
        candidate, build = self._process_for(assignment)
        may_park &= self._backend.can_park and not job.sandbox and self.pool.has_room_to_park
        candidate.is_device_quiet = self._backend.is_quiet if may_park else None
        if build:
            with stopwatch.stage("loading"):
                candidate.ask(Order(build=build))

    def _process_for(self, assignment: Assignment) -> tuple[CandidateHandle, Build | None]:
        """With what it must load, unless it has the solution from earlier and that can go on."""
        job, candidate, key = assignment.job, self.pool.current, _load_key(assignment.job)
        # A kept copy of a constant belongs to one workload.
        may_go_on = not (job.isolated or job.settings.constants)
        is_same_code = may_go_on and self._built is not None and self._built[0] == key[0]
        goes_on = may_go_on and self._built == key
        is_new_definition = self._built is not None and self._built[1] != job.definition_hash
        if self._built != key:
            self._built, self._build_failure = key, None
        if self._build_failure:
            raise self._build_failure[0].copy()
        if (parking := self.pool.parked.get(job.key)) and parking.candidate.parked_order:
            self.pool.resume(job.key)
            return parking.candidate, parking.candidate.parked_order.build
        if candidate and goes_on:
            candidate.allow(job.settings.timeout_seconds)
            return candidate, None
        may_be_reused = not job.isolated and bool(assignment.batches_ahead or job.session)
        if not (self._is_warm or job.sandbox):
            self.pool.start_ahead(may_be_reused)
        self._warm_up(job)
        if job.sandbox:
            candidate = self.pool.acquire_confined(job.sandbox)
            candidate.allow(job.settings.timeout_seconds)
            with stopwatch.stage("confirming"):
                overheads = overheads_of(self._backend, self._arena, candidate)
            candidate.overheads = self._overheads = overheads or self._overheads
        elif candidate and is_same_code and is_new_definition:  # its imports may take seconds
            candidate.solutions += 1
        else:
            candidate = self.pool.acquire(
                None if job.isolated else job.session or job.run, may_be_reused
            )
        candidate.allow(job.settings.timeout_seconds)
        definition = job.gradients.definition if job.gradients else job.definition
        return candidate, Build(definition=definition, solution=job.solution, settings=job.settings)

    @stopwatch.stage("processes")
    def _warm_up(self, job: Job) -> None:
        """Compile and load the comparison's kernels, while the first candidate starts."""
        if self._is_warm:
            return
        self._is_warm, device = True, self._backend.device
        for dtype in {spec.dtype for spec in job.definition.outputs.values()} & _USUAL_TYPES:
            values = torch.empty((2, 256), dtype=torch_dtype(dtype), device=device).normal_()
            errors_of(values, values, Scaled(1, 1), typical_rms(values))
            torch.equal(values, values - values)


def _load_key(job: Job) -> tuple[object, str, str]:
    """The same for the jobs that one loaded solution can serve. Its first part is the code's."""
    return (job.run, job.solution_hash, job.settings), job.definition_hash, job.solution.name
