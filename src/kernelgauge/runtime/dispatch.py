"""`apply`: sends a call to the active runtime, and else to its fallback. It imports no torch."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

from kernelgauge.errors import UnavailableError
from kernelgauge.runtime.switch import MISS, Args, switch, switching, thread
from kernelgauge.torch_internals import constant_when_compiled, is_within_dynamo

P = ParamSpec("P")
R = TypeVar("R")


@constant_when_compiled
def read_environment() -> None:
    """Start what FIB_ENABLE_APPLY or FIB_ENABLE_TRACING asks for, once."""
    if switch.stays_unread:
        return
    with switching:
        if not switch.unread or thread.busy:
            return
        thread.busy = True
        try:
            for variable in ("FIB_ENABLE_APPLY", "FIB_ENABLE_TRACING"):
                if os.environ.get(variable) == "1":
                    from kernelgauge.runtime.autostart import start_for  # imports torch

                    start_for(variable)
        finally:
            thread.busy = False
            if is_within_dynamo():
                switch.unread = switch.stays_unread = True
            elif switch.unread:  # no runtime has started
                switch.unread, switch.off = False, True


def _dispatch(
    resolver: str | Callable[..., str],
    args: Args,
    kwargs: Mapping[str, Any],
    parameters: tuple[str, ...] = (),
) -> Any:
    """The kernel's result, or MISS. `parameters` are the fallback's names for its arguments."""
    if switch.unread:
        read_environment()
    if switch.off:
        return MISS
    name = resolver if isinstance(resolver, str) else resolver(*args, **kwargs)
    if kwargs:
        given = tuple(key for key, value in kwargs.items() if value is not None)
        read = () if isinstance(resolver, str) else given
        settings = tuple(key for key in read if not hasattr(kwargs[key], "data_ptr"))
        keys = _keywords_in_order(name, len(args), tuple(kwargs), given, settings, parameters)
        if isinstance(keys, str):
            raise TypeError(f'"{name}" got "{keys}" twice; pass it by position or by keyword')
        if keys is None:
            return MISS
        args = (*args, *[kwargs[key] for key in keys])
    if switch.is_compiling():
        return switch.in_compiled_code(name, args)
    return switch.routes[name](args)


@constant_when_compiled
def _keywords_in_order(name: str, *call: Any) -> tuple[str, ...] | str | None:
    return switch.keywords_in_order(name, *call)


@overload
def apply(
    def_name_or_resolver: str | Callable[..., str],
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


@overload
def apply(
    def_name_or_resolver: str | Callable[..., str],
    args: Args | None = None,
    kwargs: Mapping[str, Any] | None = None,
    fallback: Callable[..., Any] | None = None,
    *,
    runtime_kwargs: Mapping[str, Any] | None = None,
) -> Any: ...


def apply(
    def_name_or_resolver: str | Callable[..., str],
    args: Args | None = None,
    kwargs: Mapping[str, Any] | None = None,
    fallback: Callable[..., Any] | None = None,
    *,
    runtime_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Run the winning kernel for these arguments, else the fallback.

    Without `args` and `kwargs` it is a decorator, and the decorated function is the fallback.
    """
    kwargs = runtime_kwargs if kwargs is None else kwargs
    if args is None and kwargs is None:
        return functools.partial(_decorate, def_name_or_resolver)
    args, kwargs = tuple(args or ()), kwargs or {}
    result = MISS if switch.off else _dispatch(def_name_or_resolver, args, kwargs)
    if result is not MISS:
        return result
    if switch.on_fallback:
        switch.on_fallback(def_name_or_resolver, fallback, args, kwargs)
    if fallback is None:
        state = "apply is not enabled" if switch.off else "no kernel fits this call"
        raise UnavailableError(f"{state}, and it has no fallback; pass one")
    return fallback(*args, **kwargs)


def _decorate(resolver: str | Callable[..., str], fallback: Callable[..., Any]) -> Any:
    if not callable(fallback):
        raise TypeError('apply needs a definition\'s name; write @apply("name")')
    try:
        listed = inspect.signature(fallback).parameters.values()
        parameters = tuple(p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD)
    except (TypeError, ValueError):  # a builtin
        parameters = ()
    is_named = isinstance(resolver, str)

    @functools.wraps(fallback)
    def routed(*args: Any, **kwargs: Any) -> Any:
        if not switch.off:
            if kwargs or switch.is_compiling():
                result = _dispatch(resolver, args, kwargs, parameters)
            else:  # `_dispatch`, inlined to save a Python call on each hit
                result = switch.routes[resolver if is_named else resolver(*args)](args)  # type: ignore[operator]
            if result is not MISS:
                return result
            if switch.on_fallback:
                switch.on_fallback(resolver, fallback, args, kwargs)
        return fallback(*args, **kwargs) if kwargs else fallback(*args)

    return routed
