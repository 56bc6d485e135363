"""Names of classes and functions, as `MODULE:NAME`, that mean the same in another process."""

import functools
import sys
from pathlib import Path
from typing import Any

from kernelgauge.torch_internals import constant_when_compiled

_MAIN = ("__main__", "__mp_main__")
_FRAMEWORKS = {"torch", "kernelgauge", "sympy", "mpmath", "numpy", *sys.stdlib_module_names}


@constant_when_compiled
def main_key() -> str:
    """Where `sys.modules` has the program's main module, which a spawned child runs again."""
    is_spawned = getattr(sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__"
    return "__mp_main__" if is_spawned else "__main__"


@constant_when_compiled
def module_name(name: str) -> str:
    """The program's main module goes by the name under which it would be imported."""
    if name not in _MAIN:
        return name
    main = vars(sys.modules[main_key()])
    return str(main["__spec__"].name) if main.get("__spec__") else _stem(main.get("__file__"))


@functools.cache
def _stem(file: str | None) -> str:
    return Path(file).stem if file else "__main__"


def loaded_module(name: str) -> Any:
    """None if it has not been imported."""
    if "." in name and name in sys.modules:  # the usual case, and much quicker
        return sys.modules[name]
    return sys.modules.get(main_key() if module_name("__main__") == name else name)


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


def is_framework(module: str | None) -> bool:
    """Whether it is one of those that models are written with, and so no part of a model."""
    return (module or "torch").partition(".")[0] in _FRAMEWORKS


def is_own(module: str | None) -> bool:
    """Whether it is the program's, and not an installed package's."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return not is_framework(module) and "-packages" not in file
