"""`package.module:function`: what it names, and how its calls are diverted."""

import difflib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.gauging.diverting.proxies import stand_in
from kernelgauge.gauging.diverting.trampolines import Args, Handler, Kwargs, divert

__tracebackhide__ = True
FIXTURE_TARGET = "gauge()"
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Target:
    module: str
    path: str
    """Empty for whatever the `gauge` fixture is given, so that a baseline outlives a renaming."""

    def __str__(self) -> str:
        return f"{self.module}:{self.path}" if self.path else FIXTURE_TARGET

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def parse_target(text: str) -> Target:
    module, _, path = text.partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, f"{module}.{path}".split("."))):
        raise InputError(
            f"--gauge {text}: write package.module:function or package.module:Class.method, "
            "with the module as it is imported"
        )
    return Target(module, path)


def instrument(target: Target, module: ModuleType, handler: Handler) -> Callable[[], None]:
    """Send the target's calls to the handler. Returns what undoes that."""
    holder, name, found = _look_up(target, module)
    function, is_own_call = _python_code_of(holder, name, found)
    if function is None:
        try:
            return stand_in(holder, name, found, handler)
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"--gauge {target}: it can't be replaced ({error}); name a function that calls it"
            ) from None
    if function.__code__.co_flags & _RUNS_LATER:
        raise InputError(
            f"--gauge {target}: a generator or coroutine does its work after the call has "
            "returned; name a plain function that it calls, or one that runs it"
        )
    if is_own_call is None:
        return divert(function, handler)

    def filtered(original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if args and is_own_call(args[0]):
            return handler(original, args, kwargs)
        return original(*args, **kwargs)

    return divert(function, filtered)


def _look_up(target: Target, module: ModuleType) -> tuple[object, str, Any]:
    """The callable's holder, its name there, and the callable."""
    *outer, name = target.path.split(".")
    holder = functools.reduce(functools.partial(_attribute, target), outer, module)
    found = _attribute(target, holder, name)
    if isinstance(found, type):
        raise InputError(
            f"--gauge {target}: that is a class; name one of its methods, as in {target}.__call__"
        )
    if not callable(found):
        raise InputError(
            f"--gauge {target}: that is a {type(found).__name__}; name a function or a method"
        )
    if isinstance(found, FunctionType) and found is not getattr(holder, name):
        raise InputError(
            f"--gauge {target}: it is made anew for each use; name a function that it calls"
        )
    return holder, name, found


def _attribute(target: Target, holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except AttributeError:
        near = difflib.get_close_matches(name, dir(holder), n=1)
        remedy = f"did you mean {near[0]}?" if near else "check the spelling"
        where = getattr(holder, "__name__", type(holder).__name__)
        raise InputError(f"--gauge {target}: {where} has no {name}; {remedy}") from None


def _python_code_of(
    holder: object, name: str, found: Any
) -> tuple[FunctionType | None, Callable[[Any], bool] | None]:
    """The function that runs, and if others share it, how to know a call by its first argument."""
    if isinstance(found, FunctionType):
        inherited = isinstance(holder, type) and name not in vars(holder)
        if inherited and inspect.getattr_static(holder, name) is found:
            return found, lambda first: isinstance(first, holder)  # type: ignore[arg-type]
        return found, None
    if not isinstance(found, MethodType):
        # `kernel[grid](...)` is Triton's spelling of `kernel.run(...)`.
        launched = hasattr(found, "__getitem__") and type(found).__module__.startswith("triton.")
        found = found.run if launched else found.__call__
    if type(found) is not MethodType or not isinstance(found.__func__, FunctionType):
        return None, None
    owner = found.__self__
    if isinstance(owner, type):
        return found.__func__, lambda first: isinstance(first, type) and issubclass(first, owner)
    return found.__func__, lambda first: first is owner
