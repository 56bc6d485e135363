"""A reference file, with the neighbours that it imports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelgauge.authoring.neighbours import files_used_by
from kernelgauge.formats.text import read_text


@dataclass(frozen=True)
class Reference:
    name: str
    """Its definitions are named after this."""
    origin: str
    """What messages call it."""
    source: str
    files: Mapping[str, str] = field(default_factory=dict)
    """The neighbours' texts, by their paths from its folder."""


def read_reference(path: Path) -> Reference:
    source, (_, *used) = read_text(path), reference_files(path)
    files = {file.relative_to(path.parent).as_posix(): read_text(file) for file in used}
    return Reference(path.stem, str(path), source, files)


def reference_files(path: Path) -> list[Path]:
    """The file, and then its neighbours."""
    return files_used_by(path) if path.suffix == ".py" else [path]
