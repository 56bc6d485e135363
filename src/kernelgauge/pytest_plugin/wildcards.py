"""The functions and methods that a target with a `*` stands for."""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from types import MethodType, ModuleType
from typing import Any

from kernelgauge.pytest_plugin.objects import FRAMEWORKS, package_of
from kernelgauge.pytest_plugin.patching import Target, unwrap_proxy


def matches(pattern: Target, module: ModuleType) -> Iterator[tuple[Target, object]]:
    """Each callable of a module that fits, with what its aliases share.

    A `*` takes neither what the module imports from elsewhere, nor private names.
    """
    home = module.__name__
    found: list[tuple[list[str], Any]] = [([], module)]
    is_open = "*" in pattern.module
    for part in pattern.path.split("."):
        is_open |= "*" in part
        found = [
            ([*path, name], thing)
            for path, holder in found
            for name, thing in (_defined(holder, part, home) if is_open else _named(holder, part))
        ]
    # An alias comes after the name that the function was defined with.
    for path, thing in sorted(found, key=lambda f: getattr(f[1], "__name__", None) != f[0][-1]):
        if callable(thing) and not isinstance(thing, type):
            is_bound = type(thing) is MethodType
            yield Target(home, ".".join(path)), thing if is_bound else id(unwrap_proxy(thing))


def _named(holder: Any, name: str) -> list[tuple[str, Any]]:
    return [(name, getattr(holder, name))] if hasattr(holder, name) else []


def _defined(holder: Any, part: str, home: str) -> Iterator[tuple[str, Any]]:
    """In a module or a class. An object's methods are matched through its class."""
    for name, thing in [*vars(holder).items()] if isinstance(holder, type | ModuleType) else ():
        if fnmatchcase(name, part) and (name[0] != "_" or part[0] == "_"):
            if isinstance(thing, staticmethod | classmethod):
                thing = getattr(holder, name)
            if _belongs(unwrap_proxy(thing), home):
                yield name, thing


def _belongs(thing: Any, home: str) -> bool:
    """Whether this module, or one below it, made it."""
    if not callable(thing):
        return False
    origin = thing.__self__ if type(thing) is MethodType else thing
    module = str(getattr(origin, "__module__", None))
    if f"{module}.".startswith(f"{home}."):
        return True
    # A framework's wrapper, such as a custom operator or a tuned kernel, names no module of ours.
    name = str(getattr(origin, "__name__", ""))
    is_imported = getattr(sys.modules.get(module), name, None) is origin
    return package_of(origin) in FRAMEWORKS and not is_imported
