"""Diverts a Python function by replacing its code, which reaches every alias that it has."""

import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[Callable[..., Any], Args, Kwargs], Any]
"""Gets the undiverted function and its arguments, and answers in its place."""

__tracebackhide__ = True
_numbers = itertools.count()
_diverted: dict[FunctionType, tuple[FunctionType, CodeType]] = {}
"""For each undiverted copy, the function and its trampoline."""
_FRAMES_PER_CALL = 6
_deepened = threading.Lock()


class Diversion:
    def __init__(self, original: Callable[..., Any], handler: Handler) -> None:
        self.original, self.handler = original, handler

    def enter(self, args: Args, kwargs: Kwargs) -> Any:
        # torch.compile reads this code, and must find nothing in it but the function.
        if sys.modules.get("torch") is not None and _is_compiling():
            return self.original(*args, **kwargs)
        return self.handler(self.original, args, kwargs)


def _is_compiling() -> bool:
    import torch

    return hasattr(torch, "compiler") and torch.compiler.is_compiling()


def divert(function: FunctionType, handler: Handler) -> Callable[[], None]:
    """Send the function's calls to the handler. Returns what undoes that."""
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__qualname__ = function.__kwdefaults__, function.__qualname__
    original.__dict__ = function.__dict__
    name = f"__kernelgauge_{next(_numbers)}__"
    function.__globals__[name] = Diversion(original, handler)
    function.__code__ = _trampoline(code, name)
    _diverted[original] = function, function.__code__

    def undo() -> None:
        function.__code__ = code
        function.__globals__.pop(name, None)
        del _diverted[original]

    return undo


@contextmanager
def undiverted(only: object = None) -> Iterator[bool]:
    """So that a function's time has no part of ours in it. Yields whether any was diverted."""
    with ExitStack() as stack:
        found = False
        for original, (function, trampoline) in reversed(list(_diverted.items())):
            if (only is None or only is original) and function.__code__ is trampoline:
                stack.callback(setattr, function, "__code__", trampoline)
                function.__code__, found = original.__code__, True
        yield found


@contextmanager
def recursing(original: object, is_alone: bool) -> Iterator[None]:
    """Lets a recursion go as deep as without us. Undiverting would hide other threads' calls."""
    with ExitStack() as stack:
        is_direct = is_alone and stack.enter_context(undiverted(original))
        if not is_direct and _deepened.acquire(blocking=False):
            stack.callback(_deepened.release)
            stack.callback(sys.setrecursionlimit, limit := sys.getrecursionlimit())
            sys.setrecursionlimit(min(limit * _FRAMES_PER_CALL, 2**31 - 1))
        yield


def _trampoline(code: CodeType, diversion: str) -> CodeType:
    """Code with the same parameters, free variables and place, so that `inspect` sees no change."""
    names = iter(code.co_varnames)
    positional = list(itertools.islice(names, code.co_argcount))
    keywords = list(itertools.islice(names, code.co_kwonlyargcount))
    star = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    args = "".join(f"{name}, " for name in positional + star)
    kwargs = ", ".join([f"{name!r}: {name}" for name in keywords] + stars)
    free = ", ".join(code.co_freevars)
    body = f"nonlocal {free}; " if free else ""
    body += f"__tracebackhide__ = True; return {diversion}.enter(({args}), {{{kwargs}}})"
    source = f"def outer({free}):\n def inner({', '.join(parameters)}): {body}"
    made = _inner(_inner(compile(source, code.co_filename, "exec", dont_inherit=True)))
    made = made.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno)
    if sys.version_info >= (3, 11):
        made = made.replace(co_qualname=code.co_qualname)
    return made


def _inner(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
