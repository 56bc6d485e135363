"""Whether a winner also serves compiled code, and training.

It was chosen for beating a plain, eager call. Its results say how it did against the others.
"""

import functools
import math
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats import Definition, DType, Measurement, Record
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash
from kernelgauge.runtime.applying.winners import hardware_of
from kernelgauge.runtime.capturing.capture import TAG
from kernelgauge.runtime.choosing.decisions import Cost, cost_of, why_not_faster
from kernelgauge.runtime.choosing.rows import Mode

NO_COMPILED_TIME = 'no time of the compiled reference; use "run --baseline compile"'
NO_TF32_TIME = 'the model uses TF32; use "run --baseline compile --precision tf32"'
_UNFIT_FOR_TRAINING = ("its training step writes over", "those gradients were not checked")
"""In a result's warnings. Autograd may still need what such a kernel destroys or leaves out."""


class Rivals:
    """Reads the dataset's results when it is first asked."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @functools.cached_property
    def _dataset(self) -> TraceSet:
        return TraceSet.from_path(self._root)

    def passes(
        self, definition: Definition, solution: str, axes: Mapping[str, int], device: torch.device
    ) -> list[Record]:
        """The solution's at the nearest size that has any, the latest first."""
        source, found = self._dataset.get_solution(solution), []
        hashes = source and solution_hash(source), definition_hash(definition)
        for trace in self._dataset.traces.get(definition.name, ()):
            record = trace.evaluation.kernelgauge if trace.evaluation else None
            if trace.evaluation and record and record.measurement:
                sizes = trace.workload.axes
                ratios = ((n + 1) / (sizes.get(axis, n) + 1) for axis, n in axes.items())
                is_elsewhere = trace.evaluation.environment.hardware != hardware_of(device)
                distance = is_elsewhere, sum(abs(math.log(ratio)) for ratio in ratios)
                if (record.solution_hash, record.definition_hash) == hashes:
                    found.append((distance, trace.evaluation.timestamp, record))
        least = min((distance for distance, _, _ in found), default=None)
        found.sort(key=lambda each: each[1], reverse=True)
        return [record for distance, _, record in found if distance == least]


def why_not_compiled(
    definition: Definition, passes: list[Record], device: torch.device, gradients: Collection[str]
) -> str | None:
    """None if the kernel beats `torch.compile` of the reference, in a training step if any
    `gradients` are wanted. A lock that comes without results is taken at its word.
    """
    if gradients:
        passes = _for_training(passes, gradients)
        if not passes:
            return "needs gradients"
    timed = [(r, r.baseline) for r in passes if r.baseline and r.baseline.measurement]
    timed = [(r, baseline) for r, baseline in timed if baseline.training or not gradients]
    if not timed:
        return NO_COMPILED_TIME if gradients or (passes and TAG in definition.tags) else None
    if _uses_tf32(definition, device):
        timed = [(record, baseline) for record, baseline in timed if baseline.precision == "tf32"]
        if not timed:
            return NO_TF32_TIME
    record, baseline = timed[0]
    ours, theirs = [record.measurement], [baseline.measurement]
    if gradients and record.backward and baseline.training:  # its forward pass runs twice
        ours += [record.backward.solution.forward, record.backward.solution.backward]
        theirs = [baseline.training.forward, baseline.training.backward]
    is_behind = why_not_faster(_total(ours, "graph"), _total(theirs, "graph"))
    return "does not beat the compiled reference" if is_behind else None


def why_not_training(passes: list[Record], gradients: Collection[str]) -> str | None:
    """None if the kernel's backward pass is right, and its eager step beats the reference's."""
    for record in _for_training(passes, gradients):
        if record.backward and (theirs := record.backward.reference):
            steps = record.backward.solution, theirs
            costs = (_total([step.forward, step.backward], "eager") for step in steps)
            return "does not win a training step" if why_not_faster(*costs) else None
    return "needs gradients"


def _for_training(passes: list[Record], gradients: Collection[str]) -> list[Record]:
    return [
        record
        for record in passes
        if record.backward and record.measurement and {*gradients} <= {*record.backward.gradients}
        if not any(bad in w for w in record.measurement.warnings for bad in _UNFIT_FOR_TRAINING)
    ]


def _total(times: list[Measurement | None], mode: Mode) -> Cost:
    costs = [cost_of(time, mode) for time in times if time]
    columns = zip(*((cost.median_ms, cost.low_ms, cost.high_ms) for cost in costs), strict=True)
    median, low, high = map(sum, columns)
    return Cost(median, low, high, costs[0].method)


def _uses_tf32(definition: Definition, device: torch.device) -> bool:
    has_float32 = any(s.dtype is DType.FLOAT32 and s.shape for s in definition.inputs.values())
    return has_float32 and device.type == "cuda" and allows_tf32()


def allows_tf32() -> bool:
    """Whether the program lets a GPU's float32 products round their inputs."""
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):  # the older switch refuses once this one is used
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)
