"""Runs the chosen checks on a dataset.

`benchmark` tests the test: it evaluates the reference, and three answers that are plainly wrong.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from kernelgauge.dataset.blobs import missing_blobs
from kernelgauge.dataset.layout import require_utf8
from kernelgauge.dataset.loading import open_dataset
from kernelgauge.dataset.reading import Contents
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, suggestion
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.sizing import sized
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.definition import conventions
from kernelgauge.validating import file_checks
from kernelgauge.validating.report import (
    DefinitionFindings,
    Findings,
    Message,
    Report,
    error,
    info,
    warning,
    worst,
)

_log = logging.getLogger(__name__)

_WRONG = {"zeros": "zeros", "constant": "a constant", "previous": "the previous call's answer"}
_SOURCE = "from kernelgauge.validating.probe_solutions import probe\n\nrun = probe({!r}, {!r})\n"
_DATASETS_FAULTS = ("reference", "inputs", "axes")


def validate(
    path: Path, config: BenchmarkConfig, checks: Collection[str], op_types: Collection[str] = ()
) -> tuple[Path, Report]:
    """The dataset's root and its report. `benchmark` needs a GPU, or a device in `config`."""
    root, contents = open_dataset(path, lazily=False)
    require_utf8(root)
    chosen = _chosen(contents, config, op_types)
    found = {
        definition.name: _check(root, contents, definition, checks, config.generate_inputs)
        for definition in chosen
    }
    was_probed = "benchmark" in checks and bool(chosen) and _probe(root, contents, config, found)
    files = _about_files(root, contents, checks, found)
    settings = {
        "dataset": str(root),
        "checks": list(checks),
        "disable_gpu": not was_probed,
        "op_types": list(op_types),
        "definitions": config.definitions or [],
    }
    definitions = {
        name: DefinitionFindings(status=worst(f.status for f in by_check.values()), **by_check)
        for name, by_check in found.items()
    }
    return root, Report(config=settings, files=Findings.of(files), definitions=definitions)


def _chosen(
    contents: Contents, config: BenchmarkConfig, op_types: Collection[str]
) -> list[Definition]:
    definitions, names = contents.definitions.values(), config.definitions or []
    known = sorted({definition.op_type for definition in definitions})
    problems = [
        f'the dataset has no definition "{name}"; {suggestion(name, contents.definitions)}'
        for name in names
        if name not in contents.definitions
    ]
    problems += [
        f'the dataset has no op_type "{name}"; name one of {", ".join(known)}'
        for name in op_types
        if name not in known
    ]
    if problems:
        raise InputError("\n".join(problems))
    takes_all = not (names or op_types)
    return [d for d in definitions if takes_all or d.name in names or d.op_type in op_types]


def _about_files(
    root: Path, contents: Contents, checks: Collection[str], chosen: Collection[str]
) -> list[Message]:
    """What did not load, or belongs to no definition."""
    found = [
        (error if problem.is_error else warning)(problem)
        for problem in contents.problems
        if problem.part in checks
    ]
    if "trace" in checks:
        for name in sorted(contents.traces.keys() - contents.definitions.keys()):
            found.append(error(f'"{name}" has results and no definition; add it'))
    found = [each for each in found if _is_about(each.message, chosen, contents.definitions)]
    if not contents.definitions:
        found.append(error(f"{root}: holds no definition that loads; add or mend one"))
    return found


def _is_about(message: str, chosen: Collection[str], names: Collection[str]) -> bool:
    """A file that did not load may belong to any definition, unless its path or words name one."""
    named = set(re.split(r'[/":]|\.json|\.workload', message)).intersection(names)
    return not named or not named.isdisjoint(chosen)


def _check(
    root: Path, contents: Contents, definition: Definition, checks: Collection[str], generate: bool
) -> dict[str, Findings]:
    solutions = contents.solutions.get(definition.name, [])
    workloads, results = (
        part.get(definition.name, []) for part in (contents.workloads, contents.traces)
    )
    bare = [trace.workload for trace in workloads]
    finders: dict[str, Callable[[], Iterable[Message]]] = {
        "layout": lambda: file_checks.check_layout(root, definition, solutions),
        "definition": lambda: file_checks.check_definition(definition),
        "workload": lambda: file_checks.check_workloads(root, definition, bare, generate),
        "solution": lambda: file_checks.check_solutions(solutions),
        "trace": lambda: file_checks.check_results(results, solutions, workloads),
        "baseline": lambda: file_checks.check_baseline(definition, solutions),
    }
    return {check: Findings.of(find()) for check, find in finders.items() if check in checks}


def _probe(
    root: Path, contents: Contents, config: BenchmarkConfig, found: dict[str, dict[str, Findings]]
) -> bool:
    """Add the findings of `benchmark`, if there is a device. A missing blob is said once."""
    skips_missing = not config.generate_inputs and all(
        "workload" in done for done in found.values()
    )
    workloads = {
        name: [t for t in traces if not (skips_missing and missing_blobs(root, t.workload))]
        for name, traces in contents.workloads.items()
    }
    dataset = TraceSet(root, {name: contents.definitions[name] for name in found}, {}, workloads)
    everything = config.model_copy(update={"definitions": None})
    probed = probe_workloads(dataset, everything, only_with_gpu=config.devices is None)
    if probed is None:
        _log.warning("there is no GPU, so no reference was run; --device cpu runs them here")
    for name, messages in (probed or {}).items():
        found[name]["benchmark"] = Findings.of(messages)
    return probed is not None


def probe_workloads(
    dataset: TraceSet, config: BenchmarkConfig, only_with_gpu: bool
) -> dict[str, list[Message]] | None:
    """The findings for each definition; None if a GPU is wanted and there is none."""
    settings = {"profile_baseline": False, "use_isolated_runner": True, "solutions": None}
    found: dict[str, list[Message]] = {name: [] for name in dataset.definitions}
    results: dict[tuple[str, str], list[Trace | Skip]] = {}
    with closing(Coordinator(config.model_copy(update=settings))) as coordinator:
        if only_with_gpu and not coordinator.uses_gpus():
            return None
        probed = TraceSet(dataset.root, workloads=dataset.workloads)
        wanted = [d for d in dataset.definitions.values() if dataset.workloads.get(d.name)]
        for name, definition in sized(wanted, config.timeout_seconds).items():
            if isinstance(definition, Definition) and conventions(definition).has_tasks:
                found[name].append(warning("untested: a task's own check is taken on trust"))
            elif isinstance(definition, Definition):
                probed.definitions[name] = definition
                probed.solutions[name] = [
                    _probe_solution(kind, definition) for kind in ("itself", *_WRONG)
                ]
            else:
                found[name].append(error(str(definition)))
        coordinator.run(
            probed,
            lambda r: results.setdefault((r.definition, r.workload.uuid), []).append(r),
        )
    for (name, uuid), group in results.items():
        found[name] += _findings(uuid, group)
    return found


def _probe_solution(kind: str, definition: Definition) -> Solution:
    spec = {
        "language": "python",
        "target_hardware": ["any"],
        "entry_point": "main.py::run",
        "destination_passing_style": False,
    }
    sources = [{"path": "main.py", "content": _SOURCE.format(kind, definition.model_dump_json())}]
    about = {"name": kind, "definition": definition.name, "author": "kernelgauge"}
    return Solution.model_validate(about | {"spec": spec, "sources": sources})


def _findings(uuid: str, results: list[Trace | Skip]) -> Iterator[Message]:
    if skips := [result.reason for result in results if isinstance(result, Skip)]:
        if skips[0].startswith(_DATASETS_FAULTS):
            yield error(f"{uuid}: {skips[0]}")
        else:
            yield warning(f"{uuid}: untested: {skips[0]}")
        return
    traces = {result.solution: result for result in results if isinstance(result, Trace)}
    passing = [words for kind, words in _WRONG.items() if traces[kind].is_successful()]
    if not traces["itself"].is_successful() and (evaluation := traces["itself"].evaluation):
        reason = evaluation.log.partition("\n")[0]
        yield error(f"{uuid}: the reference fails against itself ({reason}); fix it or the rule")
    elif passing:
        yield error(
            f"{uuid}: can't tell right from wrong, since it accepts {' and '.join(passing)}; "
            "use inputs that move the outputs, or a tighter rule"
        )
    else:
        yield info(f"{uuid}: accepts the reference, and rejects {', '.join(_WRONG.values())}")
