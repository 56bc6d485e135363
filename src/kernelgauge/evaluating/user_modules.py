"""Sees which of the user's own files a solution loads, and hashes the very bytes that run.

It wraps Python's loaders, so calls that import nothing cost nothing, and a module that is loaded
by its path and never enters `sys.modules` is seen too.
"""

import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from zipimport import zipimporter

from kernelgauge.building.cache import KINDS, cache_root, read_only_roots
from kernelgauge.dataset.imported_code import content_hash
from kernelgauge.formats.provenance import LONGEST_TEXT, FoundBy, ImportedFile

_FILE_CLOCK_LAG_S = 0.01  # a file's time comes from a clock that ticks 100 times a second
# These import on the user's behalf.
_GO_BETWEENS = {
    __file__,
    *(
        str(Path(__file__).parents[1] / f"building/{name}.py")
        for name in ("neighbours", "unpickling")
    ),
}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}

_logs: list["ImportLog"] = []
_loaded: dict[str, str] = {}
"""The hash of each file as it was last loaded under a log, by its path."""


class ImportLog:
    """Lists what is loaded until `close`. Sources are compiled afresh meanwhile: Python trusts a
    .pyc whose source has the same size and the same time in whole seconds.
    """

    def __init__(self, in_a_program: bool = False) -> None:
        """`in_a_program`, the solution loads now, and other threads' imports are not its own."""
        _wrap_loaders()
        self.files: dict[str, ImportedFile] = {}
        self._thread = threading.get_ident() if in_a_program else None
        self._search_path = Counter(sys.path)
        self.began_s = time.time() if in_a_program else None
        _logs.append(self)

    def close(self) -> None:
        _logs.remove(self)

    def note(self, name: str | None, path: str) -> bytes | None:
        """The file's contents, if it is the user's."""
        if self._thread not in (None, threading.get_ident()) or is_installed(path):
            return None
        file = Path(os.path.normpath(Path(path).absolute()))
        if _is_in_build_cache(file):  # the solution itself
            self.began_s = self.began_s or time.time()
            return None
        spec = getattr(sys.modules.get(name or ""), "__spec__", None)
        module = name if getattr(spec, "_initializing", False) else None
        found_by = self._found_by(module, file)
        if found_by != "name" and _is_asked_by_library():
            return None  # a compiler loads what it has generated, from a cache that comes and goes
        data = file.read_bytes()
        if found_by != "name" and self._is_generated(file):
            return data
        sha256 = _loaded[str(file)] = hashlib.sha256(data).hexdigest()
        self.files[str(file)] = ImportedFile(
            module=module and _storable(module),
            path=_storable(str(file)),
            found_by=found_by,
            sha256=sha256,
        )
        return data

    def _found_by(self, module: str | None, file: Path) -> FoundBy:
        if module is None:
            return "path"
        root = Path(*file.parts[: -(module.count(".") + 1 + (file.stem == "__init__"))])
        added = {os.path.realpath(entry) for entry in Counter(sys.path) - self._search_path}
        return "path" if os.path.realpath(root) in added else "name"

    def _is_generated(self, file: Path) -> bool:
        """A temporary file that was written since the solution began to load."""
        if self.began_s is None or not file.is_relative_to(tempfile.gettempdir()):
            return False
        return self.began_s - _FILE_CLOCK_LAG_S <= file.stat().st_mtime <= time.time()


def running_hash(file: ImportedFile) -> tuple[str, str | None] | None:
    """The path and hash of what this process runs in that file's place; None if it has nothing.

    The hash is None for a module that was loaded from other contents than its file has now.
    """
    if file.module is None:
        return (file.path, _loaded[file.path]) if file.path in _loaded else None
    module = sys.modules.get(file.module)
    if not (module and (origin := getattr(module, "__file__", None))):
        return None
    path = os.path.normpath(Path(origin).absolute())
    if noted := getattr(module.__loader__, "_kernelgauge_sha256", None):
        return path, noted
    return path, content_hash(Path(path)) if _matches_its_source(module) else None


def _matches_its_source(module: ModuleType) -> bool:
    """For one that the program imported itself: from a stale .pyc, or before an edit?"""
    loader = module.__loader__
    if not isinstance(loader, SourceFileLoader):
        return True
    try:
        code = loader.source_to_code(loader.get_data(loader.path), loader.path)
        if loader.get_code(loader.name) != code:
            return False
    except (OSError, SyntaxError, ValueError):
        return False
    written = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    running = [value.__code__ for value in vars(module).values() if type(value) is FunctionType]
    names = {inner.co_name for inner in written} - {"<lambda>"}
    return all(
        inner in written
        for inner in running
        if inner.co_filename == loader.path and inner.co_name in names
    )


@functools.cache
def _wrap_loaders() -> None:
    def wrap(kind: Any, method: str, locate: Callable[[Any], tuple[str | None, str]]) -> None:
        original = getattr(kind, method)

        def load(loader: Any, *args: Any, **kwargs: Any) -> Any:
            for log in _logs[::-1]:
                try:
                    data = log.note(*locate(loader))
                except OSError:  # the loader itself then says what is wrong with the file
                    break
                if data is not None:
                    loader._kernelgauge_sha256 = hashlib.sha256(data).hexdigest()
                    if kind is SourceFileLoader:
                        return loader.source_to_code(data, loader.path)
                    break
            return original(loader, *args, **kwargs)

        setattr(kind, method, load)

    for kind in (SourceFileLoader, SourcelessFileLoader):
        wrap(kind, "get_code", lambda loader: (loader.name, os.fspath(loader.path)))
    wrap(ExtensionFileLoader, "exec_module", lambda loader: (loader.name, loader.path))
    wrap(zipimporter, "get_code", lambda loader: (None, loader.archive))


def _is_asked_by_library() -> bool:
    """Whether the nearest caller outside Python's own library is in an installed package."""
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path not in _GO_BETWEENS and not path.startswith("<") and not _is_standard(path):
            return is_installed(path)
        frame = frame.f_back
    return False


def is_installed(path: str) -> bool:
    """Python's, Kernelgauge's, or a package's that pip copied into place."""
    file = Path(path).absolute()
    if _PACKAGE_FOLDERS.intersection(file.parts) or _is_standard(path):
        return True
    if _is_in_build_cache(file):
        return False
    if any(file.is_relative_to(folder) for folder in _frameworks()):
        return True
    listings = ((folder, listed) for folder in file.parents if (listed := _listed_in(folder)))
    return any(str(file.relative_to(folder)) in listed for folder, listed in listings)


def _is_in_build_cache(file: Path) -> bool:
    roots = map(os.path.normpath, (cache_root(), *read_only_roots))
    return str(file).startswith(tuple(f"{root}/{kind}/" for root in roots for kind in KINDS))


def _is_standard(path: str) -> bool:
    return path.startswith(_standard_folders()) and _PACKAGE_FOLDERS.isdisjoint(Path(path).parts)


@functools.cache
def _standard_folders() -> tuple[str, ...]:
    base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    folders = [sysconfig.get_path(name, vars=base) for name in ("stdlib", "platstdlib")]
    return tuple(f"{folder}{os.sep}" for folder in (*folders, Path(os.__file__).parent))


@functools.cache
def _frameworks() -> list[Path]:
    """These may be checkouts too. A result names torch's and Triton's versions instead."""
    specs = [
        getattr(sys.modules[name], "__spec__", None)
        if name in sys.modules
        else importlib.util.find_spec(name)
        for name in ("kernelgauge", "torch", "triton")
    ]
    return [Path(spec.origin).absolute().parent for spec in specs if spec and spec.origin]


@functools.cache
def _listed_in(folder: Path) -> frozenset[str]:
    """The files that `pip install --target` has put there."""
    try:
        texts = [path.read_text(errors="replace") for path in folder.glob("*.dist-info/RECORD")]
    except OSError:
        return frozenset()
    return frozenset(line.partition(",")[0] for text in texts for line in text.splitlines())


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()[:LONGEST_TEXT]
