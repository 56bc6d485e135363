"""Splits each kind of step by module, on a copy of its first call, and captures the small ones."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from kernelgauge.building.tracebacks import describe
from kernelgauge.limits.counting import count
from kernelgauge.limits.operator_call import Uncountable
from kernelgauge.runtime.capturing.capture import Capture, capture
from kernelgauge.runtime.capturing.names import plain_name
from kernelgauge.runtime.capturing.objects import (
    Shadow,
    Uncapturable,
    arguments_of,
    call_with,
    tensors_in,
)
from kernelgauge.runtime.capturing.replay import reference_of
from kernelgauge.runtime.capturing.uncompiled import compiled_anyway
from kernelgauge.runtime.measuring.log import Call, Log, Profile, Work
from kernelgauge.runtime.measuring.ranking import Tree
from kernelgauge.runtime.measuring.steps import Step
from kernelgauge.torch_internals import module_call, profiler_range, set_module_call

_MOST_KINDS = 16
_REPEATS = 3
_RANGE = "kernelgauge:"
_WORTH_COMPILING = 0.01
"""Of a step's time. Each region takes seconds to compile."""
_FLUSHED_BYTES = 1 << 27


class Profiler:
    def __init__(self, log: Log) -> None:
        self._log = log

    def note(self, kind: str, step: Step) -> None:
        """A compiled step is only counted: its modules can't be seen."""
        profiles = self._log.profiles
        is_module = bool(step.args) and isinstance(step.args[0], torch.nn.Module)
        if step.is_compiled or not is_module:
            return
        if kind not in profiles:
            profiles[kind] = Profile(is_compiled=torch.compiler.is_compiling())
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            try:
                with torch.random.fork_rng(gpus), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    if len(profiles) <= _MOST_KINDS:
                        profiles[kind].calls = _profile(step, profiles[kind].is_compiled)
            except Exception as error:  # noqa: BLE001 - raised by the model's code
                self._log.problems.append(f"{kind} can't run on a copy: {describe(error)}")
        profiles[kind].count += 1


def _profile(step: Step, is_compiled: bool) -> list[Call]:
    arguments = arguments_of(step.args, step.kwargs)
    on_gpu = any(tensor.is_cuda for _, tensor in tensors_in(arguments))
    calls: list[Call] = []
    stack: list[int | None] = [None]

    @contextlib.contextmanager
    def listing(index: int, given: dict[Any, Any]) -> Iterator[None]:
        calls.append(Call(target=plain_name(type(given[0])), size=_size(given), parent=stack[-1]))
        stack.append(index)
        try:
            yield
        finally:
            stack.pop()

    _run(_copied(arguments), listing)
    trials = []
    for _ in range(_REPEATS):
        copy = _copied(arguments)
        trials.append(_times(functools.partial(_run, copy, _in_range), on_gpu))
    for index, call in enumerate(calls):  # other processes can only add time
        call.own_ms = min(trial.get(index, 0) for trial in trials)
    _capture_small_ones(calls, arguments, on_gpu, is_compiled)
    return calls


def _copied(arguments: dict[Any, Any]) -> dict[Any, Any]:
    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, torch.nn.Parameter) else tensor.clone()

    return Shadow(arguments, copy).arguments


def _run(arguments: dict[Any, Any], around: Callable[[int, dict[Any, Any]], Any]) -> None:
    """`around` gives a context for each call of a module, from its number and its arguments."""
    plain, made = module_call(), [0]

    def call(*args: Any, **kwargs: Any) -> Any:
        made[0] += 1
        set_module_call(plain)  # what `around` itself calls is no part of the step
        context = around(made[0] - 1, arguments_of(args, kwargs))
        set_module_call(call)
        with context:
            return plain(*args, **kwargs)

    try:
        call_with(call, arguments)
    finally:
        set_module_call(plain)


def _in_range(index: int, given: object = None) -> Any:
    return profiler_range(f"{_RANGE}{index}")


def _size(given: dict[Any, Any]) -> str:
    """The first tensor's shape and dtype, and the shape of the module's largest weight."""
    tensors = [value for value in given.values() if torch.is_tensor(value)][:1]
    words = [
        f"{'nested' if t.is_nested else [*t.shape]} {str(t.dtype).removeprefix('torch.')}"
        for t in tensors
    ]
    if (weight := max(given[0].parameters(), key=torch.Tensor.numel, default=None)) is not None:
        words.append(f"weight {[*weight.shape]}")
    return ", ".join(words)


def _times(run: Callable[[], object], on_gpu: bool) -> dict[int, float]:
    """For each range, the device's time in the operators that no range within it has."""
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    events: Any = profiler.events()
    return {
        int(event.name.removeprefix(_RANGE)): _own_us(event, on_gpu) / 1e3
        for event in events
        if event.name.startswith(_RANGE) and event.device_type.name == "CPU"
    }


def _own_us(event: Any, on_gpu: bool) -> float:
    inner = [child for child in event.cpu_children if not child.name.startswith(_RANGE)]
    if on_gpu:
        launched = sum(kernel.duration for kernel in event.kernels)
        return float(launched + sum(_own_us(child, on_gpu) for child in inner))
    return float(sum(_own_us(c, on_gpu) if _has_range(c) else c.cpu_time_total for c in inner))


def _has_range(event: Any) -> bool:
    return any(child.name.startswith(_RANGE) or _has_range(child) for child in event.cpu_children)


def _capture_small_ones(
    calls: list[Call], arguments: dict[Any, Any], on_gpu: bool, is_compiled: bool
) -> None:
    """The first call of each class and size stands for the others."""
    tree, first = Tree(calls), dict[tuple[str, str], Call]()
    shares: dict[tuple[str, str], float] = {}
    for call, time_ms in zip(calls, tree.times_ms, strict=True):
        key = call.target, call.size
        shares[key] = shares.get(key, 0) + time_ms / (tree.times_ms[0] or 1)

    def examine(index: int, given: dict[Any, Any]) -> Any:
        if index < len(calls) and tree.is_small(index):
            call = calls[index]
            known = first.setdefault(key := (call.target, call.size), call)
            if known is call:
                # Within a region, the compiler may fuse it with its neighbours.
                compiles = is_compiled and shares[key] > _WORTH_COMPILING
                _examine(call, given, on_gpu, compiles and not tree.is_within_region(index))
            for field in ("compiled_ms", "work", "is_captured", "obstacle"):
                setattr(call, field, getattr(known, field))
        return contextlib.nullcontext()

    _run(_copied(arguments), examine)


def _examine(call: Call, given: dict[Any, Any], on_gpu: bool, compiles: bool) -> None:
    try:
        made = capture(call.target, type(given[0]).forward, given)
    except Uncapturable as reason:
        call.obstacle = str(reason)
        return
    call.is_captured, call.obstacle = True, made.obstacle
    inputs = [tensor.detach().contiguous() for tensor in made.replay.inputs_in(given)]
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        call.work = _work(made, inputs)
        if compiles and not made.obstacle:
            call.compiled_ms = _compiled_ms(made, inputs, on_gpu)


def _work(made: Capture, inputs: list[torch.Tensor]) -> Work | None:
    specs = [*made.definition.inputs.values()]
    in_place = [place for place, spec in enumerate(specs) if spec.in_place]
    try:
        work = count(reference_of(made.definition.reference), inputs, in_place)
    except Uncountable:
        return None
    return Work(
        read_bytes=work.read_bytes,
        written_bytes=work.written_bytes,
        flops=work.flops,
        dtypes=[*(spec.dtype for spec in specs), *work.multiplied_in],
    )


def _compiled_ms(made: Capture, inputs: list[torch.Tensor], on_gpu: bool) -> float:
    """With a cold cache on a GPU: in a model, the other layers' weights have passed through it."""
    specs = made.definition.inputs.values()
    flushed = inputs[0].new_empty(_FLUSHED_BYTES if on_gpu else 0, dtype=torch.uint8)

    def run(function: Callable[..., Any]) -> None:
        for index in range(2 * _REPEATS):
            given = [t.clone() if s.in_place else t for t, s in zip(inputs, specs, strict=True)]
            flushed.zero_()
            with _in_range(index):
                function(*given)

    with compiled_anyway(reference_of(made.definition.reference)) as function:
        run(function)
        return min(_times(functools.partial(run, function), on_gpu).values())
