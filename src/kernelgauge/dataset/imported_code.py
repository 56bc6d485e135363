"""Whether the user's code that a result's solution imported is still the same. Nothing is run."""

import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelgauge.dataset.blobs import file_hash
from kernelgauge.dataset.lazy_results import SlimRecord
from kernelgauge.formats import Record
from kernelgauge.formats.provenance import MOST_ENTRIES, ImportedFile, Provenance

_FIRST_VERSION_WITH_PROVENANCE = 2
NO_PROVENANCE = Provenance()
_TOO_MANY = (
    f"imports over {MOST_ENTRIES} files of your own, which is too many to keep track of; "
    "install that code as a package"
)


def provenance_of(record: Record | SlimRecord | None) -> Provenance | None:
    """None if it is not known: FlashInfer-Bench and results of version 1 don't record it."""
    if record is None or record.version < _FIRST_VERSION_WITH_PROVENANCE:
        return None
    return record.provenance or NO_PROVENANCE


class ImportedCode:
    """The files as they are now, each read once.

    `history` has each result's solution, by name or hash, and its provenance, the oldest first. A
    file that can't be found, as on another machine, is taken to be as the latest result saw it.
    """

    def __init__(self, history: Iterable[tuple[str, Provenance | None]] = ()) -> None:
        self._found: dict[tuple[str | None, str, str], tuple[Path, str] | None] = {}
        self._latest: dict[str, str] = {}
        self._by_solution: dict[str, set[Provenance]] = {}
        for solution, provenance in history:
            if provenance and provenance.imports:
                self._latest |= {file.path: file.sha256 for file in provenance.imports}
                self._by_solution.setdefault(solution, set()).add(provenance)

    def change(self, solution: str, provenance: Provenance | None) -> str | None:
        """Why a result no longer counts, in words that follow the solution's name.

        One that recorded nothing goes by the solution's other results. Otherwise it would come
        back into force as soon as an edit had put those out of date.
        """
        if provenance is None:
            others = self._by_solution.get(solution, ())
            return min(filter(None, (self.change(solution, p) for p in others)), default=None)
        for file in provenance.imports:
            path, now = self._find(file) or (file.path, self._latest.get(file.path, file.sha256))
            if now != file.sha256:
                return f"imports {path}, which has changed since it was checked"
        return _TOO_MANY if provenance.has_more_imports else None

    def missing(self, provenance: Provenance | None) -> list[str]:
        """The paths of the files that can't be found from here."""
        files = provenance.imports if provenance else ()
        return [file.path for file in files if self._find(file) is None]

    def _find(self, file: ImportedFile) -> tuple[Path, str] | None:
        key = (file.module, file.path, file.found_by)
        if key not in self._found:
            hashed = ((path, sha) for path in _places(file) if (sha := content_hash(path)))
            self._found[key] = next(hashed, None)
        return self._found[key]


def content_hash(path: Path) -> str | None:
    """None unless it is a regular file that can be read. A dataset may name any path."""
    try:
        return file_hash(path) if path.is_file() else None
    except (OSError, ValueError):
        return None


def _places(file: ImportedFile) -> Iterator[Path]:
    """Where the solution would get the file from now, the likeliest first."""
    if file.found_by == "path":
        yield Path(file.path)
    if file.module:
        yield from _by_name(file.module, Path(file.path).name)
    yield Path(file.path)


def _by_name(module: str, file_name: str) -> Iterator[Path]:
    """Only the top package is looked up, because finding a submodule would run its parents."""
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, OSError, ValueError):
        return
    if spec and not inner and spec.has_location and spec.origin:
        yield Path(spec.origin)
    for folder in (spec and inner and spec.submodule_search_locations) or ():
        yield Path(folder, *inner, "__init__.py")
        yield Path(folder, *inner[:-1], file_name)
        yield Path(folder, *inner[:-1], f"{inner[-1]}.py")
