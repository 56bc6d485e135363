"""Names of classes and functions, as `MODULE:NAME`, that mean the same in another process."""

import functools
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


@constant_when_compiled
def name_of(value: Any) -> str:
    """It tells apart two lambdas of one place, and two closures of one function."""
    try:
        return _name_of(value)
    except TypeError:  # it has no hash, so it is neither a class nor a function
        return ""


@functools.lru_cache(maxsize=4096)
def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"{_name_of(value.func)}{_literals([*value.args, *value.keywords.items()])}"
    module = module_name(getattr(value, "__module__", None) or "")
    name = f"{module}:{getattr(value, '__qualname__', getattr(value, '__name__', ''))}"
    if not (isinstance(value, types.FunctionType) and "<" in name):
        return name
    code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
    return (
        f"{name}{_literals([*cells, *(value.__defaults__ or ()), *code.co_consts, *code.co_names])}"
    )


def _literals(values: Any) -> list[Any]:
    return [
        _literals(value) if isinstance(value, tuple) else value
        for value in values
        if isinstance(value, (*_LITERALS, tuple))
    ]
