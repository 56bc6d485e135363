"""The one batch loop, for a reference and a solution alike: fill I/O buffers, run, verify."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kernelgauge.evaluating.judging.reference_data import CallInputs, Damage, ReferenceData
from kernelgauge.evaluating.messages import Reply, Run
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.evaluating.trial import Step

Execute = Callable[[list[Run]], Sequence[Reply | Rejection]]
"""Makes the calls, and gives an answer for each run. It stops after the first Rejection."""


@dataclass(frozen=True)
class Outcome:
    """What became of a step, or of as much of it as fits in a batch.

    The buffers are valid until the loop starts its next batch.
    """

    step: Step[CallInputs]
    buffers: torch.Tensor
    answer: Reply | Rejection
    _damage: Callable[[], list[Damage]]
    _slot: int

    def damage(self) -> list[Damage]:
        """For each call. The first outcome that is asked has its whole batch verified."""
        return self._damage()[self._slot : self._slot + len(self.buffers)]


class BatchLoop:
    def __init__(self, data: ReferenceData, buffers: torch.Tensor) -> None:
        """`buffers` has one I/O buffer in each row, which bounds a batch."""
        self._data, self._buffers = data, buffers
        self._filled = 0

    def run(self, steps: Sequence[Step[CallInputs]], execute: Execute) -> Iterator[Outcome]:
        return itertools.chain.from_iterable(self.batches(steps, execute))

    def batches(
        self, steps: Sequence[Step[CallInputs]], execute: Execute
    ) -> Iterator[list[Outcome]]:
        """As few as will do. Steps after a Rejection run only if they are asked for."""
        pending = deque(part for step in steps for part in self._split(step))
        while pending:
            batch = self._take_batch(pending)
            calls = [call for step in batch for call in step.calls]
            buffers = self._buffers[: len(calls)]
            self._data.stock(buffers, calls, self._filled)
            self._filled += len(calls)
            slots = [0, *itertools.accumulate(len(step.calls) for step in batch)]
            answers = execute([*map(self._run_of, batch, slots)])
            pending.extendleft(reversed(batch[len(answers) :]))
            damage = functools.cache(functools.partial(self._data.verify, buffers, calls))
            yield [
                Outcome(step, buffers[slot : slot + len(step.calls)], answer, damage, slot)
                for step, slot, answer in zip(batch, slots, answers, strict=False)
            ]

    def _split(self, step: Step[CallInputs]) -> Iterator[Step[CallInputs]]:
        most = len(self._buffers)
        for start in range(0, len(step.calls), most):
            yield replace(
                step,
                calls=step.calls[start : start + most],
                moves=step.moves and not start,
                guards_allocations=step.guards_allocations and start + most >= len(step.calls),
            )

    def _take_batch(self, pending: deque[Step[CallInputs]]) -> list[Step[CallInputs]]:
        """A timed step has a batch to itself. Otherwise an earlier, untimed call could read its
        inputs and do its work.
        """
        batch = [pending.popleft()]
        room = len(self._buffers) - len(batch[0].calls)
        while pending and not (batch[0].timed or pending[0].timed):
            if (room := room - len(pending[0].calls)) < 0:
                break
            batch.append(pending.popleft())
        return batch

    def _run_of(self, step: Step[CallInputs], slot: int) -> Run:
        data = self._data
        return Run(
            slot=slot,
            calls=len(step.calls),
            timed=step.timed,
            gated=step.gated,
            is_first=step.phase == "first call",
            moves=step.moves,
            guards_allocations=step.guards_allocations,
            measures_memory=step.measures_memory,
            is_live=step.is_live,
            in_slots=step.in_slots,
            low_memory=data.low_memory,
            seeds=[
                data.seed_of(call) if isinstance(call, int) else call.seed
                for call in (step.calls if data.is_random else ())
            ],
        )
