"""Times one call of a candidate by the judge's own clock, which the candidate can't reach.

The candidate queues the call and holds it, on a buffer that has no new inputs yet. The judge writes
them, starts its clock and lets the call go. When the call says that it is done, the judge takes a
secret sample of the outputs and stops its clock. If that sample is part of right outputs, they
were made in between.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kernelgauge.backends.base import Arena, Backend, Block
from kernelgauge.backends.signals import QUEUED, Signals
from kernelgauge.checking.layout import Span
from kernelgauge.evaluating.judging.reference_call import ReferenceCall
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.judging.secret_sample import (
    Pieces,
    SecretSample,
    pieces_of,
    random_pieces,
)
from kernelgauge.evaluating.messages import Loan, Order, Reply, Run, Shapes
from kernelgauge.evaluating.pool import CandidateHandle
from kernelgauge.evaluating.rejection import Rejection

EMPTY_CALL = Run(slot=0, calls=0, timed=False, is_held=True)
"""Runs none of the solution, so its time is the hand-over's: the switch between contexts."""

_QUEUING_S, _MOST_QUEUING_S = 0.02, 0.2
_ROOM = 2  # buffers: a private one, and as much for checking it
_MOST_COPIED_BYTES = 64 << 20  # a copy of this many fills the largest L2

_LATE = "its process said that its call was done before its outputs were"


@dataclass(frozen=True)
class Laps:
    """The judge's times for one held call."""

    writing_ns: int
    """For `written_bytes` of inputs, and for evicting the cache if it `has_evicted`."""
    written_bytes: int
    has_evicted: bool
    call_ns: int
    was_queued: bool
    """False if the call synchronises with the GPU. Its time then includes the host's."""
    reply: Reply
    empty_calls_ns: tuple[int, ...] = ()
    """Times of an `EMPTY_CALL` before and after it, on a GPU. A solution can tamper with them."""


@dataclass(frozen=True)
class Handover:
    backend: Backend
    signals: Signals
    candidate: CandidateHandle
    queuing_s: float = _QUEUING_S
    evicts: bool = True

    def time(
        self,
        run: Run,
        inputs: Block,
        samples: Sequence[Block],
        once_queued: Callable[[], object] = lambda: None,
    ) -> Laps:
        signals = self.signals
        self.backend.synchronize()
        signals.clear()
        self.candidate.send(Order(runs=[run]))
        deadline = time.monotonic() + self.queuing_s
        while not signals.words[QUEUED] and time.monotonic() < deadline:
            time.sleep(1e-4)
        was_queued = bool(signals.words[QUEUED])
        once_queued()
        with self.backend.handing_over(signals, inputs, self.evicts, samples) as elapsed:
            reply = self.candidate.receive()
        return Laps(elapsed[0], inputs[-1], self.evicts, elapsed[1], was_queued, reply)


class _Staged(NamedTuple):
    buffer: torch.Tensor
    pieces: dict[Span, Pieces]
    inputs: Block
    """Copied just before the clock starts."""
    once_queued: Callable[[], object]
    """Writes the rest of the slot."""


class HeldCalls(ExitStack):
    """The held calls of one solution on one workload. Borrowed memory is unmapped on exit.

    A copy of a returned output can take as long as the call, and can't be subtracted, since a
    forger would not make it. So the judge watches the places where earlier calls left theirs.
    """

    def __init__(
        self, data: ReferenceData, arena: Arena, candidate: CandidateHandle, host_ms: float
    ) -> None:
        super().__init__()
        queuing_s = min(_MOST_QUEUING_S, _QUEUING_S + 3e-3 * host_ms)
        is_cold = data.settings.cache == "cold"
        self._handover = Handover(data.backend, arena.signals, candidate, queuing_s, is_cold)
        self._data, (self._slot,) = data, arena.buffers(1, data.layout.size)
        start = self._slot.data_ptr()
        self._borrowed = {"": range(start, start + len(self._slot))}
        self._watched = defaultdict[str, dict[Loan, int]](dict)
        self._last_loans: dict[str, Loan] = {}
        self.lacked_room = False
        """A call's inputs had to be written where the candidate could watch that."""

    def time(self, call: ReferenceCall) -> tuple[Laps, torch.Tensor]:
        """Returns the times and the call's buffer, as a private copy unless memory is short."""
        data, slot = self._data, self._slot
        self._watch(self._last_loans)
        buffer, pieces, inputs, once_queued = self._stage(call)
        samples = {
            (span, address): SecretSample(pieces[span], slot.device)
            for span in pieces
            for address in (slot.data_ptr() + span.start, *self._watched[span.name].values())
        }
        run = Run(
            slot=0,
            calls=1,
            timed=False,
            is_held=True,
            seeds=[call.seed] if data.is_random else [],
            watched={name: [*loans] for name, loans in self._watched.items()},
        )
        taking = [block for (_, at), sample in samples.items() for block in sample.blocks(at)]
        if slot.is_cpu:  # a warm-up call, since the judge's work has evicted the CPU's caches
            data.stock(slot[None], [0], 0)
            warm_up = Run(slot=0, calls=1, timed=False, in_slots=True)
            self._handover.candidate.ask(Order(runs=[warm_up]))
        before_ns = self._time_empty_call()
        laps = self._handover.time(run, inputs, taking, once_queued)
        self._last_loans = laps.reply.loans
        # Before `_collect` checks the samples, or a solution could write its outputs in this call.
        laps = replace(laps, empty_calls_ns=before_ns + self._time_empty_call())
        self._collect(buffer, samples)
        _put_in_order(data.layout.outputs, buffer, laps.reply.orders)
        return laps, buffer

    def _time_empty_call(self) -> tuple[int, ...]:
        """Time the hand-over alone, after as much memory traffic as a held call causes.

        A context switch is quicker while the contexts' state is in L2, and a held call's data
        evicts that. Without the copy, too little is subtracted and honest times go unconfirmed.
        It has twice the buffer's size: the judge writes the buffer, and the call goes over it.
        """
        if self._slot.is_cpu:
            return ()
        size = 0 if self._handover.evicts else min(2 * len(self._slot), _MOST_COPIED_BYTES)
        target, source = self._slot.new_empty((2, size))
        copy = target.data_ptr(), source.data_ptr(), size
        return (self._handover.time(EMPTY_CALL, copy, []).call_ns,)

    def _stage(self, call: ReferenceCall) -> _Staged:
        data, slot = self._data, self._slot
        if data.low_memory and self._free_bytes() < _ROOM * len(slot):
            self.lacked_room = True
            pieces = {span: random_pieces(span.size) for span in data.rules}
            return _Staged(slot, pieces, (0, 0, 0), lambda: data.stock(slot[None], [call], 0))
        # On a CPU, copy the whole buffer: its time is the estimate for the output copy.
        size = len(slot) if slot.is_cpu else data.layout.input_bytes
        buffer = torch.empty_like(slot)
        data.stock(buffer[None], [call], 0)
        pieces = {
            span: pieces_of(span, buffer, call.expected, span in data.layout.inputs)
            for span in data.rules
        }
        inputs = slot.data_ptr(), buffer.data_ptr(), size
        return _Staged(buffer, pieces, inputs, lambda: slot[size:].copy_(buffer[size:]))

    def _collect(self, buffer: torch.Tensor, samples: dict[tuple[Span, int], SecretSample]) -> None:
        """Copy the outputs into the buffer, and check that the samples were part of them."""
        backend, checks = self._data.backend, list[Block]()
        buffer.copy_(self._slot)
        for span in self._data.rules:
            output, address = buffer.data_ptr() + span.start, self._slot.data_ptr() + span.start
            if (loan := self._last_loans.get(span.name)) in self._watched[span.name]:
                address = self._watched[span.name][loan]
                backend.copier()(output, address, span.size)
            checks += samples[span, address].blocks(output)
        if any(backend.verify(checks)):
            raise Rejection("tampering", _LATE)

    def _free_bytes(self) -> int:
        self._data.backend.release_memory()
        return self._data.backend.free_bytes()

    def _watch(self, loans: dict[str, Loan]) -> None:
        for span in self._data.layout.outputs:
            if not (span.size and (loan := loans.get(span.name))):
                continue
            if loan.handle not in self._borrowed:
                # Our mapping keeps the memory alive, so a solution that frees it could run out.
                if self._data.low_memory and self._free_bytes() < span.size:
                    continue
                borrowing = self._data.backend.borrowed(loan.handle)
                self._borrowed[loan.handle] = self.enter_context(borrowing)
            addresses = self._borrowed[loan.handle]
            if 0 <= loan.offset <= addresses.stop - addresses.start - span.size:
                self._watched[span.name][loan] = addresses.start + loan.offset


def _put_in_order(outputs: Sequence[Span], buffer: torch.Tensor, orders: Shapes) -> None:
    """A permuted output was taken as it lay in memory, since reordering it takes time."""
    for span in (span for span in outputs if span.name in orders):
        order = orders[span.name]
        if sorted(order) != [*range(len(span.shape))]:
            raise Rejection("tampering", "its process reported shapes that can't be")
        permuted = span.view(buffer).permute(order)
        permuted.copy_(span.view(buffer).view(permuted.shape).clone())
