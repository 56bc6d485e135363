"""Holds a solution's time against the judge's own clock, which its process can't reach.

The candidate queues a chain of calls behind a gate, on buffers that hold no inputs yet. The judge
writes new inputs, starts its clock and opens the gate. When the chain says that it is done, the
judge takes a secret sample of the outputs and stops its clock. If that sample is part of right
outputs, they were made in between.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from kernelgauge.backends.base import Arena, Backend
from kernelgauge.backends.signals import OPEN, QUEUED
from kernelgauge.evaluating.judging.reference_call import ReferenceCall
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import Order, Reply, Run, Shapes
from kernelgauge.evaluating.pool import CandidateHandle
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Measurement
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.series import summarise

_CHAIN_NS, _MOST_CALLS = 2_000_000, 64
_MOST_LAUNCHES = 700  # the driver queues about a thousand, and then makes the host wait
_REFERENCE_NS = 250_000_000
_FIRST_NEW_VALUES = 100  # past those that a trial uses
_SAMPLED_BYTES = 4096
_QUEUING_S, _QUEUING_PER_CALL_S = 0.02, 0.001
_EMPTY_CHAINS, _MOST_HANDOVER_NS = 4, 1_000_000
_ATTEMPTS, _CHANCE_STALLS = 5, 1
# A chain is slower than single calls, by the gaps between them and by a hotter, busier device.
_TOLERANCE, _SLACK_NS = 1.25, 3000
_FAR, _LEAST_ACCUSED_NS, _STEADY = 1.6, 15_000, 1.15

_FORGED = "its process reported {:.1f} us for a call, and by the judge's clock one takes {:.1f} us"
_LATE = "its process said that its calls were done before their outputs were"
_REPLACED = (
    "its process reported {:.1f} us, which the judge could not confirm{}; "
    "the time given is the judge's own, and may be too long"
)
_NOT_QUEUED = ", since the call waits for the GPU or queues too much"
_CONVERTED = ", since an output had to be converted"


class Solution(Protocol):
    """A trial, as this check uses it."""

    def chain(self, calls: Sequence[ReferenceCall], gate: "Gate") -> None:
        """Raises a Rejection unless every call was right."""

    def time_again(self) -> float:
        """What its process now reports for a call on a chain's buffers, in ns."""


class Gate:
    """The judge's side of one chain."""

    def __init__(self, backend: Backend, arena: Arena, candidate: CandidateHandle) -> None:
        self._backend, self._arena, self._candidate = backend, arena, candidate
        self.was_queued, self.elapsed_ns, self.reply = False, 0, Reply()

    def queue(self, order: Order, limit_s: float) -> None:
        """A call that waits for the GPU never gets all of them queued."""
        signals, deadline = self._arena.signals, time.monotonic() + limit_s
        self._backend.synchronize()
        signals.clear()
        self._candidate.send(order)
        while not signals.words[QUEUED] and time.monotonic() < deadline:
            time.sleep(1e-4)
        self.was_queued = bool(signals.words[QUEUED])

    def open(self, memory: torch.Tensor, places: torch.Tensor) -> Reply:
        """Times the chain, from the end of the judge's work so far until `places` are read."""
        signals, reply = self._arena.signals, None
        sampled = memory.index_select(0, places)
        with self._backend.timing() as elapsed:
            self._backend.synchronize()
            signals.words[OPEN] = 1
            if not self._backend.ends_soon(signals):
                reply = self._candidate.receive()
            torch.index_select(memory, 0, places, out=sampled)
        self.elapsed_ns, self.reply = elapsed[0], reply or self._candidate.receive()
        if not torch.equal(sampled, memory.index_select(0, places)):
            raise Rejection("tampering", _LATE)
        return self.reply


def handover_ns(backend: Backend, arena: Arena, candidate: CandidateHandle) -> int:
    """What a chain of no calls takes. Ask a candidate that has loaded no solution yet."""
    memory = arena.buffers(1, _SAMPLED_BYTES)[0]
    places, times_ns = torch.arange(_SAMPLED_BYTES, device=backend.device), []
    for _ in range(_EMPTY_CHAINS):
        gate = Gate(backend, arena, candidate)
        gate.queue(Order(runs=[Run(slot=0, calls=0, timed=False, is_chain=True)]), _QUEUING_S)
        gate.open(memory, places)
        times_ns.append(gate.elapsed_ns)
    return min(*times_ns, _MOST_HANDOVER_NS)


def queuing_s(calls: int, host_ms: float) -> float:
    return _QUEUING_S + calls * (_QUEUING_PER_CALL_S + min(3e-3 * host_ms, _QUEUING_S))


def sampled_places(data: ReferenceData, calls: int) -> torch.Tensor:
    """Random bytes of the outputs, as offsets from the first buffer."""

    def below(end: int) -> torch.Tensor:
        return torch.randint(end, (_SAMPLED_BYTES,), device=data.device, generator=data.generator)

    size, spans = data.layout.size, [span for span in data.rules if span.size]
    return torch.cat([below(1), *(below(calls) * size + s.start + below(s.size) for s in spans)])


def put_in_order(data: ReferenceData, buffers: torch.Tensor, orders: list[Shapes]) -> None:
    """A permuted output was copied as it lay in memory, since reordering it takes time."""
    for buffer, by_name in zip(buffers, orders, strict=False):
        for span in (span for span in data.layout.outputs if span.name in by_name):
            order = by_name[span.name]
            if sorted(order) != [*range(len(span.shape))]:
                raise Rejection("tampering", "its process reported shapes that can't be")
            permuted = span.view(buffer).permute(order)
            permuted.copy_(span.view(buffer).view(permuted.shape).clone())


@dataclass(frozen=True)
class Attempt:
    call_ns: float
    """By the judge's clock, less what the chain itself costs."""
    excuse: str
    """Why an honest process may have reported less, if there is a reason."""


def is_confirmed(claimed_ns: float, judged_ns: float) -> bool:
    return judged_ns <= _TOLERANCE * claimed_ns + _SLACK_NS


def is_forged(claims_ns: Sequence[float], attempts: Sequence[Attempt]) -> bool:
    """Whether the judge's times agree with each other, and are far above every claim."""
    times_ns = sorted(attempt.call_ns for attempt in attempts if not attempt.excuse)
    return (
        len(times_ns) >= _ATTEMPTS - 1
        and times_ns[-2] <= _STEADY * times_ns[0]
        and times_ns[0] > max(_FAR * max(claims_ns), _LEAST_ACCUSED_NS)
    )


class Confirmation:
    def __init__(
        self, data: ReferenceData, arena: Arena, candidate: CandidateHandle, capacity: int
    ) -> None:
        self._data, self._arena, self._candidate = data, arena, candidate
        self._capacity, self._values = capacity, _FIRST_NEW_VALUES
        self.judged_ms: float | None = None

    def of(self, claimed: Measurement, solution: Solution) -> Measurement:
        """The claim if it holds, and else the judge's own time. Rejects one that is forged."""
        claims_ns, attempts = [claimed.latency_ms * 1e6], list[Attempt]()
        launches = sum(k.launches for k in claimed.kernels) + len(self._data.layout.outputs)
        calls = min(_MOST_CALLS, _MOST_LAUNCHES // max(1, launches), self._capacity)
        calls = max(1, min(calls, round(_CHAIN_NS / claims_ns[0])))
        stalls = 0
        for _ in range(_ATTEMPTS):
            attempts.append(self._attempt(solution, calls))
            best = min(attempts, key=lambda attempt: attempt.call_ns)
            self.judged_ms = best.call_ns / 1e6
            if is_confirmed(claims_ns[0], best.call_ns):
                return claimed
            if sum(bool(attempt.excuse) for attempt in attempts) > 1:
                break
            # Another program's turns on the device are part of a chain's time, and it may end soon.
            stalls += not self._data.backend.is_quiet()
            claims_ns.append(solution.time_again())  # or drift, or new addresses, would look forged
        if stalls <= _CHANCE_STALLS and is_forged(claims_ns, attempts):
            raise Rejection("tampering", _FORGED.format(claims_ns[0] / 1e3, best.call_ns / 1e3))
        sample = Sample(0, round(best.call_ns), 0, "host", round(best.call_ns))
        replaced = _REPLACED.format(claims_ns[0] / 1e3, best.excuse)
        changed = {"clock": "host", "warnings": (*claimed.warnings, replaced)}
        side = "host" if self._data.device.type == "cpu" else "device"
        return claimed.model_copy(update=changed | {side: summarise([sample], "warm", ()).host})

    def _attempt(self, solution: Solution, count: int) -> Attempt:
        data, gate = self._data, Gate(self._data.backend, self._arena, self._candidate)
        different = max(1, min(count, _REFERENCE_NS // max(1, data.call_ns)))
        numbers = range(self._values, self._values + different)
        self._values += different
        calls = [data.new_call(number) or data.call(0) for number in numbers]
        self._candidate.allow(data.settings.timeout_seconds)
        solution.chain([calls[place % different] for place in range(count)], gate)
        del calls
        own_ns = self._candidate.handover_ns + self._copying_ns(count, gate.reply.has_copied)
        call_ns = max(0, (gate.elapsed_ns - own_ns) / count - data.backend.call_gap_ns)
        excuse = _CONVERTED if gate.reply.has_converted else ""
        return Attempt(call_ns, excuse if gate.was_queued else _NOT_QUEUED)

    def _copying_ns(self, count: int, has_copied: bool) -> int:
        """The judge's own time for the copies of returned outputs. Where the timed calls found
        their tensors in the cache, also for fetching those, as a chain's calls must.
        """
        data, backend = self._data, self._data.backend
        is_warm = data.device.type == "cpu" or data.settings.cache == "warm"
        spans = [*data.layout.outputs] * has_copied + [*data.layout.inputs, *data.rules] * is_warm
        if not (spans := [span for span in spans if span.size]):
            return 0
        start, size = self._arena.buffers(count, data.layout.size).data_ptr(), data.layout.size
        source = torch.empty(max(s.size for s in spans), dtype=torch.uint8, device=data.device)
        copy, times_ns = backend.copier(), []
        for _ in range(2):
            with backend.timing(gated=True) as elapsed:
                for call, span in itertools.product(range(count), spans):
                    copy(start + call * size + span.start, source.data_ptr(), span.size)
            times_ns += elapsed
        return min(times_ns)
