"""Loads Python source, Triton's included, as a private package."""

import gc
import importlib
import importlib.util
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from kernelgauge.building.cache import sources_root, writable
from kernelgauge.building.neighbours import Loader, allow_plain_imports
from kernelgauge.building.toolchain import offer_ninja
from kernelgauge.building.tracebacks import describe
from kernelgauge.errors import BuildError
from kernelgauge.formats.base import digest

_PACKAGE_PREFIX = "kernelgauge_built_"


def load(sources: Mapping[str, str], entry_point: str, key: str) -> Callable[..., Any]:
    """Import `file::symbol` from these files. Different keys share no module and so no state."""
    entry, _, symbol = entry_point.partition("::")
    module = load_module(sources, entry, key)
    function: Callable[..., Any] | None = getattr(module, symbol, None)
    if not callable(function):
        defined = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        remedy = f"define it, or name one of {', '.join(defined)}" if defined else "define it"
        raise BuildError(f'spec.entry_point: {entry} has no function "{symbol}"; {remedy}')
    return function


def load_module(sources: Mapping[str, str], entry: str, key: str) -> ModuleType:
    if not entry.endswith(".py"):
        raise BuildError(f'spec.entry_point: "{entry}" is not Python; name a .py file')
    # Triton reads a kernel's source from its file, so the files must really exist.
    folder = sources_root() / digest(sorted(sources.items()))[:32]
    _write(folder, sources)
    if any("cpp_extension" in text for text in sources.values()):
        offer_ninja()
    package = f"{_PACKAGE_PREFIX}{key[:32]}"
    try:
        module: ModuleType = _import(package, folder, PurePosixPath(entry), sources)
    except (Exception, SystemExit) as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
        raise BuildError(describe(error)) from error
    return module


def unload_all() -> bool:
    """Returns whether the modules' globals were freed. They are not while one of their functions
    lives on anywhere: as a patch, a hook, a registered operator or a thread.
    """
    marker = _Marker()
    for name in [name for name in sys.modules if name.startswith(_PACKAGE_PREFIX)]:
        vars(sys.modules.pop(name))["_kernelgauge_marker"] = marker
    watched = weakref.ref(marker)
    del marker
    gc.collect()
    return watched() is None


class _Marker:
    pass


def _import(package: str, folder: Path, entry: PurePosixPath, sources: Mapping[str, str]) -> Any:
    if package not in sys.modules:
        importlib.invalidate_caches()
        spec: ModuleSpec | None = ModuleSpec(package, None, is_package=True)
        if (folder / "__init__.py").exists():
            spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
        assert spec is not None, "a .py file always has a loader"
        spec.submodule_search_locations = [str(folder)]
        module = sys.modules[package] = importlib.util.module_from_spec(spec)
        allow_plain_imports(module, folder, sources)
        if spec.loader is not None:
            spec.loader.exec_module(module)
    parts = [*entry.parent.parts, entry.stem] if entry.stem != "__init__" else entry.parent.parts
    if any("." in part for part in parts):  # such as kernel.v2.py, which no import can name
        name = f"{package}.{'_'.join(parts).replace('.', '_')}"
        loader = Loader(name, str(folder / entry))
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec is not None, "it was given its loader"
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
    return importlib.import_module(".".join([package, *parts]))


def _write(folder: Path, sources: Mapping[str, str]) -> None:
    """Each file appears whole or not at all, and one that was changed is put right."""
    with writable():
        for name, content in sources.items():
            path, data = folder / name, content.encode()
            if not path.is_file() or path.read_bytes() != data:
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                    draft.write(data)
                Path(draft.name).replace(path)
