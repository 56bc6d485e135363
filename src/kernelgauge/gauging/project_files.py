"""Which files are the user's own, and what a record calls them."""

import functools
import site
import sysconfig
from pathlib import Path

_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini", ".git")
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether code is the standard library's or an installed package's, or has no file."""
    return file.startswith(("<frozen", *(f"{folder}/" for folder in _INSTALLED))) or not file


@functools.cache
def project_path(file: Path, start: Path) -> str:
    """A path from its project's root. pytest's rootdir would do, but it moves with the flags."""
    roots = [Path(folder) for folder in reversed(_INSTALLED)]
    roots += [at for at in file.parents if any((at / mark).exists() for mark in _PROJECT_MARKS)]
    root = next((root for root in [*roots, start] if file.is_relative_to(root)), file.parent)
    return file.relative_to(root).as_posix()
