"""Has a program run eagerly what it would compile, since no call in compiled code can be captured.

Libraries take other branches while they are compiled: transformers then passes a mask to attention.
So within what would be compiled, `torch.compiler` gives the answers that it would give to dynamo.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelgauge.torch_internals import compile_every_shape, seeming_compiled

backends: list[Any] = []
"""That of each call of `torch.compile` in the program."""
_plain_compile = torch.compile


def after_compile(wrap: Callable[[Callable[..., Any], Any], Callable[..., Any]]) -> None:
    """From now on, `wrap` gets each function that `torch.compile` makes, and what it was given."""
    original = torch.compile

    @functools.wraps(original)
    def compile(model: Any = None, **options: Any) -> Any:
        made = original(model, **options)  # without a model it calls `torch.compile` again
        if model is None or made is model:
            return made
        backends.append(options.get("backend") or "inductor")
        if not isinstance(made, torch.nn.Module):
            return functools.wraps(made)(wrap(made, model))
        made.forward = functools.wraps(made.forward)(wrap(made.forward, model))
        return made

    torch.compile = compile


def before_compile(action: Callable[[], None]) -> None:
    """From now on, each call of `torch.compile` begins with this."""
    original = torch.compile

    @functools.wraps(original)
    def compile(*args: Any, **options: Any) -> Any:
        action()
        return original(*args, **options)

    torch.compile = compile


@functools.cache
def _dynamo_claims_to_export() -> bool:
    """What `is_exporting()` gives under `torch.compile`: True in torch 2.11, False in 2.13."""
    with torch.compiler.set_stance("default"):
        asking = _plain_compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")
        return bool(asking(torch.zeros((), device="cpu")))


def run_eagerly() -> None:
    def wrap(function: Callable[..., Any], model: object) -> Callable[..., Any]:
        torch.compiler.set_stance("force_eager")

        def call(*args: Any, **kwargs: Any) -> Any:
            with seeming_compiled(exported=_dynamo_claims_to_export()):
                return function(*args, **kwargs)

        return call

    after_compile(wrap)


@contextlib.contextmanager
def compiled_anyway(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """The function as `torch.compile` makes it for fixed sizes, in a program that runs eagerly."""
    compile_every_shape()
    with torch.compiler.set_stance("default"), seeming_compiled(False):
        yield _plain_compile(function, dynamic=False, backend=backends[-1])
