"""Runs code as soon as a module has been imported, so that none need be imported early."""

import fnmatch
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class ImportWatch:
    """A finder that finds nothing itself. An action runs once for each run of its module.

    For a module that is half way through its import, as the first to import torch is, it runs at
    once and again at the end. A module's name may have a `*`, which also matches dots.
    """

    def __init__(self) -> None:
        self._actions: dict[str, list[Action]] = {}
        self._seen: dict[str, ModuleType] = {}
        self._searches: set[tuple[int, str]] = set()

    def on_import(self, name: str, action: Action) -> None:
        self._actions.setdefault(name, []).append(action)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for match in _matching(name):
            if (module := sys.modules.get(match)) is not None:
                self._seen[match] = module
                action(module)
                _when_finished(module, functools.partial(self._repeat, match, action))

    def _repeat(self, name: str, action: Action) -> None:
        if name in sys.modules and action in self._actions_for(name):
            action(sys.modules[name])

    def catch_up(self) -> None:
        """Notice modules that were loaded past this finder, as pytest may load test modules."""
        for name in [match for pattern in self._actions for match in _matching(pattern)]:
            if (module := sys.modules.get(name)) not in (None, self._seen.get(name)):
                self.loaded(name, module)

    def loaded(self, name: str, module: Any) -> None:
        self._seen[name] = module
        for action in self._actions_for(name):
            action(module)

    def _actions_for(self, name: str) -> list[Action]:
        return [
            action
            for pattern, actions in [*self._actions.items()]
            if pattern == name or ("*" in pattern and fnmatch.fnmatchcase(name, pattern))
            for action in actions
        ]

    def close(self) -> None:
        """Forget all actions. It can be given new ones."""
        self._actions, self._seen = {}, {}
        if self in sys.meta_path:  # a new list, since another thread may be going through this one
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if search in self._searches or not self._actions_for(name):  # others like it ask back
            return None
        self._searches.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(
                filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
            )
        finally:
            self._searches.remove(search)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(self, spec)  # type: ignore[assignment]
        return spec


def _matching(pattern: str) -> list[str]:
    return fnmatch.filter([*sys.modules], pattern) if "*" in pattern else [pattern]


def _when_finished(module: ModuleType, then: Callable[[], None]) -> None:
    """Calls `then` when a running import of the module ends; does nothing if none is running.

    The loader has already started, so this hooks importlib's reset of `spec._initializing`.
    """
    spec = getattr(module, "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return
    kind: Any = type(spec)

    def on_set(spec: ModuleSpec, name: str, value: object) -> None:
        if name != "_initializing":
            kind.__setattr__(spec, name, value)
            return
        object.__setattr__(spec, "__class__", kind)
        setattr(spec, name, value)
        then()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": on_set})


class _Loader:
    def __init__(self, watch: ImportWatch, spec: ModuleSpec) -> None:
        self._watch, self._spec = watch, spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._watch.loaded(self._spec.name, sys.modules.get(self._spec.name, module))
