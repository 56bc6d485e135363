"""A call that is about to be made, and its arguments by name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from kernelgauge.gauging.diverting.targets import Target
from kernelgauge.gauging.diverting.trampolines import Args, Kwargs


@dataclass(frozen=True)
class Invocation:
    target: Target
    function: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    def named_arguments(self) -> tuple[dict[str, Any], set[str]]:
        """The arguments by name, and which of them have their default."""
        arguments, defaulted = _named(self.function, self.args, self.kwargs)
        return (arguments if self.target.path else _bound_to(self.function) | arguments), defaulted


def _named(function: Any, args: Args, kwargs: Kwargs) -> tuple[dict[str, Any], set[str]]:
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # it has no signature, or refuses these arguments
        return {f"args[{index}]": value for index, value in enumerate(args)} | kwargs, set()
    defaulted = {name for name in bound if bound[name] is signature.parameters[name].default}
    return dict(bound), defaulted


def _bound_to(function: Any) -> dict[str, Any]:
    """What a closure, a partial, a method or a callable object brings along to its call."""
    if isinstance(function, functools.partial):
        return _bound_to(function.func) | {"bound": (function.args, function.keywords)}
    if isinstance(function, FunctionType):
        return dict(inspect.getclosurevars(function).nonlocals)
    return {"self": getattr(function, "__self__", function)}
