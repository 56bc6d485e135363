"""Which evaluations a run owes: the selection, less what `resume` finds done."""

import difflib
import logging
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kernelgauge.dataset.blobs import workload_hash
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.messages import Job
from kernelgauge.formats import Definition, Evaluation, EvaluationStatus, Solution, Workload
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import check_fit

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Skip:
    """An evaluation that got no verdict, through no fault of the solution. It is not stored."""

    definition: str
    workload: Workload
    solution: str
    reason: str


def select(dataset: TraceSet, config: BenchmarkConfig, seed: int) -> list[Job | Skip]:
    for problem in unknown_names(config, [dataset]):
        _log.warning("%s", problem)
    planned: list[Job | Skip] = []
    for name, definition in dataset.definitions.items():
        chosen = [
            solution
            for solution in dataset.solutions.get(name, ())
            if config.solutions is None or solution.name in config.solutions
        ]
        if chosen and (config.definitions is None or name in config.definitions):
            planned += _jobs(dataset, definition, chosen, config, seed)
    return planned


def _jobs(
    dataset: TraceSet,
    definition: Definition,
    solutions: Sequence[Solution],
    config: BenchmarkConfig,
    seed: int,
) -> Iterable[Job | Skip]:
    settings, own_hash = config.resolve_eval_config(definition), definition_hash(definition)
    run = secrets.token_hex(8)
    hashes = [solution_hash(solution) for solution in solutions]
    if not dataset.workloads.get(definition.name):
        _log.warning('"%s" has solutions but no workloads; add some to workloads/', definition.name)
    for trace in dataset.workloads.get(definition.name, ()):
        workload = trace.workload
        try:
            check_fit(definition, workload)
            inputs_hash = workload_hash(dataset.root, workload)
        except InputError as error:
            yield from (Skip(definition.name, workload, s.name, str(error)) for s in solutions)
            continue
        for solution, sources_hash in zip(solutions, hashes, strict=True):
            yield Job(
                definition=definition,
                workload=workload,
                solution=solution,
                settings=settings,
                definition_hash=own_hash,
                workload_hash=inputs_hash,
                solution_hash=sources_hash,
                seed=seed,
                run=run,
                root=dataset.root and dataset.root.absolute(),
                isolated=config.use_isolated_runner,
            )


def unfinished(
    jobs: Sequence[Job], dataset: TraceSet, hardware: Collection[str], seed: int | None
) -> list[Job]:
    """The jobs with no result from this hardware for the same contents and settings."""
    stored: dict[tuple[str, str | None, str], list[Evaluation]] = {}
    for traces in dataset.traces.values():
        for trace in traces:
            if trace.evaluation and trace.evaluation.environment.hardware in hardware:
                key = (trace.definition, trace.solution, trace.workload.uuid)
                stored.setdefault(key, []).append(trace.evaluation)
    owed, by_name = [], 0
    for job in jobs:
        results = stored.get((job.definition.name, job.solution.name, job.workload.uuid), [])
        if results and not any(result.kernelgauge for result in results):
            by_name += 1
        elif not any(_answers(result, job, seed) for result in results):
            owed.append(job)
    if by_name:
        _log.warning(
            "%d results that FlashInfer-Bench wrote have no content hash and count as done by "
            "name; run without resuming to redo them",
            by_name,
        )
    return owed


def _answers(result: Evaluation, job: Job, seed: int | None) -> bool:
    record = result.kernelgauge
    if record is None or seed not in (None, record.seed):
        return False
    settings = record.settings
    if result.status is not EvaluationStatus.TIMEOUT:  # the only verdict that the limit decides
        settings = settings.model_copy(update={"timeout_seconds": job.settings.timeout_seconds})
    return (record.definition_hash, record.solution_hash, record.workload_hash, settings) == (
        job.definition_hash,
        job.solution_hash,
        job.workload_hash,
        job.settings,
    )


def unknown_names(config: BenchmarkConfig, datasets: Sequence[TraceSet]) -> list[str]:
    """A message for each name in the configuration that none of the datasets has."""
    definitions = [own for dataset in datasets for own in dataset.definitions.values()]
    solutions = [s.name for dataset in datasets for own in dataset.solutions.values() for s in own]
    problems = []
    for kind, asked, known in (
        ("definition", config.definitions, [own.name for own in definitions]),
        ("definition", config.definition_config, [own.name for own in definitions]),
        ("solution", config.solutions, solutions),
        ("input", config.constants, [name for own in definitions for name in own.inputs]),
    ):
        for name in asked or ():
            if name not in known:
                near = difflib.get_close_matches(name, known, 1)
                remedy = f'did you mean "{near[0]}"?' if near else "check its name"
                problems.append(f'the dataset has no {kind} "{name}"; {remedy}')
    return problems
