"""Rejections that the user has set aside. Their lines stay where they are, and no longer load."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.reading import Collector
from kernelgauge.dataset.writing import save_file, writing
from kernelgauge.formats import Trace
from kernelgauge.formats.base import Frozen, Model, digest, versioned
from kernelgauge.formats.reading import parse
from kernelgauge.formats.text import read_text

_FOLDER, _VERSION = "retired", 1


class _Result(Frozen):
    definition: str
    solution: str | None
    workload: str
    timestamp: str | None


class _Retirement(Model):
    version: Annotated[int, versioned(_VERSION)]
    results: list[_Result]


def retire(root: Path, rejections: Sequence[Trace]) -> Path:
    """Returns the file that says so. Removing it brings them back."""
    text = _Retirement(version=_VERSION, results=[*map(_named, rejections)]).model_dump_json()
    with writing(root, Path(_FOLDER, f"{digest(text)[:16]}.json")) as path:
        save_file(path, text.encode())
    return path


def drop_retired(root: Path, collector: Collector) -> None:
    retired: set[_Result] = set()
    for path in files_in(root / _FOLDER, ".json"):
        with collector.noting("trace"):
            retired.update(parse(_Retirement, read_text(path), str(path)).results)
    solutions = {result.solution for result in retired}
    for traces in collector.contents.traces.values() if retired else ():
        traces[:] = [t for t in traces if t.solution not in solutions or _named(t) not in retired]


def _named(trace: Trace) -> _Result:
    return _Result(
        definition=trace.definition,
        solution=trace.solution,
        workload=trace.workload.uuid,
        timestamp=trace.evaluation.timestamp if trace.evaluation else None,
    )
