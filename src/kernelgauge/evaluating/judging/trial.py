"""One solution on one case: a first call, warm-up, timing and final checks, all of them checked."""

import random
import time
from collections.abc import Sequence

from kernelgauge.evaluating.arena import Arena
from kernelgauge.evaluating.devices import synchronize
from kernelgauge.evaluating.judging import schedule
from kernelgauge.evaluating.judging.case import Case
from kernelgauge.evaluating.judging.inspection import Inspector, check_clock
from kernelgauge.evaluating.judging.roster import Roster
from kernelgauge.evaluating.judging.stopwatch import stopwatch
from kernelgauge.evaluating.messages import Job, Open, Order, Reply, Run
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Measurement, Phase
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import is_settled, past_cold_start, summarise, usable

_UNJOINED = (
    "work went on after the call had returned, on another stream or thread; "
    "make the caller's stream wait for it"
)
_CACHING = "it is faster on values that it has had before, so only calls on new values count"
_ONE_ANSWER = (
    "every call had the same answer, so a solution that stores it would pass; make an input random"
)
# From these gains on repeated values, the repeats' times are left out, and the user is told.
_SUSPECT, _PLAIN = 1.1, 2.0


class Trial:
    def __init__(self, job: Job, case: Case, roster: Roster, arena: Arena) -> None:
        assert roster.current is not None, "the solution is built first"
        self._roster = roster
        self._job, self.case, self._candidate, self._arena = job, case, roster.current, arena
        self._capacity = 1 if case.is_lean else arena.capacity(case.layout.size)
        self._history: list[int] = []
        self._shuffler = random.Random(job.seed)
        self._unjoined, self._gain, self._call_s = 0, 1.0, 0.0
        self._reply = Reply()
        self.inspector = Inspector(case)

    @property
    def distinct_inputs(self) -> int:
        return 1 if self.case.has_one_answer else len(set(self._history))

    def run(self) -> Measurement:
        """Raises a Rejection, with its phase, unless every call was right."""
        case = self.case
        phase: Phase = "first call"
        try:
            self._candidate.ask(
                Order(open=Open(axes=self._job.workload.axes, scalars=case.inputs.scalars))
            )
            self._roster.work_ahead(0 if case.is_lean else self._job.stints_ahead)
            self._call([0], timed=False)
            phase = "timing"
            self._roster.settle()
            samples = self._time()
            untimed = self._untimed_calls()
            phase = "final checks"
            samples = self._final_checks() or samples
            if case.is_sampler:
                self._test_sampler()
        except Rejection as rejection:
            rejection.phase = phase
            raise
        warnings = [*self._reply.warnings, *[_ONE_ANSWER] * case.has_one_answer]
        warnings += [_CACHING] * (self._gain > _PLAIN)
        warnings += [
            f'it leaves out the optional output "{n}"' for n in sorted(self.inspector.omitted)
        ]
        untimed = untimed if self._gain <= _SUSPECT else []
        return summarise(samples, self._reply.cache, warnings, untimed)

    def _time(self) -> list[Sample]:
        settings, sets = self._job.settings, self.case.sets
        warm_up = schedule.warm_up(sets, settings)
        seen, started = {*self._history, *warm_up}, time.monotonic()
        count = schedule.first_batch(settings, self.case.layout.size)
        order = schedule.order(count, sets, self._history + warm_up, self._shuffler)
        made = self._call(warm_up + order)  # together, since a batch has a cost of its own
        samples = made[len(warm_up) :]
        warming_s = sum(own.finished_ns - own.called_ns for own in made[: len(warm_up)]) / 1e9
        self._call_s = (time.monotonic() - started - warming_s) / len(order)
        groups: dict[bool, list[Sample]] = {True: [], False: []}
        for index, sample in zip(order, samples, strict=True):
            groups[index in seen].append(sample)
            seen.add(index)
        # Within one batch only: between batches, drift would look like a cache.
        gain = schedule.gain_on_seen(groups[True], groups[False])
        if gain > (_SUSPECT if len(groups[False]) >= schedule.FEWEST_IN_BATCH else _PLAIN):
            self._gain = gain
            return groups[False]
        if not usable(samples):  # the clock lost its records and has fallen back
            samples = self._call(self._next_sets(len(order)))
        deadline = time.monotonic() + schedule.SETTLING_S
        while groups[True] and not (schedule.requested_calls(settings) or is_settled(samples)):
            affordable = int((deadline - time.monotonic()) / self._call_s)
            count = min(len(samples), schedule.MOST_CALLS - len(samples), affordable)
            if count < schedule.FEWEST_IN_BATCH:
                break
            samples += self._call(self._next_sets(count))
        return samples

    def _untimed_calls(self) -> list[Sample]:
        samples = []
        for count in schedule.untimed_batches(len(self._history), self._call_s, self._capacity):
            batch = self._call(self._next_sets(count), timed=False)
            samples += past_cold_start(batch, schedule.KEPT_OF_BATCH)
        return samples

    def _final_checks(self) -> list[Sample]:
        """New addresses and changed recordings; the last call has its allocations guarded.

        Where timing had no new values, these calls are the only ones that a cache can't answer.
        Their samples are returned if they show one.
        """
        first, second = self.case.final_sets
        lacked_new_values = self.case.sets <= schedule.WARM_UP_SETS
        sets = [0, first, 0, second, 0, 0] if lacked_new_values else [first, second, 0]
        try:
            samples = self._call(sets, timed=lacked_new_values, final=True)
        except Rejection as rejection:
            if rejection.cause != "wrong_values":
                raise
            stale = "right until its buffers moved and changed"
            raise Rejection(rejection.cause, f"{stale}: {rejection}") from None
        if (
            lacked_new_values
            and (gain := schedule.gain_on_seen(samples[2:5:2], samples[1:4:2])) > _PLAIN
        ):
            self._gain = gain
            return samples[1:4:2]
        return []

    def _test_sampler(self) -> None:
        """A first look spares a plainly wrong sampler the calls that the second one needs."""
        inspector = self.inspector
        inspector.test_draws()
        per_call, started = inspector.draws.count // inspector.calls, time.monotonic()
        made, limit_s = inspector.calls, self._job.settings.timeout_seconds
        while count := schedule.drawing_calls(
            inspector.draws.count, per_call, self._call_s, time.monotonic() - started, limit_s
        ):
            self._call(self._next_sets(count), timed=False)
        if inspector.calls > made:
            inspector.test_draws()

    def _next_sets(self, count: int) -> list[int]:
        return schedule.order(count, self.case.sets, self._history, self._shuffler)

    @stopwatch.stage("checking")
    def _call(self, sets: Sequence[int], timed: bool = True, final: bool = False) -> list[Sample]:
        case, size = self.case, self.case.layout.size
        step, samples = self._capacity, []
        for start in range(0, len(sets), step):
            batch = sets[start : start + step]
            frames = self._arena.frames(len(batch), size)
            is_first = not self._history
            sent = case.stock(frames, batch, len(self._history))
            self._history += batch
            synchronize(case.device)
            run = Run(
                calls=len(batch),
                timed=timed,
                is_first=is_first,
                is_lean=case.is_lean,
                move=final and not start,
                guard_allocations=final and start + step >= len(sets),
            )
            ordered_ns = time.perf_counter_ns()
            with stopwatch.stage("first call" if is_first else "calls"):
                self._reply = self._candidate.ask(Order(run=run))
            check_clock(self._reply.samples, len(batch), ordered_ns, time.perf_counter_ns())
            samples += self._reply.samples
            self._unjoined += sum(sample.unjoined for sample in self._reply.samples)
            if self._unjoined > 1:  # a single one may be a glitch in the clock's records
                raise Rejection("unjoined_work", _UNJOINED)
            self.inspector.inspect(frames, sent, batch)
        return samples
