"""A pass's speedups, training times and peak memory, as the tables and the feedback word them."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.filesize import decimal

from kernelgauge.formats import Evaluation, Measurement, Record
from kernelgauge.formats.measurement import Speedup

COMPILED, REFERENCE = "torch.compile", "the reference"


class Timed(NamedTuple):
    measurement: Measurement
    speedups: dict[str, Speedup]
    """By what they are over, the baseline first."""


def call_of(record: Record | None) -> Timed | None:
    if not (record and record.measurement):
        return None
    compiled = record.baseline.measurement if record.baseline else None
    return _timed(record.measurement, compiled, record.reference)


def passes_of(record: Record | None) -> Iterator[tuple[str, Timed]]:
    """The forward and the backward pass of a training step."""
    if record and (step := record.backward):
        others = record.baseline.training if record.baseline else None, step.reference
        for name in ("forward", "backward"):
            compiled, reference = (getattr(other, name, None) for other in others)
            yield name, _timed(getattr(step.solution, name), compiled, reference)


def _timed(own: Measurement, compiled: Measurement | None, reference: Measurement | None) -> Timed:
    others = {COMPILED: compiled, REFERENCE: reference}
    return Timed(own, {name: Speedup.over(time, own) for name, time in others.items() if time})


def in_words(evaluation: Evaluation) -> str:
    """The speedups, each after a comma. FlashInfer-Bench's results have no interval."""
    if (call := call_of(evaluation.kernelgauge)) and call.speedups:
        return speedups_in_words(call)
    factor = evaluation.performance.speedup_factor if evaluation.performance else 0
    return f", {factor:.2f}x over {REFERENCE}" if factor else ""


def speedups_in_words(timed: Timed) -> str:
    return "".join(f", {speedup} over {name}" for name, speedup in timed.speedups.items())


def memory(own_bytes: int | None, reference_bytes: int | None) -> str:
    if own_bytes is None:
        return ""
    beside = "" if reference_bytes is None else f" (reference {decimal(reference_bytes)})"
    return decimal(own_bytes) + beside


def training_memory(record: Record) -> str:
    if (step := record.backward) is None:
        return ""
    return memory(step.solution.peak_bytes, step.reference.peak_bytes if step.reference else None)
