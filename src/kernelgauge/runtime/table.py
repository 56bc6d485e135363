"""The choices of kernels, as `apply` reads them and a lock file pins them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, DType, ScalarInput, Solution, Workload
from kernelgauge.formats.base import Model, Text
from kernelgauge.formats.reading import parse

LOCK_NAME = "apply.lock.json"
LOCK_VERSION = 1

Mode = Literal["eager", "graph"]
MODES: tuple[Mode, ...] = ("eager", "graph")
Scalar = bool | int | float


class Pick(Model):
    solution: Text
    solution_hash: str
    constants: tuple[str, ...] = ()
    """The inputs that kept their values while it was checked."""
    time_ms: float
    replaced_ms: float


class Row(Model):
    """The choice for one size and set of scalars. Without a pick, the call falls back."""

    definition: Text
    definition_hash: str
    hardware: Text
    caller: str | None = None
    """The adapter that the row is for. None is for all callers that have no rows of their own."""
    workload: Workload
    replaces: str
    eager: Pick | None = None
    graph: Pick | None = None

    def pick(self, mode: Mode) -> Pick | None:
        return self.eager if mode == "eager" else self.graph

    def picks(self) -> list[Pick]:
        return [pick for pick in (self.eager, self.graph) if pick]


class Versioned(Model):
    version: int


class Lock(Versioned):
    rows: list[Row]


def check_version(data: bytes, path: Path, known: int) -> None:
    """Read by itself, since a later version's other keys may not parse."""
    if (version := parse(Versioned, data, str(path)).version) > known:
        raise InputError(
            f"{path}: version: is {version}, and this release reads {known}; upgrade kernelgauge"
        )


def read_lock(path: Path) -> list[Row]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(
            f'{path}: can\'t be read ({error.strerror}); write it with "kernelgauge lock"'
        ) from None
    check_version(data, path, LOCK_VERSION)
    return parse(Lock, data, str(path)).rows


def lock_text(rows: list[Row]) -> str:
    lock = Lock(version=LOCK_VERSION, rows=rows)
    return f"{lock.model_dump_json(indent=2)}\n"


def sizes_of(definition: Definition, workload: Workload) -> dict[str, int]:
    return {axis: workload.axes[axis] for axis in definition.var_axes if axis in workload.axes}


def scalars_of(definition: Definition, workload: Workload) -> dict[str, Scalar]:
    """The Python scalars that the workload fixes. A kernel was checked with these values only."""
    return {
        name: rounded(source.value, spec.dtype)
        for name, spec in definition.inputs.items()
        if spec.shape is None and isinstance(source := workload.inputs.get(name), ScalarInput)
    }


def rounded(value: Scalar, dtype: DType) -> Scalar:
    """Recorded floats have often been through float32, and the model's own have not."""
    if isinstance(value, float) and dtype is not DType.FLOAT64 and abs(value) < 1e38:
        return float(numpy.float32(value))
    return value


def baselines_among(solutions: Sequence[Solution]) -> list[Solution]:
    """Older datasets give theirs the author "flashinfer"."""
    by_author = ([s for s in solutions if s.author == own] for own in ("baseline", "flashinfer"))
    return next(filter(None, by_author), [])


def library_solution(definition: str, caller: str) -> str:
    """The name under which tracing stores the call that an adapter patches."""
    return f"{definition}_library_{caller}"
