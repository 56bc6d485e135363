"""Reads a dataset's folder. A bad file or line is reported, and the rest loads."""

import contextlib
import functools
import gc
import pkgutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from kernelgauge.dataset import fi_trace, gpu_mode, kernelbench, sol
from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.lazy_results import ResultReader
from kernelgauge.dataset.reading import Collector, Contents, Part, read_solution, traces_in
from kernelgauge.dataset.retired import drop_retired
from kernelgauge.errors import InputError
from kernelgauge.gc_pause import collector_paused
from kernelgauge.supported import DIALECTS

_FOLDERS = ("definitions", "solutions", "workloads", "traces")
_LISTS = (".jsonl", ".ndjson", ".json")


def open_dataset(path: Path, results: bool = True, lazily: bool = True) -> tuple[Path, Contents]:
    """The root and contents of a dataset, or of a single problem's file."""
    if path.is_dir():
        root = _top(path)
        return root, load(root, results, lazily)
    if path.is_file() and path.name == sol.DEFINITION:
        return path.parent, load(path.parent, results, lazily)
    if path.is_file() and (path.suffix == ".py" or path.name in gpu_mode.TASK_FILES):
        collector, reader = Collector(), kernelbench if path.suffix == ".py" else gpu_mode
        with _without_gc():
            reader.collect(path.parent, collector, only=path)
            _collect_traces([path.parent], collector, results, lazily)
        return path.parent, collector.contents
    raise InputError(f"{path}: is not a folder; name a dataset's top folder")


def require_records(path: Path, contents: Contents) -> None:
    """Raise InputError if nothing loaded, unless `path` is an empty folder: a new dataset."""
    parts = (contents.definitions, contents.solutions, contents.workloads, contents.traces)
    if not any(parts) and (path.is_file() or files_in(path, "")):
        raise InputError(
            "\n".join(contents.problems)
            or f"{path}: holds no dataset; name the folder that holds definitions/, solutions/ and "
            "workloads/, or one with the files of SOL-ExecBench, KernelBench, GPU MODE or fi_trace"
        )


def load(root: Path, results: bool = True, lazily: bool = True) -> Contents:
    """Without `results`, no file of results is opened. `lazily` parses our part of each result
    when it is first used, so a fault in it is not among the problems.
    """
    collector, taken = Collector(), list[Path]()
    with _without_gc():
        if (root / "definitions").is_dir():
            for path in files_in(root / "definitions", ".json"):
                fi_trace.add_definition(path, collector)
        else:
            for dialect in DIALECTS.values():
                taken += pkgutil.resolve_name(dialect.reader)(root, collector, set(taken))
        if root not in taken:  # else its reader has added the solutions
            for path in files_in(root / "solutions", ".json"):
                with collector.noting("solution"):
                    collector.add_solution(read_solution(path, collector), path)
        _collect_lists(root / "workloads", "workload", collector)
        _collect_traces(dict.fromkeys([root, *taken]), collector, results, lazily)
    return collector.contents


def _collect_traces(
    homes: Iterable[Path], collector: Collector, results: bool, lazily: bool
) -> None:
    """The traces/ folder of each home. Older datasets keep their workloads in there too."""
    reader = ResultReader() if lazily else None
    for home in homes:
        if results:
            _collect_lists(home / "traces", "trace", collector, reader)
        else:
            _collect_lists(home / "traces/workloads", "workload", collector)
    if results:
        drop_retired(next(iter(homes)), collector)


def _collect_lists(
    folder: Path, part: Part, collector: Collector, reader: ResultReader | None = None
) -> None:
    for path in files_in(folder, *_LISTS):
        owner = functools.partial(_owner, path, collector.contents.definitions)
        for place, trace in traces_in(path, collector, part, owner, reader):
            with collector.noting("workload"):
                collector.add_workload(trace, place)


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
