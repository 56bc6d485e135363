"""When one submission's results may answer another."""

from collections.abc import Collection, Sequence
from pathlib import Path

from kernelgauge import __version__
from kernelgauge.dataset.blobs import locate
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Record, SafetensorsInput, Trace
from kernelgauge.formats.base import digest
from kernelgauge.formats.solution import solution_hash
from kernelgauge.serving.bodies import Submission
from kernelgauge.timing.series import is_crowded


def key_of(
    submission: Submission, task_set: TraceSet, config: BenchmarkConfig, machines: Collection[str]
) -> str:
    """Covers all that decides its results, and not its solution's name.

    A client waits for this, so it runs no reference and reads no blob.
    """
    workloads = [trace.workload for traces in task_set.workloads.values() for trace in traces]
    blobs = [
        _stamp(locate(task_set.root, source.path))
        for workload in workloads
        for source in workload.inputs.values()
        if isinstance(source, SafetensorsInput)
    ]
    settings = config.model_dump_json(exclude={"devices", "executor", "ray_address"})
    problem = [part.model_dump_json() for part in (*task_set.definitions.values(), *workloads)]
    if submission.problem or submission.sizes:
        problem.append(submission.model_dump_json(exclude={"solution", "settings"}))
    kernel = [solution_hash(submission.solution), submission.solution.spec.target_hardware]
    return digest([__version__, sorted(machines), settings, problem, blobs, kernel])


def is_lasting(results: Sequence[Trace | Skip], machines: Collection[str]) -> bool:
    """Not if a new kind of machine gave one, or another program may have held the memory
    or the cores.

    Nor if the solution imports code that is not part of it, which the key does not cover.
    """
    return all(
        isinstance(result, Trace)
        and (evaluation := result.evaluation)
        and evaluation.environment.model_dump_json() in machines
        and (evaluation.kernelgauge is None or _is_repeatable(evaluation.kernelgauge))
        for result in results
    )


def _is_repeatable(record: Record) -> bool:
    baseline = record.baseline.measurement if record.baseline else None
    times = record.measurement, record.reference, baseline
    if record.cause == "out_of_memory" or any(map(is_crowded, times)):
        return False
    return not (record.provenance and record.provenance.imports)


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]
