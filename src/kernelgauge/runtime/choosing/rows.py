"""A choice of kernels for one size, as `apply` reads it, and `apply.lock.json`, which pins it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from kernelgauge.dataset.imported_code import ImportedCode
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.formats import Workload
from kernelgauge.formats.base import Model, Text, unwritten, versioned
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.provenance import Provenance
from kernelgauge.formats.reading import parse
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import SizeRange, check_fit
from kernelgauge.runtime.sizes_and_scalars import call_key
from kernelgauge.warn_once import WarnOnce

Mode = Literal["eager", "graph"]
MODES: tuple[Mode, ...] = ("eager", "graph")

LOCK_NAME = "apply.lock.json"
_VERSION = 1


def modes_on(gpu: bool) -> tuple[Mode, ...]:
    return MODES if gpu else ("eager",)


class Pick(Model):
    solution: Text
    solution_hash: str
    constants: tuple[str, ...] = ()
    """The inputs that kept their values while it was checked."""
    time_ms: float
    replaced_ms: float
    provenance: Provenance | None = unwritten(None)
    """What it imported and launched while it was checked. None if its results don't say."""
    ranges: tuple[SizeRange, ...] = unwritten(())
    """The ranges around this size in which it passed every workload."""

    def covers(self, axes: Mapping[str, int]) -> bool:
        return any(checked.holds(axes) for checked in self.ranges)


class Row(Model):
    """The choice for one size and set of scalars. Without a pick, the call falls back."""

    definition: Text
    definition_hash: str
    hardware: Text
    caller: str | None = None
    """The adapter that the row is for. None is the default for all other callers."""
    workload: Workload
    replaces: str
    eager: Pick | None = None
    graph: Pick | None = None

    def pick(self, mode: Mode) -> Pick | None:
        return self.eager if mode == "eager" else self.graph

    def picks(self) -> list[Pick]:
        return [pick for pick in (self.eager, self.graph) if pick]


class _Lock(Model):
    version: Annotated[int, versioned(_VERSION)]
    rows: list[Row]


def lock_text(rows: list[Row]) -> str:
    return f"{_Lock(version=_VERSION, rows=rows).model_dump_json(indent=2)}\n"


def read_lock(path: Path) -> list[Row]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f'{path}: can\'t be read ({error.strerror}); write it with "kernelgauge lock"'
        ) from None
    return parse(_Lock, data, str(path)).rows


def current_rows(path: Path, dataset: TraceSet) -> Iterator[Row]:
    """The lock's rows, less what has been edited or removed since. That gets one warning."""
    definitions = {name: definition_hash(each) for name, each in dataset.definitions.items()}
    remedy = f'has changed since {path} was written, and falls back; run "kernelgauge lock"'
    warn_once, code = WarnOnce(), ImportedCode()

    @functools.cache
    def present_hash(name: str) -> str | None:
        solution = dataset.get_solution(name)
        return solution_hash(solution) if solution else None

    for row in read_lock(path):
        if definitions.get(row.definition) != row.definition_hash:
            warn_once(("definition", row.definition), f'definition "{row.definition}" {remedy}')
            continue
        try:
            check_fit(dataset.definitions[row.definition], row.workload)
        except InputError as error:
            raise InputError(f"{path}: workload.{error}") from None
        for mode in MODES:
            if (pick := row.pick(mode)) and present_hash(pick.solution) != pick.solution_hash:
                warn_once(("solution", pick.solution), f'solution "{pick.solution}" {remedy}')
                setattr(row, mode, None)
            elif pick and (change := code.change(pick.solution, pick.provenance)):
                warn_once(
                    ("solution", pick.solution),
                    f'solution "{pick.solution}" {change}, and falls back; '
                    'run "kernelgauge run --resume" and "kernelgauge lock"',
                )
                setattr(row, mode, None)
        yield row


def lock_agrees(path: Path, dataset: TraceSet, rows: Sequence[Row]) -> bool:
    """Whether the lock has these rows' picks, whatever the times."""

    def picks(some_rows: Iterable[Row]) -> set[tuple[object, ...]]:
        return {
            (
                (row.definition, row.definition_hash, row.hardware, row.caller, mode),
                call_key(dataset.definitions[row.definition], row.workload),
                (pick.solution, pick.solution_hash, pick.constants, *map(str, pick.ranges)),
                frozenset(file.sha256 for file in pick.provenance.imports)
                if pick.provenance
                else frozenset(),
            )
            for row in some_rows
            for mode in MODES
            if (pick := row.pick(mode))
        }

    covered = {(row.definition, row.hardware) for row in rows}
    pinned = (row for row in read_lock(path) if (row.definition, row.hardware) in covered)
    return picks(rows) == picks(pinned)
