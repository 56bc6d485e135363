"""Calls back when a module has been imported, so that nothing is imported only to be patched."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that lets the others find a module, and notices when its code has run."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], None]] = {}
        self._searching = threading.local()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks or getattr(self._searching, name, False):
            return None
        setattr(self._searching, name, True)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            setattr(self._searching, name, False)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__spec__.loader = module.__loader__ = self._inner
        self._inner.exec_module(module)
        if callback := forget(module.__name__):
            callback()


_watcher = _Watcher()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
        return
    _watcher.callbacks[name] = callback
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def forget(name: str) -> Callable[[], None] | None:
    callback = _watcher.callbacks.pop(name, None)
    if not _watcher.callbacks and _watcher in sys.meta_path:
        # A new list, since another thread may be going through this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _watcher]
    return callback
