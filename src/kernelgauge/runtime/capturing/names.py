"""Names of classes and functions, as `MODULE:NAME`, that mean the same in another process."""

import contextlib
import functools
import inspect
import sys
import types
from pathlib import Path
from typing import Any

from kernelgauge.torch_internals import constant_when_compiled

_MAIN = ("__main__", "__mp_main__")
_LITERALS = (type(None), bool, int, float, str)


@constant_when_compiled
def module_name(name: str) -> str:
    """The program's main module goes by the name under which it would be imported."""
    if name not in _MAIN:
        return name
    main = vars(sys.modules["__main__"])
    return str(main["__spec__"].name) if main.get("__spec__") else _stem(main.get("__file__"))


@functools.cache
def _stem(file: str | None) -> str:
    return Path(file).stem if file else "__main__"


def loaded_module(name: str) -> Any:
    """None if it has not been imported."""
    if "." in name and name in sys.modules:  # the usual case, and much quicker
        return sys.modules[name]
    return sys.modules.get("__main__" if module_name("__main__") == name else name)


def member(owner: Any, dotted: str) -> Any:
    """None if it has none of this name."""
    for part in dotted.split("."):
        owner = getattr(owner, part, None)
    return owner


def loaded(name: str) -> Any:
    """The class or function that has this name, or None."""
    module, _, dotted = name.partition(":")
    return member(loaded_module(module), dotted)


def plain_name(value: Any) -> str:
    module = module_name(getattr(value, "__module__", None) or "")
    return f"{module}:{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"


@constant_when_compiled
def name_of(value: Any) -> str:
    """It tells apart the lambdas, closures and local modules that share a plain name."""
    try:
        return _name_of(value)
    except TypeError:  # it has no hash, so it is neither a class nor a function
        return ""


@functools.lru_cache(maxsize=4096)
def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"{_name_of(value.func)}{_literals([*value.args, *value.keywords.items()])}"
    name = plain_name(value)
    function = inspect.unwrap(getattr(value, "forward", value)) if "<" in name else None
    if not isinstance(function, types.FunctionType):
        return name
    held = [
        *(function.__defaults__ or ()),
        *function.__code__.co_consts,
        *function.__code__.co_names,
    ]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return f"{name}{_literals(held)}"


def _literals(values: Any) -> list[Any]:
    return [
        _literals(v) if isinstance(v, tuple) else v if isinstance(v, _LITERALS) else plain_name(v)
        for v in values
        if isinstance(v, (*_LITERALS, tuple)) or callable(v)
    ]
