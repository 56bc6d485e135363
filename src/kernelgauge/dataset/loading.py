"""Reads a dataset's folder. A bad file or line is reported, and the rest loads."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelgauge.dataset.writing import is_torn
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.reading import M, parse
from kernelgauge.formats.workload import check_fit


@dataclass
class Contents:
    definitions: dict[str, Definition] = field(default_factory=dict)
    solutions: dict[str, list[Solution]] = field(default_factory=dict)
    workloads: dict[str, list[Trace]] = field(default_factory=dict)
    traces: dict[str, list[Trace]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def load(root: Path, results: bool = True) -> Contents:
    """Without `results`, nothing in traces/ is opened."""
    contents = Contents()
    problems = contents.problems
    for _, definition in _named(Definition, root / "definitions", problems):
        contents.definitions[definition.name] = definition
    for place, solution in _named(Solution, root / "solutions", problems):
        contents.solutions.setdefault(solution.definition, []).append(solution)
        if solution.definition not in contents.definitions:
            problems.append(_orphan(place, solution.definition))
    for folder in ("workloads", "traces") if results else ("workloads",):
        for place, trace in _lines(root / folder, problems):
            if trace.is_workload_trace():
                _add_workload(contents, place, trace)
            else:
                contents.traces.setdefault(trace.definition, []).append(trace)
    return contents


def _add_workload(contents: Contents, place: str, trace: Trace) -> None:
    if trace.definition not in contents.definitions:
        contents.problems.append(_orphan(place, trace.definition))
    else:
        try:
            check_fit(contents.definitions[trace.definition], trace.workload)
        except InputError as error:
            contents.problems.append(f"{place}: workload.{error}")
            return
    contents.workloads.setdefault(trace.definition, []).append(trace)


def _orphan(place: str, definition: str) -> str:
    return f'{place}: definition: "{definition}" is not in definitions/; add it or fix the name'


def _named(model: type[M], folder: Path, problems: list[str]) -> Iterator[tuple[str, M]]:
    places: dict[str, str] = {}
    for place, data in _files(folder, "*.json", problems):
        try:
            record = parse(model, data, place)
        except InputError as error:
            problems.append(str(error))
            continue
        name = vars(record)["name"]
        if places.setdefault(name, place) == place:
            yield place, record
        else:
            problems.append(f'{place}: name: "{name}" is taken by {places[name]}; rename one')


def _lines(folder: Path, problems: list[str]) -> Iterator[tuple[str, Trace]]:
    for path, data in _files(folder, "*.jsonl", problems):
        for number, line in enumerate(data.splitlines(keepends=True), 1):
            if not line.strip():
                continue
            place = f"{path}:{number}"
            try:
                yield place, parse(Trace, line, place)
            except InputError as error:
                torn = not line.endswith((b"\n", b"\r")) and is_torn(line)
                problems.append(
                    f"{place}: the last line is torn, as by a killed run, and was skipped; "
                    "run with --resume to redo it"
                    if torn
                    else str(error)
                )


def _files(folder: Path, pattern: str, problems: list[str]) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob(pattern)):
        try:
            yield str(path), path.read_bytes().removeprefix(codecs.BOM_UTF8)
        except OSError as error:
            problems.append(f"{path}: can't be read ({error.strerror}); fix or remove it")
