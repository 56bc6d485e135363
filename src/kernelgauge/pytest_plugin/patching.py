"""Patches a target, `package.module:function`, so that its calls reach a handler under any alias.

A Python function gets a trampoline for its code, which all its aliases share. Any other callable
is replaced by a proxy wherever the garbage collector finds a reference to it.
"""

import difflib
import functools
import gc
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.pytest_plugin.objects import has_plain_state

__tracebackhide__ = True
FIXTURE_TARGET = "gauge()"
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Callable[..., Any], Args, Kwargs], Any]
"""Gets the unpatched function and its arguments, and answers in its place."""

_numbers = itertools.count()
_patched: dict[FunctionType, tuple[FunctionType, CodeType]] = {}
"""For each unpatched copy, the function and its trampoline."""
_FRAMES_PER_CALL = 6
_deepened = threading.Lock()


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
    names = f"{module}.{path}".replace("*", "_").split(".")
    if module.endswith(".py") or not all(map(str.isidentifier, names)):
        raise InputError(
            f"--gauge {text}: write package.module:function or package.module:Class.method, "
            "with the module as it is imported"
        )
    if "*" in module.partition(".")[0]:
        raise InputError(f"--gauge {text}: the * would match any library; name the top package")
    return Target(module, path)


def instrument(target: Target, module: ModuleType, handler: Handler) -> Callable[[], None]:
    """Send the target's calls to the handler. Returns what undoes that."""
    holder, name, found = _look_up(target, module)
    function, is_target_call = _python_code_of(holder, name, found)
    if function is None:
        try:
            return _patch_with_proxy(holder, name, found, handler)
        except (TypeError, AttributeError) as error:
            raise InputError(
                f"--gauge {target}: it can't be replaced ({error}); name a function that calls it"
            ) from None
    if function.__code__.co_flags & _RUNS_LATER:
        raise InputError(
            f"--gauge {target}: a generator or coroutine does its work after the call has "
            "returned; name a plain function that it calls, or one that runs it"
        )
    if is_target_call is None:
        return _patch_function(function, handler)

    def filtered(original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if args and is_target_call(args[0]):
            return handler(original, args, kwargs)
        return original(*args, **kwargs)

    return _patch_function(function, filtered)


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


class Patch:
    def __init__(self, original: Callable[..., Any], handler: Handler) -> None:
        self.original, self.handler = original, handler

    def enter(self, args: Args, kwargs: Kwargs) -> Any:
        # torch.compile traces this code, and would break its graph at the handler.
        if sys.modules.get("torch") is not None and _is_compiling():
            return self.original(*args, **kwargs)
        return self.handler(self.original, args, kwargs)


def _is_compiling() -> bool:
    import torch

    return hasattr(torch, "compiler") and torch.compiler.is_compiling()


def _patch_function(function: FunctionType, handler: Handler) -> Callable[[], None]:
    """Send the function's calls to the handler. Returns what undoes that."""
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__qualname__ = function.__kwdefaults__, function.__qualname__
    original.__dict__ = function.__dict__
    name = f"__kernelgauge_{next(_numbers)}__"
    function.__globals__[name] = Patch(original, handler)
    function.__code__ = _trampoline(code, name)
    _patched[original] = function, function.__code__

    def undo() -> None:
        function.__code__ = code
        function.__globals__.pop(name, None)
        del _patched[original]

    return undo


@contextmanager
def unpatched(only: object = None) -> Iterator[bool]:
    """Removes the trampolines, whose cost would be timed too. Yields whether there were any."""
    with ExitStack() as stack:
        found = False
        for original, (function, trampoline) in reversed(list(_patched.items())):
            if (only is None or only is original) and function.__code__ is trampoline:
                stack.callback(setattr, function, "__code__", trampoline)
                function.__code__, found = original.__code__, True
        yield found


@contextmanager
def recursing(original: object, is_alone: bool) -> Iterator[None]:
    """Keeps our frames from causing a RecursionError. Unpatching would hide other threads."""
    with ExitStack() as stack:
        is_direct = is_alone and stack.enter_context(unpatched(original))
        if not is_direct and _deepened.acquire(blocking=False):
            stack.callback(_deepened.release)
            stack.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
            sys.setrecursionlimit(min(limit * _FRAMES_PER_CALL, 2**31 - 1))
        yield


def _trampoline(code: CodeType, patch: str) -> CodeType:
    """Code with the same parameters, free variables and place, so that `inspect` sees no change."""
    names = iter(code.co_varnames)
    positional = list(itertools.islice(names, code.co_argcount))
    keywords = list(itertools.islice(names, code.co_kwonlyargcount))
    star = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *star, *keywords, *stars]
    if keywords and not star:
        parameters.insert(len(positional), "*")
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    args = "".join(f"{name}, " for name in positional + star)
    kwargs = ", ".join([f"{name!r}: {name}" for name in keywords] + stars)
    free = ", ".join(code.co_freevars)
    body = f"nonlocal {free}; " if free else ""
    body += f"__tracebackhide__ = True; return {patch}.enter(({args}), {{{kwargs}}})"
    source = f"def outer({free}):\n def inner({', '.join(parameters)}): {body}"
    made = _inner(_inner(compile(source, code.co_filename, "exec", dont_inherit=True)))
    made = made.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno)
    if sys.version_info >= (3, 11):
        made = made.replace(co_qualname=code.co_qualname)
    return made


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


class Proxy:
    """Compares equal to the original, and passes `isinstance` checks for its class."""

    __slots__ = ("__weakref__", "_patch")
    _patch: Patch

    def __init__(self, patch: Patch) -> None:
        object.__setattr__(self, "_patch", patch)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._patch.enter(args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        patch = object.__getattribute__(self, "_patch")
        if name == "_patch":
            return patch
        if name in ("__call__", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        if name == "__wrapped__":  # which leads `inspect` to the signature
            return getattr(patch.original, name, patch.original)
        return getattr(patch.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._patch.original, name, value)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self._patch.original), "__get__")
        return MethodType(self, instance) if binds else self

    def __eq__(self, other: object) -> bool:
        return other is self or self._patch.original == other

    def __hash__(self) -> int:
        return hash(self._patch.original)

    def __repr__(self) -> str:
        return repr(self._patch.original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._patch.original.__reduce_ex__(protocol)


def unwrap_proxy(thing: Any) -> Any:
    return unwrap_proxy(thing._patch.original) if type(thing) is Proxy else thing


def _patch_with_proxy(
    holder: object, name: str, original: Any, handler: Handler
) -> Callable[[], None]:
    """Replace `holder.name` and its aliases so far. Returns what turns the proxy off."""
    patch = Patch(object, handler)  # gets the original once its aliases are replaced
    proxy = Proxy(patch)
    held = getattr(holder, "__dict__", {}).get(name)
    setattr(holder, name, staticmethod(proxy) if isinstance(held, staticmethod) else proxy)
    _rebind(original, proxy)
    patch.original = original
    return functools.partial(setattr, patch, "handler", lambda call, a, k: call(*a, **k))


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
