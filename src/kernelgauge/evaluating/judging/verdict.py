"""Carries out a trial and its hard inputs in a candidate's process, and records the outcome."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from statistics import median
from typing import Any

import torch

from kernelgauge.backends.base import Arena
from kernelgauge.checking.variants import listed
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.batch import BatchLoop, Outcome
from kernelgauge.evaluating.judging import confirming
from kernelgauge.evaluating.judging.hard_phase import HardPhase
from kernelgauge.evaluating.judging.inspection import Inspector
from kernelgauge.evaluating.judging.reference_call import Outputs, ReferenceCall
from kernelgauge.evaluating.judging.reference_data import CallInputs, ReferenceData
from kernelgauge.evaluating.messages import (
    Assignment,
    Gradients,
    Job,
    Open,
    Order,
    Reply,
    Run,
    Shapes,
)
from kernelgauge.evaluating.pool import Pool
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.stopwatch import stopwatch
from kernelgauge.evaluating.trial import NewValues, Step, Timing, Trial, check_clock
from kernelgauge.formats import (
    Correctness,
    Environment,
    Evaluation,
    EvaluationStatus,
    Measurement,
    Performance,
    Phase,
    Record,
)
from kernelgauge.formats.definition import conventions
from kernelgauge.formats.measurement import Speedup
from kernelgauge.formats.ownership import Owner, Ownership
from kernelgauge.formats.provenance import Provenance
from kernelgauge.formats.record import VERSION, Backward, Training
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import kernel_times, summarise, summarise_parts, usable

_UNJOINED = (
    "work went on after the call had returned, on another stream or thread; "
    "make the caller's stream wait for it"
)
_ONE_ANSWER = (
    "every call had the same answer, so a solution that stores it would pass; make an input random"
)
_PLACED = (
    "as written it fails on a GPU, since it leaves a tensor on the CPU, which was moved for it; "
    "name the tensor's device, or in a model register it as a buffer"
)
_OVERWRITES = "{} writes over {}, which is right only if nothing else needs them"
_TOO_LITTLE = "its own kernels take {}, and {:g}% is required; do the work in kernels of its own"
_UNWATCHED = "its launches could not be watched, so none counts as its own; leave CUPTI alone"
_NEEDS_CUPTI = "--require-own-kernels needs a GPU and the CUPTI clock; use those, or drop it"
_UNCONFIRMED = "its time was not confirmed, since the GPU's memory can't be shared here"
_INPUTS_SHOWN = (
    "its time was confirmed on inputs that it could have seen early, "
    "for lack of memory or of new values"
)
_RETIMED_CALLS = 8
_UNGUARDED = {
    "compiled": "the tensors that it allocates had no guard band, since it uses torch.compile",
    "large": "some tensors that it allocates were too large for a guard band",
}


class TrialRunner:
    def __init__(
        self,
        assignment: Assignment,
        data: ReferenceData,
        finish_data: Callable[[], None],
        pool: Pool,
        arena: Arena,
        hard: HardPhase,
    ) -> None:
        """Until `finish_data` has been called, `data` can judge only the first call."""
        assert pool.current is not None, "the solution is built first"
        job, size = assignment.job, data.layout.size
        self._pool, self._candidate, self.data, self.hard = pool, pool.current, data, hard
        self._batches_ahead = 0 if data.low_memory or job.sandbox else assignment.batches_ahead
        capacity = 1 if data.low_memory else arena.capacity(size)
        self._trial = Trial(job.settings, job.seed, data.sets, size, capacity)
        self._finish_data = finish_data
        self._loop = BatchLoop(data, arena.buffers(capacity, size))
        self._is_confined = job.sandbox is not None
        self.confirmation = confirming.Confirmation(data, arena, self._candidate)
        training = (job.definition, job.gradients) if job.gradients else None
        self._open: Open | None = Open(
            axes=job.workload.axes, scalars=data.inputs.scalars, training=training
        )
        if conventions(job.definition).has_tasks and not training:
            self._open.definition = job.definition
        self._phase: Phase = "first call"
        self._reply = Reply()
        self._unjoined = 0
        self._sets_used: set[int] = set()
        self._untested = [*data.untested]
        self.inspector = Inspector(data)
        self.peak_bytes: int | None = None
        self._owners: dict[str, Owner] | None = None
        self.ownership: Ownership | None = None
        self.backward: Backward | None = None
        """Of a training step: this trial's own, or the one that followed it."""

    @property
    def untested(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys([*self._untested, *self.inspector.untested, *self.hard.untested])
        )

    @property
    def distinct_inputs(self) -> int:
        return 1 if self.data.has_one_answer else len(self._sets_used)

    def run(self) -> Measurement:
        """Raises a Rejection, with its phase, unless every call was right."""
        try:
            timing, timer = self._given_inputs(), self._reply
            measurement = summarise(timing.samples, timer.cache, (), timing.untimed)
            if not self.data.gradients:
                self._find_ownership(usable(timing.samples))
                measurement = self._confirmed(measurement) if self._is_confined else measurement
            if self.data.is_sampler:
                self._test_sampler()
            else:
                self._phase = "hard inputs"
                with stopwatch.stage("hard inputs"):
                    self.hard.run(self)
        except Rejection as rejection:
            rejection.phase = self._phase
            raise
        warnings = [*timer.warnings]
        if self.data.has_one_answer:
            warnings.append(_ONE_ANSWER)
        warnings += timing.warnings
        for name in sorted(self.inspector.omitted):
            warnings.append(f'it leaves out the optional output "{name}"')
        if overwritten := sorted(self.inspector.overwritten):
            writer = "its training step" if self.data.gradients else "it"
            warnings.append(_OVERWRITES.format(writer, listed(overwritten)))
        if self.data.gradients:
            passes = summarise_parts(timing.samples, timer.cache, timing.untimed)
            self.backward = self._backward(self.data.gradients, passes)
        return measurement.model_copy(update={"warnings": (*warnings, *measurement.warnings)})

    def check_held(self, call: ReferenceCall, buffer: torch.Tensor, shapes: list[Shapes]) -> None:
        (damage,) = self.data.verify(buffer[None], [call])
        found = self.inspector.inspect_other(buffer, call, damage, shapes)
        self._refuse_wrong(call, found)
        if self.data.is_sampler:
            tokens = found[self.data.layout.outputs[0].name].reshape(1, -1)
            self.inspector.test_draws([(call.arguments(), tokens)])

    def time_again(self) -> float:
        sets = [call % self.data.sets for call in range(_RETIMED_CALLS)]
        (samples,) = self._make([Step(sets, timed=True, in_slots=True)])
        return median(sample.latency_ns for sample in samples)

    def try_backward(self, wanted: Gradients) -> Reply:
        self._make([Step([0], "backward")])  # or its buffer would still hold hard inputs
        return self._candidate.ask(Order(try_backward=wanted))

    def take_in(self, training: "TrialRunner") -> None:
        """The findings of the trial of its training step."""
        self.backward = training.backward
        self._untested += [f"backward: {n}" for n in training.untested if n not in self.untested]

    def call_each(
        self, calls: Sequence[ReferenceCall], is_live: bool = False
    ) -> Iterator[list[Outputs | Rejection]]:
        """Untimed. Each batch's outputs must be judged before the next ones are asked for."""

        def answer(outcome: Outcome) -> Outputs | Rejection:
            (call,) = outcome.step.calls
            assert isinstance(call, ReferenceCall), "each step below has one of `calls`"
            try:
                return self._outputs_of(call, outcome)
            except Rejection as rejection:
                return rejection.copy()

        steps = [Step([call], "hard inputs", gated=False, is_live=is_live) for call in calls]
        for outcomes in self._loop.batches(steps, self._execute):
            yield [answer(outcome) for outcome in outcomes]

    def ask(self, order: Order, meanwhile: Callable[[], object]) -> Reply:
        self._candidate.send(order)
        try:
            meanwhile()
        finally:
            reply = self._candidate.receive()
        return reply

    def _backward(self, gradients: Gradients, passes: list[Measurement]) -> Backward:
        def training(passes: list[Measurement], peak_bytes: int | None) -> Training:
            return Training(forward=passes[0], backward=passes[1], peak_bytes=peak_bytes)

        if len(passes) != 2:
            raise Rejection("tampering", "its process reported no times for the two passes")
        data = self.data
        return Backward(
            gradients=(*gradients.inputs, *gradients.parameters),
            checked_calls=self.inspector.calls,
            variants=tuple(self.hard.judged),
            solution=training(passes, self.peak_bytes),
            reference=training(data.reference_passes, data.peak_bytes) if data.reference else None,
        )

    def _given_inputs(self) -> Timing:
        self._pool.start_spares(self._batches_ahead)
        self._make([self._trial.first_step()])
        self._finish_data()
        trial = self._trial.steps(self.data.has_one_answer)
        steps = next(trial)
        while True:
            self._pool.settle()
            samples = self._make(steps)
            try:
                steps = trial.send(samples)
            except StopIteration as end:
                timing: Timing = end.value
                return timing

    @stopwatch.stage("confirming")
    def _confirmed(self, claimed: Measurement) -> Measurement:
        if not self.data.backend.shares_own_memory:
            self._untested.append(_UNCONFIRMED)
            return claimed
        self._phase, last = "timing", (self._reply, self.peak_bytes)
        confirmed = self.confirmation.of(claimed, self)
        self._reply, self.peak_bytes = last
        if self.confirmation.has_shown_inputs:
            self._untested.append(_INPUTS_SHOWN)
        self._candidate.allow(self.data.settings.timeout_seconds)
        return confirmed

    def _find_ownership(self, samples: Sequence[Sample]) -> None:
        data, least = self.data, self.data.settings.require_own_kernels
        if self._owners is not None and samples and samples[-1].clock == "cupti":
            self.ownership = Ownership.of(kernel_times(samples), self._owners)
        if not least or (self.ownership and self.ownership.share >= least):
            return
        self._phase = "timing"
        if self.ownership:
            raise Rejection("library_kernels", _TOO_LITTLE.format(self.ownership, 100 * least))
        # Only the judge's own CUPTI says whether the machine is at fault.
        may_watch = data.device.type == "cuda" and data.settings.clock in ("auto", "cupti")
        if not may_watch or data.backend.sampler("auto", data.settings.cache).warnings:
            raise UnavailableError(_NEEDS_CUPTI)
        raise Rejection("library_kernels", _UNWATCHED)

    def _test_sampler(self) -> None:
        """A first look spares a plainly wrong sampler the calls that the second one needs."""
        inspector, draws = self.inspector, self.inspector.draws
        inspector.test_draws()
        made, per_call, started = inspector.calls, draws.count // inspector.calls, time.monotonic()
        while step := self._trial.drawing_step(draws.count, per_call, time.monotonic() - started):
            self._make([step])
        if inspector.calls > made:
            inspector.test_draws()

    @stopwatch.stage("checking")
    def _make(self, steps: Sequence[Step[int | NewValues]]) -> list[list[Sample]]:
        """Make and check the calls. Returns each step's samples."""
        made = [self._with_inputs(step) for step in steps]
        samples: list[Sample] = []
        for outcome in self._loop.run(made, self._execute):
            self._phase = outcome.step.phase
            try:
                self._check(outcome)
            except Rejection as rejection:
                raise self._explained(rejection, steps, outcome.step) from None
            samples += self._reply.samples
        if steps[-1].guards_allocations:
            self._after_final_checks()
        in_order = iter(samples)
        return [[next(in_order) for _ in step.calls] for step in made]

    def _with_inputs(self, step: Step[Any]) -> Step[CallInputs]:
        made = (c if isinstance(c, int) else self.data.new_call(c.number) for c in step.calls)
        return replace(step, calls=[inputs for inputs in made if inputs is not None])

    def _check(self, outcome: Outcome) -> None:
        calls = outcome.step.calls
        if isinstance(calls[0], ReferenceCall):
            self._refuse_wrong(calls[0], self._outputs_of(calls[0], outcome))
            return
        sets = [index for index in calls if isinstance(index, int)]
        self._sets_used.update(sets)
        shapes = self._reply_in(outcome).shapes
        self.inspector.inspect(outcome.buffers, sets, outcome.damage(), shapes)

    def _refuse_wrong(self, call: ReferenceCall, found: Outputs) -> None:
        if not self.data.is_sampler and (fault := self.inspector.judge(call, found).fault):
            raise Rejection("wrong_values", f"right until its inputs were new: {fault}")

    def _explained(
        self, rejection: Rejection, steps: Sequence[Step[object]], failed: Step[object]
    ) -> Rejection:
        """Adds what the circumstances say of wrong values."""
        if rejection.cause != "wrong_values":
            return rejection
        reason = str(rejection)
        if failed.phase == "final checks" and steps[-1].moves:
            reason = f"right until its buffers moved and changed: {reason}"
        elif failed.phase == "first call" and self.data.is_random:
            raise InputError(
                "reference: draws random numbers, and after the same seed the solution gives "
                "another answer, which may be right too; draw them as the reference does, "
                "pass them as an input, or give the definition a custom_check_entrypoint"
            ) from None
        elif failed.phase == "first call" and self._reply.unmatched:
            reason += (
                f"; the problem's weights {listed(self._reply.unmatched)} could not "
                "be matched with its own for certain, so keep their names and shapes"
            )
        return rejection.copy(reason)

    def _after_final_checks(self) -> None:
        if self._reply.was_placed:
            self._untested.append(_PLACED)
        if self._reply.unguarded:
            self._untested.append(_UNGUARDED[self._reply.unguarded])
        self._candidate.allow(self.data.settings.timeout_seconds)

    def _outputs_of(self, call: ReferenceCall, outcome: Outcome) -> Outputs:
        shapes = self._reply_in(outcome).shapes
        return self.inspector.inspect_other(outcome.buffers[0], call, outcome.damage()[0], shapes)

    def _reply_in(self, outcome: Outcome) -> Reply:
        if isinstance(outcome.answer, Rejection):
            raise outcome.answer.copy()
        self._reply = outcome.answer
        self.peak_bytes = self._reply.peak_bytes
        self._owners = self._owners if self._reply.owners is None else self._reply.owners
        return self._reply

    def _execute(self, runs: list[Run]) -> list[Reply | Rejection]:
        """One round trip. The judge does nothing on the device until it is over."""
        answers: list[Reply | Rejection] = []
        self.data.backend.synchronize()
        with stopwatch.stage("first call" if self._open else "calls"):
            self._candidate.send(Order(open=self._open, runs=runs))
            self._open, earliest_ns = None, self._candidate.ordered_ns
            try:
                for run in runs:
                    reply = self._candidate.receive()
                    check_clock(reply.samples, run.calls, earliest_ns, time.perf_counter_ns())
                    earliest_ns = reply.samples[-1].finished_ns
                    self._unjoined += sum(sample.unjoined for sample in reply.samples)
                    if self._unjoined > 1:  # a single one may be a glitch in the clock's records
                        raise Rejection("unjoined_work", _UNJOINED)
                    answers.append(reply)
            except Rejection as rejection:
                # An earlier call of the batch may be rejected first, and hide this one.
                self._candidate.is_spoilt |= rejection.spoils_process
                answers.append(rejection.copy())
        return answers


def evaluation_of(
    job: Job,
    environment: Environment,
    trial: TrialRunner | None,
    outcome: Measurement | Rejection,
    log: str,
    provenance: Provenance | None = None,
) -> Evaluation:
    record = Record(
        version=VERSION,
        solution_hash=job.solution_hash,
        definition_hash=job.definition_hash,
        workload_hash=job.workload_hash,
        seed=job.seed,
        settings=job.settings,
        checked_calls=trial.inspector.calls if trial else 0,
        distinct_inputs=trial.distinct_inputs if trial else 0,
        omitted_outputs=tuple(sorted(trial.inspector.omitted)) if trial else (),
        overwritten_inputs=tuple(sorted(trial.inspector.overwritten)) if trial else (),
        variants=tuple(trial.hard.judged) if trial else (),
        provenance=provenance,
        ownership=trial.ownership if trial else None,
    )
    status, performance = EvaluationStatus.PASSED, None
    if isinstance(outcome, Rejection):
        status, record.cause, record.phase = outcome.status, outcome.cause, outcome.phase
        record.reason = f"{outcome.phase}: {outcome}"
        log = f"{record.reason}\n{log}"  # where FlashInfer-Bench's users look
    else:
        reference = trial.data.reference if trial else None
        record.untested = trial.untested if trial else ()
        record.measurement, record.reference = outcome, reference
        record.speedup = Speedup.over(reference, outcome) if reference else None
        if trial:
            record.peak_bytes, record.backward = trial.peak_bytes, trial.backward
            record.judged_ms = trial.confirmation.judged_ms
            record.reference_peak_bytes = trial.data.peak_bytes
        if trial and not record.omitted_outputs:  # else it does less than the reference
            with stopwatch.stage("speed of light"):
                record.limit = trial.data.limit_of(outcome)
        reference_ms = reference.latency_ms if reference else 0.0
        performance = Performance(
            latency_ms=outcome.latency_ms,
            reference_latency_ms=reference_ms,
            speedup_factor=reference_ms / outcome.latency_ms,
        )
    errors = trial.inspector.correctness() if trial else Correctness()
    compared = status in (EvaluationStatus.PASSED, EvaluationStatus.INCORRECT_NUMERICAL)
    return Evaluation(
        status=status,
        environment=environment,
        timestamp=datetime.now().isoformat(),
        log=log,
        correctness=errors if compared else None,
        performance=performance,
        kernelgauge=record,
    )
