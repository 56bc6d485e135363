"""Holds the time that a solution reports against the judge's own times for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from kernelgauge.backends.base import Arena
from kernelgauge.evaluating.judging.handover import HeldCalls, Laps
from kernelgauge.evaluating.judging.reference_call import ReferenceCall
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import Shapes
from kernelgauge.evaluating.pool import CandidateHandle, Overheads
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Measurement
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import summarise

_FIRST_NEW_VALUES = 100  # past those that a trial uses
_ATTEMPTS, _MOST_EXCUSED, _CHANCE_STALLS = 5, 3, 1
# The judge's time also has the kernel's launch, and its last writes to memory.
_TOLERANCE = 1.25
_FAR, _LEAST_ACCUSED_SLACKS, _STEADY = 1.6, 5, 1.15
# Writing the inputs counts as interrupted if it overruns by the slack, plus the larger of these
# shares: of a hand-over, and of its usual time.
_OF_HANDOVER, _OF_WRITING, _WRITING_SLACK_NS = 0.7, 0.03, 20_000
_HANDOVER_NOISE_NS = 8_000  # how far a single hand-over may differ from the usual by chance
_NOISE_OF_LEAST_NS = 4_000  # likewise for the quickest of several; a warm L2 saves more than this

_FORGED = "its process reported {:.1f} us for a call, and by the judge's clock one takes {:.1f} us"
_REPLACED = (
    "its process reported {:.1f} us, which the judge could not confirm{}; "
    "the time given is the judge's own, and may be too long"
)
_NOT_QUEUED = ", since the call waits for the GPU or queues too much"
_CONVERTED = ", since an output had to be converted"
_COPIED = ", since an output had to be copied"
_INTERRUPTED = ", since other work ran while the judge wrote the inputs"
_COSTLIER = ", since the hand-over had come to cost more"
_SHARED = ", since other work kept the device busy while the judge timed its hand-over"


class Solution(Protocol):
    """A trial, as this check uses it."""

    def check_held(self, call: ReferenceCall, buffer: torch.Tensor, shapes: list[Shapes]) -> None:
        """Raises a Rejection unless the call that left this buffer was right."""

    def time_again(self) -> float:
        """What its process now reports for a call on the arena's buffers, in ns."""


@dataclass(frozen=True)
class Attempt:
    call_ns: float
    """By the judge's clock, less what the hand-over costs."""
    excuse: str
    """Why an honest process may have reported less, if there is a reason."""
    doubtful_ns: float = 0
    """The part of `call_ns` that may be hand-over, going by its cost before the solution loaded.
    It does not count towards an accusation.
    """


def attempt_on_gpu(laps: Laps, overheads: Overheads) -> Attempt:
    """A time slice while the inputs are written would be a head start, so it is counted."""
    usual_ns = overheads.copying_ns_per_byte * laps.written_bytes
    if laps.has_evicted:
        usual_ns += overheads.evicting_ns
    late_ns = laps.writing_ns - usual_ns
    chance_ns = max(_OF_HANDOVER * overheads.handover_ns, _OF_WRITING * usual_ns)
    handover_ns = _handover_ns(laps, overheads)
    call_ns = max(0, laps.call_ns - handover_ns)
    excuse = _excuse_for(laps, laps.reply.has_copied)
    if late_ns > chance_ns + _WRITING_SLACK_NS:
        return Attempt(call_ns + late_ns, excuse or _INTERRUPTED)
    if max(laps.empty_calls_ns, default=0) > overheads.handover_ns + _HANDOVER_NOISE_NS:
        return Attempt(call_ns, excuse or _COSTLIER)
    return Attempt(call_ns, excuse, overheads.handover_ns - handover_ns)


def _handover_ns(laps: Laps, overheads: Overheads) -> int:
    """The overhead to subtract from a held call. Subtracting too much confirms a forged time.

    On an H200 it is 30 us less while any process is profiled, and up to 12 us less with a warm L2.
    The empty calls can only lower it, so a forger that delays them gains at most that difference.
    """
    handover_ns = overheads.handover_ns
    least_ns = min(laps.empty_calls_ns, default=handover_ns)
    if least_ns < handover_ns - _NOISE_OF_LEAST_NS:
        handover_ns = least_ns
    # If the whole call took less, the estimate is wrong, and any claim would be confirmed.
    return handover_ns if laps.call_ns > handover_ns - _HANDOVER_NOISE_NS else 0


def attempt_on_cpu(laps: Laps, overheads: Overheads, output_bytes: int) -> Attempt:
    """Returned outputs can't be lent, so their copy is taken off, at the pace of the judge's."""
    has_copied, written_bytes = laps.reply.has_copied, laps.written_bytes
    copying_ns = 0.0
    if has_copied and written_bytes:
        copying_ns = laps.writing_ns * output_bytes / written_bytes
    call_ns = max(0, laps.call_ns - overheads.handover_ns - copying_ns)
    return Attempt(call_ns, _excuse_for(laps, has_copied and not written_bytes))


def _excuse_for(laps: Laps, has_timed_a_copy: bool) -> str:
    if not laps.was_queued:
        return _NOT_QUEUED
    return _CONVERTED if laps.reply.has_converted else _COPIED if has_timed_a_copy else ""


def is_confirmed(claimed_ns: float, judged_ns: float, slack_ns: int) -> bool:
    return judged_ns <= _TOLERANCE * claimed_ns + slack_ns


def is_forged(claims_ns: Sequence[float], attempts: Sequence[Attempt], slack_ns: int) -> bool:
    """Whether the judge's times agree with each other, and are far above every claim."""
    times_ns = sorted(each.call_ns - each.doubtful_ns for each in attempts if not each.excuse)
    return (
        len(times_ns) >= _ATTEMPTS
        and times_ns[-2] <= _STEADY * times_ns[0]
        and times_ns[0] > max(_FAR * max(claims_ns), _LEAST_ACCUSED_SLACKS * slack_ns)
    )


class Confirmation:
    def __init__(self, data: ReferenceData, arena: Arena, candidate: CandidateHandle) -> None:
        self._data, self._arena, self._candidate = data, arena, candidate
        self._values = _FIRST_NEW_VALUES
        self.judged_ms: float | None = None
        self.has_shown_inputs = False
        """A held call's inputs were no secret until the judge's clock started."""

    def of(self, claimed: Measurement, solution: Solution) -> Measurement:
        """The claim if it holds, and else the judge's own time. Rejects one that is forged."""
        with HeldCalls(self._data, self._arena, self._candidate, claimed.host_ms) as held:
            return self._of(claimed, solution, held)

    def _of(self, claimed: Measurement, solution: Solution, held: HeldCalls) -> Measurement:
        claims_ns, attempts = [claimed.latency_ms * 1e6], list[Attempt]()
        slack_ns, excused, stalls = self._data.backend.handover_slack_ns, 0, 0
        while excused < _MOST_EXCUSED and len(attempts) - excused < _ATTEMPTS:
            attempts.append(self._attempt(solution, held))
            best = min(attempts, key=lambda attempt: attempt.call_ns)
            self.judged_ms = best.call_ns / 1e6
            if is_confirmed(claims_ns[0], best.call_ns, slack_ns):
                return claimed
            # A slow hand-over is usually brief. Counting it would cut an honest kernel's retries.
            if attempts[-1].excuse not in ("", _COSTLIER):
                excused += 1
                continue
            # Another program's turns on the device are part of a call's time, and it may end soon.
            if not self._data.backend.is_quiet():
                stalls += 1
            claims_ns.append(solution.time_again())  # or drift, or new addresses, would look forged
        if stalls <= _CHANCE_STALLS and is_forged(claims_ns, attempts, slack_ns):
            raise Rejection("tampering", _FORGED.format(claims_ns[0] / 1e3, best.call_ns / 1e3))
        sample = Sample(0, round(best.call_ns), 0, "host", round(best.call_ns))
        replaced = _REPLACED.format(claims_ns[0] / 1e3, best.excuse)
        changed = {"clock": "host", "warnings": (*claimed.warnings, replaced)}
        side = "host" if self._data.device.type == "cpu" else "device"
        return claimed.model_copy(update=changed | {side: summarise([sample], "warm", ()).host})

    def _attempt(self, solution: Solution, held: HeldCalls) -> Attempt:
        new = self._data.new_call(self._values)
        call, self._values = new or self._data.call(0), self._values + 1
        self._candidate.allow(self._data.settings.timeout_seconds)
        laps, buffer = held.time(call)
        self.has_shown_inputs |= new is None or held.lacked_room
        solution.check_held(call, buffer, laps.reply.shapes)
        if (overheads := self._candidate.overheads) is None:
            return Attempt(laps.writing_ns + laps.call_ns, _SHARED)
        if self._data.device.type != "cpu":
            return attempt_on_gpu(laps, overheads)
        output_bytes = sum(span.size for span in self._data.layout.outputs)
        return attempt_on_cpu(laps, overheads, output_bytes)
