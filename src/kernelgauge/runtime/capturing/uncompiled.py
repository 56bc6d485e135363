"""Has a program run eagerly what it would compile, since no call in compiled code can be captured.

Libraries take other branches while they are compiled: transformers then passes a mask to attention.
So within what would be compiled, `torch.compiler.is_compiling()` is true all the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelgauge.torch_internals import seeming_compiled

compiled: list[str] = []
"""The names of what the program has given to `torch.compile`."""


def after_compile(wrap: Callable[[Callable[..., Any], Any], Callable[..., Any]]) -> None:
    """From now on, `wrap` gets each function that `torch.compile` makes, and what it was given."""
    original = torch.compile

    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        made = original(model, **options)  # without a model it calls `torch.compile` again
        if model is None or made is model:
            return made
        compiled.append(getattr(model, "__qualname__", type(model).__qualname__))
        if not isinstance(made, torch.nn.Module):
            return functools.wraps(made)(wrap(made, model))
        made.forward = functools.wraps(made.forward)(wrap(made.forward, model))
        return made

    torch.compile = compile


def run_eagerly() -> None:
    def wrap(function: Callable[..., Any], model: object) -> Callable[..., Any]:
        torch.compiler.set_stance("force_eager")

        def call(*args: Any, **kwargs: Any) -> Any:
            with seeming_compiled():
                return function(*args, **kwargs)

        return call

    after_compile(wrap)
