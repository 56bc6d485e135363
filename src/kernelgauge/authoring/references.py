"""A reference file, with the neighbours that it imports."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelgauge.authoring.neighbours import files_used_by
from kernelgauge.dataset import gpu_mode
from kernelgauge.errors import InputError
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
    task: gpu_mode.Task | None = None
    """A GPU MODE task, which stands for the source."""


def is_task(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".yml", ".yaml")


def read_reference(path: Path) -> Reference:
    if is_task(path):
        task = gpu_mode.read_task(path)
        return Reference(task.name, str(path), "", task=task)
    source, (_, *used) = read_text(path), reference_files(path)
    files = {file.relative_to(path.parent).as_posix(): read_text(file) for file in used}
    return Reference(path.stem, str(path), source, files)


def reference_files(path: Path) -> list[Path]:
    """The file, and then its neighbours."""
    if is_task(path):
        with contextlib.suppress(InputError):  # checking says why
            return [path, *gpu_mode.read_task(path).parts]
    return files_used_by(path) if path.suffix == ".py" else [path]
