"""Reads a dataset's folder. A bad file or line is reported, and the rest loads."""

import contextlib
import functools
import gc
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelgauge.dataset import kernelbench, sol
from kernelgauge.dataset.contents import Collector, Contents, Part
from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.lazy_results import ResultReader
from kernelgauge.dataset.reading import read_solution, traces_in
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.reading import parse
from kernelgauge.formats.text import read_text
from kernelgauge.gc_pause import collector_paused

_FOLDERS = ("definitions", "solutions", "workloads", "traces")
_LISTS = (".jsonl", ".ndjson", ".json")


def open_dataset(path: Path, results: bool = True, lazily: bool = True) -> tuple[Path, Contents]:
    """The root and contents of a dataset, or of a single problem's file."""
    if path.is_file() and path.suffix == ".py":
        root, only = path.parent, path
    elif path.is_dir() or (path.name == sol.DEFINITION and path.is_file()):
        root, only = _top(path) if path.is_dir() else path.parent, None
    else:
        raise InputError(f"{path}: is not a folder; name a dataset's top folder")
    return root, load(root, results, lazily, only)


def require_records(path: Path, contents: Contents) -> None:
    """Raise InputError if nothing loaded, unless `path` is an empty folder: a new dataset."""
    parts = (contents.definitions, contents.solutions, contents.workloads, contents.traces)
    if not any(parts) and (path.is_file() or files_in(path, "")):
        raise InputError(
            "\n".join(contents.problems)
            or f"{path}: holds no dataset; name the folder that holds definitions/, solutions/ and "
            "workloads/, or one with SOL-ExecBench's or KernelBench's problems"
        )


def load(
    root: Path, results: bool = True, lazily: bool = True, only: Path | None = None
) -> Contents:
    """Without `results`, nothing in traces/ is opened. `only` picks one KernelBench problem."""
    collector, homes = Collector(), [root]
    with _without_gc():
        for path in [] if only else files_in(root / "definitions", ".json"):
            with collector.noting("definition"):
                collector.add_definition(parse(Definition, read_text(path), str(path)), path)
        folders = [] if only else sol.collect(root, collector)
        homes += [folder for folder in folders if folder != root]
        kernelbench.collect(root, collector, set(folders), only)
        for path in [] if only or root in folders else files_in(root / "solutions", ".json"):
            with collector.noting("solution"):
                collector.add_solution(read_solution(path), path)
        lists: list[tuple[Part, Path]] = [] if only else [("workload", root / "workloads")]
        if results:
            lists += [("trace", home / "traces") for home in homes]
        else:
            lists.append(("workload", root / "traces/workloads"))
        quick = ResultReader() if lazily else None
        for part, folder in lists:
            for path in files_in(folder, *_LISTS):
                owner = functools.partial(_owner, path, collector.contents.definitions)
                own_reader = quick if part == "trace" else None
                for place, trace in traces_in(path, collector, part, owner, own_reader):
                    with collector.noting("workload"):
                        collector.add_workload(trace, place)
    return collector.contents


def _top(folder: Path) -> Path:
    """The folder itself, unless its one dataset lies a level below, as in a repository."""
    if any((folder / name).is_dir() for name in _FOLDERS):
        return folder
    inner = [found.parent for found in folder.glob("[!.]*/definitions/") if found.is_dir()]
    return inner[0] if len(inner) == 1 else folder


def _owner(path: Path, definitions: Collection[str]) -> str | None:
    """The definition that a file or a folder above it is named after, else the only one."""
    names = [path.stem, path.stem.rpartition(".")[0], *reversed(path.parent.parts)]
    alone = next(iter(definitions)) if len(definitions) == 1 else None
    return next((name for name in names if name in definitions), alone)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """All that is made here is kept, so collecting would only make the time grow faster."""
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # moves it all to the oldest generation, without a pass
            gc.freeze()
            gc.unfreeze()
