"""Reads one file of a dataset: a solution, or a list of workloads or results.

A `Collector` has what the files add up to, whatever their dialect, and what was wrong with them.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from kernelgauge.dataset.lazy_results import ResultReader
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, ScalarInput, Solution, Trace
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.reading import data_of, record_of, repeated_keys
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.text import is_indented, is_torn, read_lines, read_text
from kernelgauge.formats.workload import check_fit

Part = Literal["definition", "workload", "solution", "trace"]


class Problem(str):
    """A message that names the place, the cause and the remedy."""

    part: Part
    is_error: bool
    """Else nothing is lost or in doubt."""


@dataclass
class Contents:
    definitions: dict[str, Definition] = field(default_factory=dict)
    solutions: dict[str, list[Solution]] = field(default_factory=dict)
    workloads: dict[str, list[Trace]] = field(default_factory=dict)
    traces: dict[str, list[Trace]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


class Collector:
    """Takes definitions first, then solutions and workloads, and results last."""

    def __init__(self) -> None:
        self.contents = Contents()
        self._definition_places: dict[str, Path] = {}
        self._solutions: dict[str, tuple[Solution, Path]] = {}
        self._renamed: dict[tuple[str, str | None], str] = {}

    def note(self, part: Part, message: str, is_error: bool = True) -> None:
        problem = Problem(message)
        problem.part, problem.is_error = part, is_error
        self.contents.problems.append(problem)

    def note_repeated_keys(self, part: Part, text: str | bytes, place: object) -> None:
        """`text` is valid JSON. A repeated key silently drops an input, a size or a source."""
        for key in repeated_keys(text):
            words = "is a key twice in one object, and only the last counts; rename or remove one"
            self.note(part, f'{place}: "{key[:80]}" {words}')

    @contextlib.contextmanager
    def noting(self, part: Part) -> Iterator[None]:
        """Bad input within is a problem, and loading goes on."""
        try:
            yield
        except InputError as error:
            self.note(part, str(error))

    def add_definition(self, definition: Definition, path: Path) -> None:
        name = definition.name
        known = self.contents.definitions.setdefault(name, definition)
        if (first := self._definition_places.setdefault(name, path)) != path:
            differs = definition_hash(known) != definition_hash(definition)
            self.note("definition", _taken(path, name, first, "rename or remove one"), differs)

    def add_solution(self, solution: Solution, path: Path) -> None:
        if solution.name in self._solutions:
            (known, first), name = self._solutions[solution.name], solution.name
            other = solution.with_unique_name()
            is_twin = known == solution and solution_hash(known) == solution_hash(solution)
            if is_twin or other.name in self._solutions:
                self.note("solution", _taken(path, name, first, "remove one"), is_error=not is_twin)
                return
            remedy = f'it loads as "{other.name}" until you rename one'
            self.note("solution", _taken(path, name, first, remedy))
            if known.definition != solution.definition:
                self._renamed.setdefault((solution.definition, name), other.name)
            solution = other
        self._solutions[solution.name] = (solution, path)
        self.contents.solutions.setdefault(solution.definition, []).append(solution)
        if solution.definition not in self.contents.definitions:
            self.note("solution", _orphan(path, solution.definition))

    def add_workload(self, trace: Trace, place: str) -> None:
        definition, inputs = self.contents.definitions.get(trace.definition), trace.workload.inputs
        if definition is None:
            self.note("workload", _orphan(place, trace.definition))
        else:
            spare = [
                name
                for name, source in inputs.items()
                if isinstance(source, ScalarInput) and name not in definition.inputs
            ]
            for name in spare:
                del inputs[name]
            if spare:
                words = f'"{definition.name}" takes no {", ".join(spare)}; drop or rename them'
                self.note("workload", f"{place}: workload.inputs: {words}", is_error=False)
            try:
                check_fit(definition, trace.workload)
            except InputError as error:
                raise InputError(f"{place}: workload.{error}") from None
        self.contents.workloads.setdefault(trace.definition, []).append(trace)

    def add_result(self, trace: Trace) -> None:
        if self._renamed:
            trace.solution = self._renamed.get((trace.definition, trace.solution), trace.solution)
        self.contents.traces.setdefault(trace.definition, []).append(trace)


def _taken(path: Path, name: str, first: Path, remedy: str) -> str:
    return f'{path}: name: "{name}" is taken by {first}; {remedy}'


def _orphan(place: object, definition: str) -> str:
    return f'{place}: definition: "{definition}" is not in definitions/; add it or fix the name'


def definition_data(path: Path, collector: Collector) -> Any:
    text = read_text(path)
    data = data_of(text, str(path))
    collector.note_repeated_keys("definition", text, path)
    return data


def read_solution(path: Path, collector: Collector | None = None) -> Solution:
    solution = _solution(text := read_text(path), path)
    if collector:
        collector.note_repeated_keys("solution", text, path)
    return solution


def _solution(text: str, path: Path) -> Solution:
    """A source that has no content is the file of that name beside the JSON."""
    try:
        return Solution.model_validate_json(text)  # most need no rewriting, and there can be many
    except ValidationError:
        data = data_of(text, str(path))
    sources = data.get("sources") if isinstance(data, dict) else None
    for source in sources if isinstance(sources, list) else ():
        if isinstance(source, dict) and not source.get("content"):
            is_empty = source.pop("content", None) == ""  # as an __init__.py may be
            if content := _beside(path, source.get("path")) or ("\n" if is_empty else None):
                source["content"] = content
    return record_of(Solution, data, str(path))


def _beside(path: Path, name: object) -> str | None:
    if not isinstance(name, str) or "\0" in name:
        return None
    file = Path(os.path.realpath(path.parent / name))
    is_inside = file.is_relative_to(path.parent.resolve()) and os.path.isfile(file)  # noqa: PTH113
    return read_text(file) if is_inside else None


def traces_in(
    path: Path,
    collector: Collector,
    part: Part,
    owner: Callable[[], str | None],
    reader: ResultReader | None = None,
) -> Iterator[tuple[str, Trace]]:
    """Yields the workloads with their places, and collects the results.

    `owner` names the definition of a bare workload. `reader` is a quicker way for sound results.
    """
    name = str(path)
    with collector.noting(part):
        for number, item in _items(path, collector, part):
            trace = reader and isinstance(item, bytes) and reader.read(item, name, number)
            if not trace:
                place = f"{name}:{number}" if isinstance(item, bytes) else name + _index(number)
                try:
                    trace = _trace(item, place, owner)
                except InputError as error:
                    collector.note(part, str(error))
                    continue
                if trace.is_workload_trace():
                    if isinstance(item, bytes):
                        collector.note_repeated_keys(part, item, place)
                    yield place, trace
                    continue
            collector.add_result(trace)


def _index(number: int) -> str:
    return f": item {number}" if number else ""


def _items(path: Path, collector: Collector, part: Part) -> Iterator[tuple[int, Any]]:
    """Lines as bytes; or, from a file that is one JSON value, the data of it or of its items."""
    if path.suffix.lower() == ".json" or is_indented(path):
        text = read_text(path)
        try:
            data = data_of(text, str(path))
        except InputError:
            if is_indented(path):
                raise
        else:
            collector.note_repeated_keys(part, text, path)
            return enumerate(data, 1) if isinstance(data, list) else iter([(0, data)])
    return read_lines(path)


def _trace(item: Any, place: str, owner: Callable[[], str | None]) -> Trace:
    if isinstance(item, bytes) and not item.endswith(b"\n") and is_torn(item):
        raise InputError(
            f"{place}: the last line is torn, as by a killed run, and was skipped; "
            "run with --resume to redo it"
        )
    data = data_of(item, place) if isinstance(item, bytes) else item
    if isinstance(data, dict) and "workload" not in data and data.keys() & {"axes", "inputs"}:
        data = {"definition": data.get("definition") or owner(), "workload": data}
        if data["definition"] is None:
            raise InputError(
                f"{place}: is a workload of no known definition; name its file or folder after one"
            )
    return record_of(Trace, data, place)
