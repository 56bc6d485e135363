"""Finds a program's steps: its calls of an outermost module, of compiled code, or of a CUDA graph
that holds such a call. Within a step nothing is wrapped, so it runs and compiles as it always does.
"""

import functools
import random
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
import torch

from kernelgauge.runtime.capturing.targets import wrap_target
from kernelgauge.runtime.capturing.uncompiled import after_compile
from kernelgauge.runtime.switch import thread
from kernelgauge.torch_internals import (
    compiled_module,
    is_capturing,
    is_in_backward,
    is_in_functorch,
    module_call,
    set_module_call,
)

_MARK = "_kernelgauge_step"


class Step(NamedTuple):
    name: str
    run: Callable[[], Any]
    """Makes the call, and returns its outputs."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_compiled: bool = False
    replayed: tuple["Step", ...] = ()
    """The steps that a graph holds."""


def seed() -> None:
    """Or a program that draws its weights or inputs would have other outputs in each run."""
    for reseed in (random.seed, numpy.random.seed, torch.manual_seed):
        reseed(0)


class StepWatch:
    """Only the thread that makes the first step is watched."""

    def __init__(self, on_step: Callable[[Step], Any], target: str | None, is_eager: bool) -> None:
        """`on_step` runs each step. With a `target`, only its calls are steps. In a program that
        `is_eager`, what would be compiled is no step, but the modules that it calls are.
        """
        self._on_step, self._target = on_step, target
        self._thread: int | None = None
        self._is_within = False
        self._captured: list[tuple[Step, Any]] = []
        self._plain_call = self._outer_call = module_call()
        if target:
            wrap_target(target, lambda function: self._wrapped(function, target))
        else:
            self._outer_call = self._wrapped(self._plain_call, None)
            set_module_call(self._outer_call)
        self._is_eager = is_eager
        if not is_eager:
            after_compile(self._compiled)
        self._watch_graphs()

    def _compiled(self, function: Callable[..., Any], model: Any) -> Callable[..., Any]:
        owner = getattr(model, "__self__", model)
        inner = [model, owner.forward] if isinstance(owner, torch.nn.Module) else [model]
        if self._target and not any(getattr(each, _MARK, False) for each in inner):
            return function
        name = getattr(owner, "__name__", type(owner).__name__)
        return self._wrapped(function, self._target or name, is_compiled=True)

    def _wrapped(
        self, function: Callable[..., Any], name: str | None, is_compiled: bool = False
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._is_step():
                return function(*args, **kwargs)
            run = functools.partial(function, *args, **kwargs)
            if name:
                return self._run(Step(name, run, args, kwargs, is_compiled))
            if (inner := compiled_module(args[0])) is not None and self._is_eager:
                return run()
            kind = type(args[0] if inner is None else inner).__name__
            compiles = inner is not None or hasattr(vars(args[0]).get("forward"), _MARK)
            return self._run(Step(kind, run, args, kwargs, compiles))

        vars(step)[_MARK] = True
        return step

    def _is_step(self) -> bool:
        if self._is_within or thread.busy or is_in_backward() or is_in_functorch():
            return False
        self._thread = self._thread or threading.get_ident()
        return self._thread == threading.get_ident()

    def _run(self, step: Step) -> Any:
        self._is_within = True
        set_module_call(self._plain_call)
        try:
            if not is_capturing():
                return self._on_step(step)
            self._captured.append((step, result := step.run()))
            return result
        finally:
            set_module_call(self._outer_call)
            self._is_within = False

    def _watch_graphs(self) -> None:
        """A replay writes its outputs where the captured call has returned them."""
        kind: Any = torch.cuda.CUDAGraph
        plain_end, plain_replay = kind.capture_end, kind.replay

        def capture_end(graph: Any) -> None:
            plain_end(graph)
            vars(graph)[_MARK], self._captured = self._captured, []

        def replay(graph: Any) -> None:
            held = vars(graph).get(_MARK)
            if not (held and self._is_step()):
                plain_replay(graph)
                return

            def run() -> Any:
                plain_replay(graph)
                return [result for _, result in held]

            steps = tuple(step for step, _ in held)
            self._run(steps[0]._replace(name=f"graph of {steps[0].name}", run=run, replayed=steps))

        kind.capture_end, kind.replay = capture_end, replay
