"""The calls that one solution makes on a workload's given inputs, and which samples count.

A trial is pure: it yields steps, and is sent their samples. `judging/verdict.py` carries them out.
"""

import random
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Phase, Settings
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import is_settled, past_cold_start, usable

_CACHING = "it is faster on values that it has had before, so only calls on new values count"
# From these gains on repeated values, the repeats' times are left out, and the user is told.
_SUSPECT, _PLAIN = 1.1, 2.0
_CONFIRMING_PAIRS = 10
_CLOCK_SLACK_NS = 100_000

Inputs_co = TypeVar("Inputs_co", covariant=True)


class NewValues(NamedTuple):
    """Inputs that none of the sets has. If the reference fails on them, no call is made."""

    number: int


@dataclass(frozen=True)
class Step(Generic[Inputs_co]):
    """Calls that are made alike. A number stands for that set of input values."""

    calls: Sequence[Inputs_co]
    phase: Phase = "timing"
    timed: bool = False
    gated: bool = True
    moves: bool = False
    """The tensors get new addresses first."""
    guards_allocations: bool = False
    """Of the last call, which is then not timed."""
    measures_memory: bool = False
    is_live: bool = False
    """Call the model whose parameters were varied."""
    in_slots: bool = False


@dataclass
class Timing:
    samples: list[Sample]
    untimed: list[Sample] = field(default_factory=list)
    """They give the host's time without the cost of tracing."""
    warnings: list[str] = field(default_factory=list)


Result = TypeVar("Result")
Steps = Generator[Sequence[Step[int | NewValues]], list[list[Sample]], Result]
"""Yields steps to make in order, and is sent each one's samples once all its calls were right."""


class Trial:
    def __init__(
        self,
        settings: Settings,
        seed: int,
        sets: int,
        buffer_bytes: int,
        capacity: int,
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        """`sets` are for timing, and the final sets follow them. A batch has `capacity` calls."""
        self._settings, self._sets, self._buffer_bytes = settings, sets, buffer_bytes
        self._capacity, self._now_s = capacity, now_s
        self._shuffler = random.Random(seed)
        self._history: list[int] = []
        self._gain, self._call_s = 1.0, 0.0
        self._may_cache = False
        """It was faster on repeated values, but too few calls had new ones to be sure."""

    def first_step(self) -> Step[int]:
        return self._step([0], "first call")

    def steps(self, has_one_answer: bool = False) -> Steps[Timing]:
        """Those after the first."""
        samples = yield from self._time()
        untimed = yield from self._final_checks()
        if self._may_cache and not has_one_answer:
            samples = (yield from self._confirm_caching()) or samples
        timing = Timing(samples, untimed if self._gain <= _SUSPECT else [])
        if self._gain > _PLAIN:
            timing.warnings.append(_CACHING)
        return timing

    def drawing_step(self, draws: int, per_call: int, spent_s: float) -> Step[int] | None:
        """More calls of a sampler, until it has drawn enough or its time is up."""
        limit_s = self._settings.timeout_seconds
        count = schedule.drawing_calls(draws, per_call, self._call_s, spent_s, limit_s)
        return self._step(self._next_sets(count), "final checks") if count else None

    def _time(self) -> Steps[list[Sample]]:
        settings, warm_up = self._settings, schedule.warm_up(self._sets, self._settings)
        seen, started_s = {*self._history, *warm_up}, self._now_s()
        count = schedule.first_batch(settings, self._buffer_bytes)
        order = schedule.order(count, self._sets, self._history + warm_up, self._shuffler)
        made = yield from self._timed(warm_up + order)  # together, since each batch has a cost
        warming, samples = made[: len(warm_up)], made[len(warm_up) :]
        warming_s = sum(sample.finished_ns - sample.called_ns for sample in warming) / 1e9
        self._call_s = (self._now_s() - started_s - warming_s) / len(order)
        repeats, firsts = list[Sample](), list[Sample]()
        for index, sample in zip(order, samples, strict=True):
            (repeats if index in seen else firsts).append(sample)
            seen.add(index)
        # Within one batch only: between batches, drift would look like a cache.
        gain = schedule.gain_on_seen(repeats, firsts)
        if gain > _SUSPECT and len(firsts) >= schedule.FEWEST_IN_BATCH:
            self._gain = gain
            return firsts
        self._may_cache = gain > _PLAIN
        if not usable(samples):  # the clock lost its records and has fallen back
            samples = yield from self._timed(self._next_sets(len(order)))
        deadline_s = self._now_s() + schedule.SETTLING_S
        while repeats and not (schedule.requested_calls(settings) or is_settled(samples)):
            affordable = int((deadline_s - self._now_s()) / self._call_s)
            count = min(len(samples), schedule.MOST_CALLS - len(samples), affordable)
            if count < schedule.FEWEST_IN_BATCH:
                break
            samples += yield from self._timed(self._next_sets(count))
        return samples

    def _final_checks(self) -> Steps[list[Sample]]:
        """Untimed calls, whose samples it returns. Then new addresses and changed recordings.

        Where timing had no new values, only these last calls can't be answered from a cache.
        """
        counts = schedule.untimed_batches(len(self._history), self._call_s, self._capacity)
        steps = [self._step(self._next_sets(count), "timing") for count in counts]
        first, second = range(self._sets, self._sets + schedule.FINAL_SETS)
        lacked_new_values = self._sets <= schedule.WARM_UP_SETS
        sets = [0, first, 0, second, 0, 0] if lacked_new_values else [first, second, 0]
        self._history += sets
        steps.append(
            Step(sets, "final checks", lacked_new_values, moves=True, guards_allocations=True)
        )
        steps[0] = replace(steps[0], measures_memory=True)
        *untimed, final = yield steps
        if lacked_new_values:
            self._may_cache = schedule.gain_on_seen(final[2:5:2], final[1:4:2]) > _PLAIN
        return [s for batch in untimed for s in past_cold_start(batch, schedule.KEPT_OF_BATCH)]

    def _confirm_caching(self) -> Steps[list[Sample]]:
        """Time more new values beside set 0. Returns their samples if they do show a cache.

        One slow call among two or three is common, and says nothing about a kernel.
        """
        seen, unseen = list[Sample](), list[Sample]()
        for pair in range(_CONFIRMING_PAIRS):
            new = Step[int | NewValues]([NewValues(pair)], "final checks", timed=True)
            old = self._step([0], "final checks", timed=True)
            # The first call after the reference's run may be slower, so they take turns.
            if pair % 2:
                on_old, on_new = yield [old, new]
            else:
                on_new, on_old = yield [new, old]
            seen, unseen = seen + on_old, unseen + on_new
        gain = schedule.gain_on_seen(seen, unseen)
        if gain <= _PLAIN or len(unseen) < schedule.FEWEST_IN_BATCH:
            return []
        self._gain = gain
        return unseen

    def _timed(self, sets: list[int]) -> Steps[list[Sample]]:
        (samples,) = yield [self._step(sets, "timing", timed=True)]
        return samples

    def _step(self, sets: list[int], phase: Phase, timed: bool = False) -> Step[int]:
        self._history += sets
        return Step(sets, phase, timed)

    def _next_sets(self, count: int) -> list[int]:
        return schedule.order(count, self._sets, self._history, self._shuffler)


def check_clock(samples: Sequence[Sample], calls: int, ordered_ns: int, answered_ns: int) -> None:
    """Hold a batch's samples against the judge's own clock, which is the same monotonic one."""
    previous_ns, sound = ordered_ns, len(samples) == calls
    for sample in (part for whole in samples for part in whole.parts or [whole]):
        sound &= previous_ns <= sample.called_ns <= sample.returned_ns <= sample.finished_ns
        sound &= sample.called_ns < sample.finished_ns
        if sample.device_ns is not None:
            wall_ns = sample.finished_ns - previous_ns
            sound &= 0 < sample.device_ns <= wall_ns + wall_ns // 20 + _CLOCK_SLACK_NS
        previous_ns = sample.finished_ns
    if not sound or previous_ns > answered_ns:
        raise Rejection("tampering", "its process reported times that the judge's clock rules out")
