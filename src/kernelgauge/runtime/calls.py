"""`apply`, and the switch that sends its calls to the active runtime. No torch."""

import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from kernelgauge.errors import UnavailableError

if TYPE_CHECKING:
    from kernelgauge.runtime.session import Session

P = ParamSpec("P")
R = TypeVar("R")
Args = tuple[Any, ...]
Route = Callable[[Args], Any]
"""Takes a call's arguments in the definition's order, and returns the result or MISS."""


class _Miss:
    """No kernel ran, and nothing was touched."""


MISS = _Miss()


class Routes(dict[Hashable, Route]):
    """By a definition's name, or by an adapter's operator. Each is made on first use."""

    def __init__(self, make: Callable[[Any], Route]) -> None:
        super().__init__()
        self._make = make

    def __missing__(self, key: Hashable) -> Route:
        return self.setdefault(key, self._make(key))


class Switch:
    """Every call reads this, so it holds the active runtime's parts ready for use."""

    def __init__(self) -> None:
        self.off = False
        self.unread = True
        """The environment has not been looked at yet."""
        self.session: Session | None = None
        self.routes = Routes(lambda key: lambda args: MISS)
        self.name = ""
        """Differs between runtimes, so that torch.compile keeps their code apart."""
        self.is_compiling: Callable[[], bool] = lambda: True
        """Until a runtime starts, this sends each call the long way, by the environment."""
        self.in_compiled_code: Callable[[Hashable, Args], Any] = lambda key, args: MISS


class _Thread(threading.local):
    busy = False
    """This thread is within an adapter, a warm-up or the tracer; its calls are not the model's."""


switch = Switch()
thread = _Thread()
switching = threading.RLock()


def unoffered(function: Callable[..., R], *args: Any) -> R:
    """Call it, and have the adapters leave its library calls alone."""
    was_busy, thread.busy = thread.busy, True
    try:
        return function(*args)
    finally:
        thread.busy = was_busy


def constant_when_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def read_environment() -> None:
    """Start what FIB_ENABLE_APPLY or FIB_ENABLE_TRACING asks for, once."""
    with switching:
        if not switch.unread or thread.busy:
            return
        thread.busy = True
        try:
            for variable in ("FIB_ENABLE_APPLY", "FIB_ENABLE_TRACING"):
                if os.environ.get(variable) == "1":
                    import_module("kernelgauge.runtime.enabling").from_environment(variable)
        finally:
            thread.busy, switch.unread = False, False
            switch.off = switch.session is None


def dispatch(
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
    return switch.session.keywords_in_order(name, *call) if switch.session else None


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
    result = MISS if switch.off else dispatch(def_name_or_resolver, args, kwargs)
    if result is not MISS:
        return result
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
                result = dispatch(resolver, args, kwargs, parameters)
            else:  # what `dispatch` would come to, a call sooner
                result = switch.routes[resolver if is_named else resolver(*args)](args)  # type: ignore[operator]
            if result is not MISS:
                return result
        return fallback(*args, **kwargs) if kwargs else fallback(*args)

    return routed
