"""Checks that the Python code behind a captured call is what it was, and its global values too."""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

from kernelgauge.formats.base import digest
from kernelgauge.runtime.capturing.names import loaded_module, module_name
from kernelgauge.runtime.capturing.objects import is_atom, literal
from kernelgauge.torch_internals import constant_when_compiled

_NOT_THE_MODELS = {"torch", "kernelgauge", "sympy", "mpmath", "numpy", *sys.stdlib_module_names}
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class CodeLog:
    """The functions that ran, and the values that the program's own ones name in their module."""

    def __init__(self) -> None:
        self._seen: set[types.CodeType] = set()
        self._functions: set[tuple[str, int]] = set()
        self._globals: dict[str, tuple[dict[str, Any], str, Any]] = {}
        """By an expression that reads it: its dict, its key there, and its first value."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: types.FrameType, event: str, argument: object) -> None:
        if (code := frame.f_code) in self._seen:
            return
        self._seen.add(code)
        module = frame.f_globals.get("__name__") or "torch"
        if module.partition(".")[0] in _NOT_THE_MODELS or not _is_function(code):
            return
        module = module_name(module)
        self._functions.add((module, code.co_firstlineno))
        if "-packages" not in code.co_filename and loaded_module(module):
            self._note(f"loaded_module({module!r})", frame.f_globals, code)

    def _note(self, module: str, scope: dict[str, Any], code: types.CodeType) -> None:
        """Both `SCALE` and `settings.scale` or `SETTINGS["scale"]`."""
        for name in scope.keys() & code.co_names:
            value = scope[name]
            if is_atom(value):
                self._globals.setdefault(f"{module}.{name}", (scope, name, value))
            is_dict = isinstance(value, dict)
            inner = value if is_dict else getattr(value, "__dict__", {})
            for key in code.co_consts if is_dict else code.co_names:
                if isinstance(key, str) and is_atom(inner.get(key, ...)):
                    read = f"{module}.{name}{f'[{key!r}]' if is_dict else f'.{key}'}"
                    self._globals.setdefault(read, (inner, key, inner[key]))

    def undo_changes(self) -> list[str]:
        """Put back the global values that have changed, drop their checks, and name them."""
        changed = []
        for read, (scope, key, value) in [*self._globals.items()]:
            if repr(scope.get(key)) != repr(value):
                changed.append(self._globals.pop(read)[1])
                if isinstance(scope, dict):  # and not a class's
                    scope[key] = value
        return changed

    def value_checks(self) -> list[str]:
        return [f"{read} == {literal(v)}" for read, (_, _, v) in sorted(self._globals.items())]

    def digests(self) -> dict[str, list[str]]:
        """By module. Code that has no source file is left out."""
        found: dict[str, set[str]] = {}
        for module, line in self._functions:
            found.setdefault(module, set()).update(
                _functions_in(loaded_module(module)).get(line, ())
            )
        return {module: sorted(each) for module, each in sorted(found.items()) if each}


def _is_function(code: types.CodeType) -> bool:
    """And not the body of a module or class that is imported on the way."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


@functools.cache
def _functions_in(module: types.ModuleType | None) -> dict[int, list[str]]:
    """Their digests by first line. Comments and layout are no part of one."""
    file, found = getattr(module, "__file__", None), dict[int, list[str]]()
    linecache.checkcache(file or "")
    for node in ast.walk(ast.parse("".join(linecache.getlines(file or "")))):
        if isinstance(node, _FUNCTIONS):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault(first, []).append(digest(ast.unparse(node))[:12])
    return found


@constant_when_compiled
def has_functions(module: str, *digests: str) -> bool:
    """A module that the call would import later can't be looked at, and passes."""
    return (loaded := loaded_module(module)) is None or _has_functions(loaded, digests)


@functools.cache
def _has_functions(module: types.ModuleType, digests: tuple[str, ...]) -> bool:
    return {*digests} <= {each for some in _functions_in(module).values() for each in some}
