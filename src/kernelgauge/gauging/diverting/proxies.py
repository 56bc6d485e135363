"""Diverts a callable that has no Python code, by putting a stand-in wherever it is named."""

import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from kernelgauge.gauging.diverting.trampolines import Diversion, Handler
from kernelgauge.gauging.state.object_kinds import has_plain_state

__tracebackhide__ = True


class Proxy:
    """Equal to what it stands for, and of its class as far as `isinstance` can tell."""

    __slots__ = ("__weakref__", "_diversion")
    _diversion: Diversion

    def __init__(self, diversion: Diversion) -> None:
        object.__setattr__(self, "_diversion", diversion)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._diversion.enter(args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        diversion = object.__getattribute__(self, "_diversion")
        if name == "_diversion":
            return diversion
        if name in ("__call__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        if name == "__wrapped__":  # which leads `inspect` to the signature
            return getattr(diversion.original, name, diversion.original)
        return getattr(diversion.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._diversion.original, name, value)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._diversion.original), "__get__")
        return MethodType(self, instance) if binds else self

    def __eq__(self, other: object) -> bool:
        return other is self or self._diversion.original == other

    def __hash__(self) -> int:
        return hash(self._diversion.original)

    def __repr__(self) -> str:
        return repr(self._diversion.original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._diversion.original.__reduce_ex__(protocol)


def stood_for(thing: Any) -> Any:
    return stood_for(thing._diversion.original) if type(thing) is Proxy else thing


def stand_in(holder: object, name: str, original: Any, handler: Handler) -> Callable[[], None]:
    """Replace `holder.name` and its aliases so far. Returns what ends the diversion."""
    diversion = Diversion(object, handler)  # gets the original once its aliases are replaced
    proxy = Proxy(diversion)
    held = getattr(holder, "__dict__", {}).get(name)
    setattr(holder, name, staticmethod(proxy) if isinstance(held, staticmethod) else proxy)
    _rebind(original, proxy)
    diversion.original = original
    return functools.partial(setattr, diversion, "handler", lambda call, a, k: call(*a, **k))


def _rebind(old: Any, new: Any) -> None:
    address = id(old)  # a closure over `old` would be among its referrers, and be rebound halfway

    def replacing(values: Iterable[Any]) -> list[Any]:
        return [new if id(value) == address else value for value in values]

    def names_in(mapping: Mapping[Any, Any]) -> list[Any]:
        return [name for name, value in mapping.items() if id(value) == address]

    referrers = gc.get_referrers(old)
    for owner in gc.get_referrers(*(each for each in referrers if type(each) in (dict, tuple))):
        if isinstance(owner, type):  # a class must hear of changes to its dictionary
            with suppress(TypeError):  # a built-in class
                for name in names_in(vars(owner)):
                    setattr(owner, name, new)
        elif type(owner) is FunctionType and owner.__defaults__:
            owner.__defaults__ = tuple(replacing(owner.__defaults__))
    for each in referrers:
        if type(each) is dict:
            each.update(dict.fromkeys(names_in(each), new))
        elif type(each) is list:
            each[:] = replacing(each)
        elif type(each) is CellType:
            each.cell_contents = new
        elif type(each) is functools.partial and each.func is old:
            each.__setstate__((new, each.args, each.keywords, vars(each)))  # type: ignore[attr-defined]
        elif has_plain_state(each) and hasattr(each, "__dict__"):
            vars(each).update(dict.fromkeys(names_in(vars(each)), new))
