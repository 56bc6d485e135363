"""Lets the files of a private package import each other by their plain names, as `import helper`.

Their folder can't go on `sys.path`: one process holds many solutions or references, and the
user's program too, and each may have a `helper` of its own. So their modules get an `__import__`
that looks among their own files first.
"""

import builtins
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from kernelgauge.building.needs import HOSTED

# A file that is called triton.py or profile.py does not hide the library.
_LIBRARIES = {*sys.stdlib_module_names, *HOSTED, "torch", "numpy", "kernelgauge"}
_NEIGHBOURS = "_kernelgauge_neighbours"


def allow_plain_imports(package: ModuleType, folder: Path, sources: Mapping[str, str]) -> None:
    """Call it before any code of the package runs."""
    texts = {PurePosixPath(name): text for name, text in sources.items() if name.endswith(".py")}
    if len(texts) > 1:
        neighbours = vars(package)[_NEIGHBOURS] = _Neighbours(package.__name__, texts)
        vars(package)["__builtins__"] = neighbours.builtins_of(package)
        for place in {str(folder / parent) for path in texts for parent in path.parents}:
            sys.path_importer_cache[place] = FileFinder(place, (Loader, [".py"]))


class Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[self.name.partition(".")[0]]
        if neighbours := vars(package).get(_NEIGHBOURS):
            vars(module)["__builtins__"] = neighbours.builtins_of(module)
        super().exec_module(module)


class _Neighbours:
    def __init__(self, package: str, texts: Mapping[PurePosixPath, str]) -> None:
        self._package, self._texts = package, texts
        self._packages = {".".join(path.parent.parts) for path in texts if path.stem == "__init__"}
        self._modules = {".".join(path.with_suffix("").parts) for path in texts} | self._packages
        self._is_on_path: dict[str, bool] = {}

    def builtins_of(self, module: ModuleType) -> dict[str, Any]:
        importer, folder = module.__name__, (module.__package__ or "").partition(".")[2]
        # A file in a folder that is no package may be a script, which sees what lies beside it.
        prefixes = ["", f"{folder}."] if folder and folder not in self._packages else [""]
        homes: dict[object, str] = {}

        def home_of(name: str, members: Sequence[str] = ()) -> str:
            """What goes before the name: nothing, unless it is a neighbour's."""
            if (key := (name, *members)) not in homes:
                found = (p for p in prefixes if self._has(p, name, members, importer))
                homes[key] = next((f"{self._package}.{prefix}" for prefix in found), "")
            return homes[key]

        def import_module(name: str, package: str | None = None) -> ModuleType:
            return importlib.import_module(
                home_of(name) + name if name[:1] != "." else name, package
            )

        with_neighbours = ModuleType("importlib")
        vars(with_neighbours).update(import_module=import_module, __getattr__=_of_importlib)

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            home = "" if level else home_of(name, fromlist or ())
            found = builtins.__import__(home + name, globals, locals, fromlist, level)
            if home and not fromlist:  # `import a.b` binds `a`
                return sys.modules[home + name.partition(".")[0]]
            return with_neighbours if found is importlib else found

        return vars(builtins) | {"__import__": import_}

    def _has(self, prefix: str, name: str, members: Sequence[str], importer: str) -> bool:
        top = name.partition(".")[0]
        if top in _LIBRARIES:
            return False
        if prefix + top in self._packages:
            return bool(prefix) or not self._is_copy_of_importable(top)
        if importer == f"{self._package}.{prefix}{top}":  # it wraps the library of its own name
            return False
        meant = [top, name, *(f"{name}.{member}" for member in members)]
        return any(prefix + one in self._modules for one in meant)

    def _is_copy_of_importable(self, top: str) -> bool:
        """Then the original is used, which has the package's data files and extensions too."""
        if top not in self._is_on_path:
            self._is_on_path[top] = False
            with contextlib.suppress(ImportError, OSError, ValueError):
                if (spec := importlib.util.find_spec(top)) and spec.origin:
                    root = Path(spec.origin).parent.parent
                    self._is_on_path[top] = all(
                        ((root / path).read_bytes().decode("utf-8-sig") or "\n") == (text or "\n")
                        for path, text in self._texts.items()
                        if path.parts[0] == top
                    )
        return self._is_on_path[top]


def _of_importlib(name: str) -> Any:
    return getattr(importlib, name)
