"""A dataset's files as they were written, so that a merge can carry over what loading drops."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelgauge.dataset.layout import files_in
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.base import Model, digest
from kernelgauge.formats.reading import data_of, record_of
from kernelgauge.formats.text import read_lines, read_text

Data = dict[str, Any]

_KINDS: dict[str, type[Model]] = {
    "definitions": Definition,
    "solutions": Solution,
    "workloads": Trace,
    "traces": Trace,
}


class Originals:
    def __init__(self, root: Path) -> None:
        self._data: dict[str, list[tuple[Path, Data]]] = {}
        self._owed: Counter[Path] = Counter()
        """For each file, how many of its parts are not in the merged dataset yet."""
        for path in files_in(root, ""):
            model = _KINDS.get(path.relative_to(root).parts[0])
            self._owed[path] = 1
            if model and path.suffix in (".json", ".jsonl"):
                with contextlib.suppress(InputError):  # loading has reported it; it stays owed
                    self._read(path, model)
                    self._owed[path] -= 1

    def _read(self, path: Path, model: type[Model]) -> None:
        whole = path.suffix == ".json"
        for text in [read_text(path)] if whole else (line for _, line in read_lines(path)):
            self._owed[path] += 1
            with contextlib.suppress(InputError):
                data = data_of(text, "")
                key = _key(record_of(model, data, ""))
                self._data.setdefault(key, []).append((path, data))

    def take(self, record: Model) -> tuple[Path | None, Data]:
        """The record's file and its data there, with the keys that loading ignores."""
        if found := self._data.get(_key(record)):
            return found.pop(0)
        return None, data_of(record.model_dump_json(), "")

    def settle(self, path: Path | None) -> None:
        """One part of this file is in the merged dataset, with nothing left out."""
        if path is not None and path in self._owed:
            self._owed[path] -= 1

    def unsettled(self) -> Iterator[Path]:
        return (path for path, owed in self._owed.items() if owed > 0)


def _key(record: Model) -> str:
    return digest(record.model_dump_json())
