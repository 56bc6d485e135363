"""Wraps a kernel for calls of one size and calling style, doing all look-ups once, beforehand."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import increment_version

from kernelgauge.building.returns import ReturnError, returned_values
from kernelgauge.evaluating.autotuning import CheckedConfigs, UncheckedConfig
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import conventions
from kernelgauge.runtime.applying.warm_up import Kernel
from kernelgauge.runtime.arguments import Call
from kernelgauge.runtime.capturing.capture import HIDDEN_WRITE
from kernelgauge.runtime.switch import MISS, Args, without_adapters
from kernelgauge.torch_internals import current_gpu_query

Run = Callable[..., Any]
OnMiss = Callable[[str], Any]
"""Counts a miss for this reason in place of the hit, and returns MISS."""

# Loops over the arguments would cost twice as much as all the rest of a hit.
_WRITING = """
def wrap(run, on_miss, {sizes}):
    def writing({arguments}):
        {addresses}
        if {overlap}:
            return on_miss("overlapping arguments")
        increment_version([{versioned}])
        result = run({arguments})
        return {result}
    return writing
"""


def bind(
    definition: Definition,
    kernel: Kernel,
    call: Call,
    device: torch.device,
    on_miss: OnMiss,
    is_tested: bool,
) -> Run:
    """Each wrapper costs every hit some time, so only those that this call needs are put on."""
    in_style = functools.cache(functools.partial(_in_style, definition, kernel, call, device))
    run = in_style(kernel.function)
    if copies := kernel.copies:

        def run(*args: Any) -> Any:
            function = copies.function_for(args, kernel.function)
            return in_style(function)(*args) if function else on_miss("other constants")

    # At an untested size it may reach an autotuner that no checked call did.
    if (checked := kernel.checked) and (checked.configs or not is_tested):
        may_fall_back = not any(spec.in_place for spec in definition.inputs.values())
        run = functools.partial(_pinning, checked, run, on_miss if may_fall_back else None)
    if kernel.calls_libraries:
        run = functools.partial(without_adapters, run)
    if written := written_indices(definition, call):
        sizes = _sizes_in_bytes(definition, call)
        names = enumerate(definition.inputs)
        hidden = tuple(at for at, name in names if HIDDEN_WRITE + name in definition.tags)
        run = writing(run, sizes, written, on_miss, not call.with_destinations, hidden)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        run = functools.partial(_on_gpu, run, device.index, current_gpu_query())
    return run


def checking_shapes(definition: Definition, kernel: Kernel, axes: Mapping[str, int]) -> Kernel:
    """For an untested size, where a solution may return what it was written for."""
    if kernel.takes_destinations:
        return kernel
    shapes, names = definition.get_output_shapes(axes), [*definition.outputs]

    only = torch.Size(shapes[0]) if len(shapes) == 1 and shapes[0] else None

    def function(*inputs: Any) -> Any:
        result = kernel.function(*inputs)
        if type(result) is torch.Tensor and result.shape == only and result.is_contiguous():
            return result
        values = returned_values(result, names)
        for value, shape in zip(values, shapes, strict=True):
            if shape and [*value.shape] != shape:
                raise ReturnError(f"returned the shape {[*value.shape]} in place of {shape}")
        return _as_returned([_dense_and_unshared(value, False) for value in values])

    return replace(kernel, function=function, returns_dense=True)


def written_indices(definition: Definition, call: Call) -> list[int]:
    is_written = [spec.in_place for spec in definition.inputs.values()]
    is_written += [call.with_destinations for _ in definition.outputs]
    return [index for index, written in enumerate(is_written) if written]


def output_makers(definition: Definition, call: Call, device: torch.device) -> list[Run]:
    shapes, dtypes = definition.get_output_shapes(call.axes), definition.torch_output_dtypes
    new = torch.zeros if _wants_zeros(definition) else torch.empty
    return [
        functools.partial(new, tuple(shape or ()), dtype=dtype, device=device)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def _wants_zeros(definition: Definition) -> bool:
    """Such solutions were checked with destinations that start at zero."""
    return conventions(definition).zeroes_destinations


def _in_style(
    definition: Definition, kernel: Kernel, call: Call, device: torch.device, function: Run
) -> Run:
    """The function in the calling style of the call, whichever it has itself.

    With destinations it may return anything: `writing` drops that.
    """
    names, inputs = [*definition.outputs], len(definition.inputs)
    makers, wants_zeros = output_makers(definition, call, device), _wants_zeros(definition)

    def zeroing(*args: Any) -> None:
        for destination in args[inputs:]:
            destination.zero_()
        function(*args)

    def copying_in(*args: Any) -> None:
        values = returned_values(function(*args[:inputs]), names)
        for destination, value in zip(args[inputs:], values, strict=True):
            destination.copy_(value)

    def allocating_one(*args: Any) -> Any:
        output = makers[0]()
        function(*args, output)
        return output

    def allocating(*args: Any) -> Any:
        outputs = [make() for make in makers]
        function(*args, *outputs)
        return tuple(outputs) or None

    def making_dense(*args: Any) -> Any:
        returned = returned_values(function(*args), names)
        return _as_returned([_dense_and_unshared(v, kernel.shares_results) for v in returned])

    if call.with_destinations and kernel.takes_destinations:
        return zeroing if wants_zeros else function
    if call.with_destinations:
        return copying_in
    if kernel.takes_destinations:
        return allocating_one if len(names) == 1 else allocating
    return function if kernel.returns_dense and not kernel.shares_results else making_dense


def _as_returned(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


def _dense_and_unshared(value: Any, is_shared: bool) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.clone(memory_format=torch.contiguous_format) if is_shared else value.contiguous()


def overlaps(args: Args, written: list[int]) -> bool:
    """Whether a written tensor shares memory with another argument. No checked call's did."""
    spans = [
        (start := value.data_ptr(), start + value.nbytes)
        if isinstance(value, torch.Tensor)
        else (0, -math.inf)
        for value in args
    ]
    return any(
        other != index and start < spans[index][1] and spans[index][0] < end
        for index in written
        for other, (start, end) in enumerate(spans)
    )


def _sizes_in_bytes(definition: Definition, call: Call) -> list[int | None]:
    """Of each of the call's arguments; None for a scalar."""
    shapes, dtypes = definition.get_input_shapes(call.axes), definition.torch_input_dtypes
    if call.with_destinations:
        shapes = [*shapes, *(shape or [] for shape in definition.get_output_shapes(call.axes))]
        dtypes = [*dtypes, *definition.torch_output_dtypes]
    return [
        None if shape is None else math.prod(shape) * dtype.itemsize
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


def writing(
    run: Run,
    sizes: list[int | None],
    written: list[int],
    on_miss: OnMiss,
    returns: bool,
    hidden: tuple[int, ...] = (),
) -> Run:
    """Falls back where `overlaps` holds, and tells autograd of the writes that are not `hidden`.

    It tells first, since `run` may save a written tensor for its own backward pass.
    """
    is_tensor = tuple(size is not None for size in sizes)
    return _writing_wrapper(is_tensor, tuple(written), returns, hidden)(run, on_miss, *sizes)


@functools.cache
def _writing_wrapper(
    is_tensor: tuple[bool, ...], written: tuple[int, ...], returns: bool, hidden: tuple[int, ...]
) -> Callable[..., Run]:
    tensors = [at for at, holds in enumerate(is_tensor) if holds]
    pairs = sorted({(min(a, b), max(a, b)) for a in written for b in tensors if a != b})
    source = _WRITING.format(  # no name from the dataset gets into this source
        sizes=", ".join(f"n{at}" for at in range(len(is_tensor))),
        arguments=", ".join(f"a{at}" for at in range(len(is_tensor))),
        addresses="; ".join(f"p{at} = a{at}.data_ptr()" for at in tensors),
        overlap=" or ".join(f"-n{a} < p{a} - p{b} < n{b}" for a, b in pairs) or "False",
        versioned=", ".join(f"a{at}" for at in written if at not in hidden),
        result="result" if returns else "MISS if result is MISS else None",
    )
    scope: dict[str, Any] = {"MISS": MISS, "increment_version": increment_version}
    exec(compile(source, "<kernelgauge writing>", "exec"), scope)
    return scope["wrap"]  # type: ignore[no-any-return]


def _pinning(checked: CheckedConfigs, run: Run, on_miss: OnMiss | None, *args: Any) -> Any:
    try:
        return checked.call(run, *args)
    except UncheckedConfig:
        if on_miss is None:  # an earlier launch may have updated an input already
            raise
        return on_miss("no checked configuration")


def _on_gpu(run: Run, gpu: int, current_gpu: Callable[[], int], *args: Any) -> Any:
    """A kernel launches on the current GPU, wherever its tensors are."""
    if current_gpu() == gpu:
        return run(*args)
    with torch.cuda.device(gpu):
        return run(*args)
