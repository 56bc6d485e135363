"""What a dataset's files add up to, whatever their dialect, and what was wrong with them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, ScalarInput, Solution, Trace
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash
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
