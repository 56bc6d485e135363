"""Tells classes and functions apart by their code, in a way that holds in another process."""

import ast
import functools
import linecache
import types
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from kernelgauge.formats.base import digest
from kernelgauge.runtime.capturing.names import (
    is_framework,
    loaded_module,
    module_name,
    plain_name,
)
from kernelgauge.torch_internals import constant_when_compiled, operator_path

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_TRANSPARENT = ("kernelgauge.", "torch._dynamo.")


class _Source(NamedTuple):
    digest: str
    """Comments and layout are no part of it."""
    computes_defaults: bool


@constant_when_compiled
def name_of(value: Any) -> str:
    """A function's is that of its code, whatever it calls itself. What it holds is no part."""
    try:
        return _name_of(value)
    except TypeError:  # it has no hash, so it is neither a class nor a function
        return ""


def traced_name_of(value: Any) -> str:
    """For dynamo, which can't give a method or a partial to a function that it does not trace."""
    return "" if isinstance(value, (types.MethodType, functools.partial)) else name_of(value)


@functools.lru_cache(maxsize=4096)
def _name_of(value: Any) -> str:
    value = unwrapped(value)
    if not isinstance(value, types.FunctionType):
        return operator_path(value) or plain_name(value)
    code, module = value.__code__, value.__globals__.get("__name__")
    if is_framework(module) and code.co_name != "<lambda>":  # one code may serve many functions
        return f"{plain_name(value)} {code.co_name}"
    sources = _sources_of(value)
    content = sources[0].digest if len(sources) == 1 else digest(_bytecode(code))[:12]
    return f"{module_name(module or '')}:{code.co_name} {content}"


def _bytecode(value: Any) -> str:
    """For code that has no source file, or shares its first line with other code."""
    if isinstance(value, frozenset):
        return repr(sorted(map(_bytecode, value)))
    if not isinstance(value, types.CodeType):
        return repr(value)
    names = value.co_names, value.co_varnames, value.co_freevars
    return repr((value.co_code, names, [*map(_bytecode, value.co_consts)]))


def unwrapped(function: Any) -> Any:
    """Without the wrappers of targets, adapters and `torch.compile`, which come and go."""
    while isinstance(function, types.FunctionType) and _is_transparent(function):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _is_transparent(function: types.FunctionType) -> bool:
    home = function.__globals__.get("__name__") or ""
    return hasattr(function, "__wrapped__") and home.startswith(_TRANSPARENT)


def uncached(function: Any) -> Any:
    """The function under `functools.cache`, or else `...`. Dynamo can't take `getattr` of that."""
    try:
        return function.__wrapped__
    except AttributeError:
        return ...


def functions_behind(member: Any) -> list[Any]:
    """What a class's member runs, be it a method of any kind or a property."""
    parts = [getattr(member, name, None) for name in ("__func__", "fget", "fset")]
    if isinstance(member, functools.cached_property | functools.partialmethod):
        parts.append(member.func)
    return [part for part in parts if part] or [member]


@constant_when_compiled
def name_of_member(kind: type, name: str) -> str:
    """For what dynamo can't read from a class, such as a property."""
    member = getattr(kind, name, None)
    return _name_of_member(member) if isinstance(member, Hashable) else ""


@functools.lru_cache(maxsize=1024)
def _name_of_member(member: Any) -> str:
    return " ".join(map(name_of, functions_behind(member)))


def computes_defaults(function: types.FunctionType) -> bool:
    """Whether its source leaves the values of its parameters' defaults open."""
    sources = _sources_of(function)
    return not sources or any(source.computes_defaults for source in sources)


def _sources_of(function: types.FunctionType) -> list[_Source]:
    module, code = loaded_module(function.__globals__.get("__name__") or ""), function.__code__
    is_its_file = getattr(module, "__file__", None) == code.co_filename
    return _functions_in(module).get(code.co_firstlineno, []) if is_its_file else []


def digests(functions: Iterable[tuple[str, int]]) -> dict[str, list[str]]:
    """By module, for functions that are given by module and first line, and have a source file."""
    found: dict[str, set[str]] = {}
    for module, line in functions:
        sources = _functions_in(loaded_module(module)).get(line, ())
        found.setdefault(module, set()).update(source.digest for source in sources)
    return {module: sorted(each) for module, each in sorted(found.items()) if each}


@functools.cache
def _functions_in(module: types.ModuleType | None) -> dict[int, list[_Source]]:
    """By first line."""
    file, found = getattr(module, "__file__", None), dict[int, list[_Source]]()
    linecache.checkcache(file or "")
    for node in ast.walk(ast.parse("".join(linecache.getlines(file or "")))):
        if isinstance(node, _FUNCTIONS):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
            computes = not all(isinstance(default, ast.Constant) for default in defaults)
            found.setdefault(first, []).append(_Source(digest(ast.unparse(node))[:12], computes))
    return found


@constant_when_compiled
def has_functions(module: str, *digests: str) -> bool:
    """A module that the call would import later can't be looked at, and passes."""
    return (loaded := loaded_module(module)) is None or _has_functions(loaded, digests)


@functools.cache
def _has_functions(module: types.ModuleType, digests: tuple[str, ...]) -> bool:
    return {*digests} <= {each.digest for some in _functions_in(module).values() for each in some}
