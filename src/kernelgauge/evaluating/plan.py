"""Which evaluations a run owes: the selection, less what `resume` finds done."""

import logging
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelgauge.dataset.blobs import missing_blobs, without_blobs, workload_hash
from kernelgauge.dataset.imported_code import ImportedCode, provenance_of
from kernelgauge.dataset.kernelbench import with_cast
from kernelgauge.dataset.layout import require_utf8
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, suggestion
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.sizing import Deriver, by_tensors, sized
from kernelgauge.formats import Definition, Evaluation, EvaluationStatus, Solution, Trace, Workload
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import check_fit
from kernelgauge.warn_once import WarnOnce

_log = logging.getLogger(__name__)
_NO_REFERENCE = "reference: the definition has none; add Python source with a function run"


@dataclass(frozen=True)
class Skip:
    """An evaluation that got no verdict, through no fault of the solution. It is not stored."""

    definition: str
    workload: Workload
    solution: str
    reason: str


def select(
    dataset: TraceSet,
    config: BenchmarkConfig,
    seed: int,
    derive: Deriver | None = None,
    while_sizing: Callable[[list[Solution]], object] = lambda solutions: None,
) -> list[Job | Skip]:
    require_utf8(dataset.root)
    for problem in unknown_names(config, [dataset]):
        _log.warning("%s", problem)
    chosen = {
        name: [s for s in listed if config.solutions is None or s.name in config.solutions]
        for name, listed in dataset.solutions.items()
        if config.definitions is None or name in config.definitions
    }
    wanted = [definition for name, definition in dataset.definitions.items() if chosen.get(name)]
    planned: list[Job | Skip] = []
    run = secrets.token_hex(8)
    casts = {d.name: cast for d in wanted if (cast := config.resolve_eval_config(d).cast)}
    wanted = [with_cast(d, casts[d.name]) if d.name in casts else d for d in wanted]
    meanwhile = partial(while_sizing, [s for d in wanted for s in chosen[d.name]])
    for name, definition in sized(wanted, config.timeout_seconds, meanwhile).items():
        workloads = [trace.workload for trace in dataset.workloads.get(name, ())]
        stored_as = None
        if name in casts:  # its results are the problem's, on workloads of their own
            stored_as = definition_hash(dataset.definitions[name])
            workloads = [
                w.model_copy(update={"uuid": f"{w.uuid},{casts[name]}"}) for w in workloads
            ]
        if not workloads:
            _log.warning('"%s" has solutions but no workloads; add some to workloads/', name)
        for found, group in by_tensors(definition, workloads, derive, config.timeout_seconds):
            if isinstance(found, Definition) and found.reference:
                content_hash = stored_as or definition_hash(found)
                planned += _jobs(
                    dataset.root, found, content_hash, group, chosen[name], config, seed, run
                )
            else:
                reason = _NO_REFERENCE if isinstance(found, Definition) else str(found)
                planned += [Skip(name, w, s.name, reason) for w in group for s in chosen[name]]
    return planned


def by_workload(results: Iterable[Trace | Skip], dataset: TraceSet) -> list[Trace | Skip]:
    """In the dataset's order. A cast workload takes the place of the one that it was made from."""
    listed = (trace for traces in dataset.workloads.values() for trace in traces)
    places = {(trace.definition, trace.workload.uuid): at for at, trace in enumerate(listed)}

    def place_of(result: Trace | Skip) -> int:
        name, uuid = result.definition, result.workload.uuid
        return places[name, uuid if (name, uuid) in places else uuid.rpartition(",")[0]]

    return sorted(results, key=place_of)


def _jobs(
    root: Path | None,
    definition: Definition,
    content_hash: str,
    workloads: Sequence[Workload],
    solutions: Sequence[Solution],
    config: BenchmarkConfig,
    seed: int,
    run: str,
) -> Iterable[Job | Skip]:
    hashes = [solution_hash(solution) for solution in solutions]
    for workload in workloads:
        settings = config.resolve_eval_config(definition, workload)
        try:
            check_fit(definition, workload)
            if config.generate_inputs:
                workload = without_blobs(definition, workload, missing_blobs(root, workload))
            inputs_hash = workload_hash(root, workload)
        except InputError as error:
            yield from (Skip(definition.name, workload, s.name, str(error)) for s in solutions)
            continue
        for solution, sources_hash in zip(solutions, hashes, strict=True):
            yield Job(
                definition=definition,
                workload=workload,
                solution=solution,
                settings=settings,
                definition_hash=content_hash,
                workload_hash=inputs_hash,
                solution_hash=sources_hash,
                seed=seed,
                run=run,
                root=root and root.absolute(),
                isolated=config.use_isolated_runner,
            )


def unfinished(
    jobs: Sequence[Job], dataset: TraceSet, hardware: Collection[str], seed: int | None
) -> list[Job]:
    """The jobs with no result from this hardware for the same contents, imports and settings."""
    stored: dict[tuple[str, str | None, str], list[Evaluation]] = {}
    for traces in dataset.traces.values():
        for trace in traces:
            if trace.evaluation and trace.evaluation.environment.hardware in hardware:
                key = (trace.definition, trace.solution, trace.workload.uuid)
                stored.setdefault(key, []).append(trace.evaluation)
    records = (result.kernelgauge for results in stored.values() for result in results)
    code = ImportedCode(
        (record.solution_hash, provenance_of(record)) for record in records if record
    )
    owed, by_name, warn_once = [], 0, WarnOnce()
    for job in jobs:
        results = stored.get((job.definition.name, job.solution.name, job.workload.uuid), [])
        is_by_name = bool(results) and not any(result.kernelgauge for result in results)
        answers = (
            results if is_by_name else [result for result in results if _answers(result, job, seed)]
        )
        changes = [_import_change(code, job, result) for result in answers]
        if None in changes:
            by_name += is_by_name
            continue
        owed.append(job)
        if changes:
            name = job.solution.name
            warn_once(name, f'"{name}" is evaluated again: it {changes[-1]}')
    if by_name:
        _log.warning(
            "%d results that FlashInfer-Bench wrote have no content hash and count as done by "
            "name; run without resuming to redo them",
            by_name,
        )
    return owed


def _import_change(code: ImportedCode, job: Job, result: Evaluation) -> str | None:
    provenance = provenance_of(result.kernelgauge)
    if missing := code.missing(provenance):
        return f"imported {missing[0]}, which can't be found now"
    return code.change(job.solution_hash, provenance)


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
    definitions = [found for dataset in datasets for found in dataset.definitions.values()]
    solutions = [
        s.name for dataset in datasets for group in dataset.solutions.values() for s in group
    ]
    problems = []
    for kind, asked, known in (
        ("definition", config.definitions, [found.name for found in definitions]),
        ("definition", config.definition_config, [found.name for found in definitions]),
        ("solution", config.solutions, solutions),
        ("input", config.constants, [name for found in definitions for name in found.inputs]),
    ):
        for name in asked or ():
            if name not in known:
                problems.append(f'the dataset has no {kind} "{name}"; {suggestion(name, known)}')
    return problems
