"""One solution on one case: a first call, warm-up, timing and final checks, all of them checked."""

import random
import time
from collections.abc import Sequence

from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.arena import Arena
from kernelgauge.evaluating.case import Case
from kernelgauge.evaluating.devices import synchronize
from kernelgauge.evaluating.inspection import Inspector, check_clock
from kernelgauge.evaluating.messages import Job, Open, Order, Reply, Run
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.roster import Roster
from kernelgauge.formats import Measurement, Phase
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import is_settled, summarise, usable

_UNJOINED = (
    "work went on after the call had returned, on another stream or thread; "
    "make the caller's stream wait for it"
)
_CACHING = "it is faster on values that it has had before, so only calls on new values count"


class Trial:
    def __init__(self, job: Job, case: Case, roster: Roster, arena: Arena) -> None:
        assert roster.current is not None, "the solution is built first"
        self._roster = roster
        self._job, self._case, self._remote, self._arena = job, case, roster.current, arena
        self._history: list[int] = []
        self._unjoined = 0
        self._reply = Reply()
        self.inspector = Inspector(case)

    @property
    def distinct_inputs(self) -> int:
        return min(len(set(self._history)), self._case.distinct_sets)

    def run(self) -> Measurement:
        """Raises a Rejection, with its phase, unless every call was right."""
        case = self._case
        phase: Phase = "first call"
        try:
            self._remote.ask(Order(open=Open(axes=self._job.workload.axes, scalars=case.scalars)))
            self._roster.work_ahead(self._job.stints_ahead)
            self._call([0], timed=False)
            phase = "timing"
            self._roster.settle()
            timed, untimed = self._time()
            phase = "final checks"
            final = self._final_checks()
        except Rejection as rejection:
            rejection.phase = phase
            raise
        return self._summarise(timed, untimed, final)

    def _time(self) -> tuple[list[tuple[Sample, bool]], list[Sample]]:
        """The timed calls, each with whether its values were new, and the untimed ones."""
        settings, sets = self._job.settings, self._case.sets
        shuffler = random.Random(self._job.seed)
        self._call(schedule.warm_up(sets, settings))
        requested = schedule.requested_calls(settings)
        count, timed, deadline = max(schedule.TIMED_SETS, requested), [], None
        while count:
            order = schedule.order(count, sets, self._history, shuffler)
            seen, started = set(self._history), time.monotonic()
            for index, sample in zip(order, self._call(order), strict=True):
                timed.append((sample, index not in seen))
                seen.add(index)
            now = time.monotonic()
            call_s, deadline = (now - started) / count, deadline or now + schedule.SETTLING_S
            samples, room = [sample for sample, _ in timed], schedule.MOST_CALLS - len(timed)
            count = min(len(timed), room, int((deadline - now) / call_s))
            if not usable(samples) and room > 0:  # the clock lost its records and has fallen back
                count = schedule.TIMED_SETS
            elif requested or count < schedule.FEWEST_IN_BATCH or is_settled(samples):
                count = 0
        count = schedule.untimed_calls(len(self._history), call_s)
        return timed, self._call(schedule.order(count, sets, self._history, shuffler), timed=False)

    def _final_checks(self) -> list[Sample]:
        """New addresses and changed recordings; the last call has its allocations guarded."""
        case = self._case
        try:
            return self._call([*case.final_sets, 0], timed=case.sets == 1, final=True)[:-1]
        except Rejection as rejection:
            if rejection.cause != "wrong_values":
                raise
            stale = "right until its buffers moved and changed"
            raise Rejection(rejection.cause, f"{stale}: {rejection}") from None

    def _summarise(
        self, timed: list[tuple[Sample, bool]], untimed: list[Sample], final: list[Sample]
    ) -> Measurement:
        samples, warnings = [sample for sample, _ in timed], self._reply.warnings
        # Where every input is recorded, only the final checks have new values.
        unseen = [sample for sample, is_new in timed if is_new] or final
        if schedule.is_faster_on_seen([s for s, is_new in timed if not is_new], unseen):
            samples, untimed, warnings = unseen, [], [*warnings, _CACHING]
        return summarise(samples, self._reply.cache, warnings, untimed)

    def _call(
        self,
        sets: Sequence[int],
        timed: bool = True,
        final: bool = False,
    ) -> list[Sample]:
        case, size = self._case, self._case.layout.size
        step, samples = self._arena.capacity(size), []
        for start in range(0, len(sets), step):
            batch = sets[start : start + step]
            frames = self._arena.frames(len(batch), size)
            sent = case.stock(frames, batch, len(self._history))
            self._history += batch
            synchronize(case.device)
            run = Run(
                calls=len(batch),
                timed=timed,
                move=final and not start,
                guard_allocations=final and start + step >= len(sets),
            )
            ordered_ns = time.perf_counter_ns()
            self._reply = self._remote.ask(Order(run=run))
            check_clock(self._reply.samples, len(batch), ordered_ns, time.perf_counter_ns())
            samples += self._reply.samples
            self._unjoined += sum(sample.unjoined for sample in self._reply.samples)
            if self._unjoined > 1:  # a single one may be a glitch in the clock's records
                raise Rejection("unjoined_work", _UNJOINED)
            self.inspector.inspect(frames, sent, batch)
        return samples
