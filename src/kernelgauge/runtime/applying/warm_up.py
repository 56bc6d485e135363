"""Builds a solution and calls it on its workload, so that a model's call compiles nothing.

That also shows whether it survives CUDA graph capture, before a model depends on that.
"""

import contextlib
import functools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelgauge.building import needs
from kernelgauge.building.builder import build, build_reference
from kernelgauge.building.returns import ReturnError, returned_values
from kernelgauge.building.runnable import Runnable, entry_function
from kernelgauge.checking.guards import POISONS
from kernelgauge.checking.inputs import Inputs
from kernelgauge.checking.layout import bytes_of, lay_out
from kernelgauge.errors import BuildError, KernelgaugeError
from kernelgauge.evaluating.autotuning import CheckedConfigs
from kernelgauge.evaluating.user_modules import ImportLog, running_hash
from kernelgauge.formats import Definition, Solution, Workload
from kernelgauge.formats.provenance import ImportedFile
from kernelgauge.runtime.applying.constant_inputs import PrivateCopies, private_copy
from kernelgauge.runtime.choosing.rows import Pick
from kernelgauge.runtime.switch import thread
from kernelgauge.timing.driver import check, cuda

_RUN = 'check it with "kernelgauge run --resume"'
_unchecked: dict[str, list[ImportedFile]] = {}
"""By solution hash. A solution is loaded once, so a later runtime would not see these again."""
_PATCHED = re.compile(r"\b([Ll]inear|rms_norm|nn\.RMSNorm|flashinfer|transformers)\b")
"""Source that may call an adapter. Only it runs with adapters off, since that slows each call."""

_CLOSE = 0.05
"""Of the largest value. The kernel has been judged already; this tells run from not run."""


class UncheckedImport(KernelgaugeError):
    """Its message follows the solution's name."""


@contextlib.contextmanager
def _only_checked_imports(pick: Pick) -> Iterator[None]:
    """Raises UncheckedImport at the end if the solution imported other code than was checked.

    The files that its results name can be unchanged, and the program's path still find others.
    """
    if pick.provenance is None:
        yield
        return
    with contextlib.closing(ImportLog(in_a_program=True)) as log:
        yield
    checked = {file.sha256 for file in pick.provenance.imports}
    loaded = [*_unchecked.get(pick.solution_hash, ()), *log.files.values()]
    if others := [file for file in loaded if file.sha256 not in checked]:
        _unchecked[pick.solution_hash] = others
        raise UncheckedImport(f"imports {others[0].path}, which it was not checked with; {_RUN}")
    for file in pick.provenance.imports:
        path, running = running_hash(file) or (file.path, file.sha256)
        if running != file.sha256:
            raise UncheckedImport(
                f"imports {path}, which this process has loaded with other contents than were "
                f"checked; delete its __pycache__ and start the program again, or {_RUN}"
            )


@dataclass(frozen=True)
class Kernel:
    """A solution that has run on one workload and device, and what that showed."""

    function: Callable[..., Any]
    takes_destinations: bool
    returns_dense: bool = False
    """It returns one dense tensor, or a tuple of them, as a caller expects."""
    shares_results: bool = True
    """What it returns lies in its inputs, or in memory that it keeps and may use again."""
    is_capturable: bool = False
    calls_libraries: bool = False
    """It may reach an adapter, which must leave its calls as they were when it was checked."""
    copies: PrivateCopies | None = None
    """For a solution that keeps constant inputs: these are called in place of `function`."""
    checked: CheckedConfigs | None = None
    """What its autotuners may launch."""


def warm_up(
    definition: Definition,
    solution: Solution,
    pick: Pick,
    workload: Workload,
    root: Path | None,
    device: torch.device,
) -> Kernel:
    """Raises whatever the build or the solution does."""
    needs.check_device(solution, on_gpu=device.type == "cuda")
    specs = (definition.inputs | definition.outputs).values()
    is_nested = definition.arguments or definition.result
    if is_nested or any(spec.strides or spec.variable_size for spec in specs):
        raise BuildError("only contiguous inputs and outputs of known sizes are served")
    checked = CheckedConfigs(pick.provenance.configs if pick.provenance else None)
    with _isolated(device):
        # A compiled solution would keep the constants of our call for good, so it gets none.
        is_called = not (pick.constants and needs.is_compiled(solution))
        inputs = _inputs(definition, workload, root, device) if is_called else None
        with _only_checked_imports(pick):
            kernel: Kernel = checked.call(
                _build_and_call, definition, solution, pick, inputs, device
            )
    return replace(kernel, checked=checked)


def _build_and_call(
    definition: Definition,
    solution: Solution,
    pick: Pick,
    inputs: list[Any] | None,
    device: torch.device,
) -> Kernel:
    runnable = build(definition, solution)
    copies = PrivateCopies(definition, solution, pick.constants) if pick.constants else None
    if inputs is None:
        return Kernel(*entry_function(runnable, (), fill_inputs=_refuse_trial), copies=copies)
    if copies:
        runnable = private_copy(definition, solution)
    reaches = any(_PATCHED.search(source.content) for source in solution.sources)
    kernel = Kernel(*entry_function(runnable, inputs), calls_libraries=reaches, copies=copies)
    if kernel.takes_destinations:
        runnable.call_value_returning(*inputs)
    else:
        kernel = _observe(definition, kernel, inputs)
    if device.type != "cuda":
        return kernel
    is_capturable = replays(lambda: _written(definition, runnable, inputs), device)
    return replace(kernel, is_capturable=is_capturable)


def _refuse_trial() -> None:
    raise BuildError("it keeps constants, so set its spec.destination_passing_style")


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """The model's modes don't reach the solution, and its random numbers stay as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    was_busy, states = thread.busy, (random.getstate(), numpy.random.get_state())
    thread.busy = True
    try:
        with (
            torch.cuda.device(gpus[0] if gpus else -1),
            torch.random.fork_rng(gpus),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        thread.busy = was_busy
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _inputs(
    definition: Definition, workload: Workload, root: Path | None, device: torch.device
) -> list[Any]:
    layout, entry = lay_out(definition, workload.axes, ()), definition.custom_inputs_entrypoint
    make = build_reference(definition, entry) if entry else None
    source = Inputs(definition, workload, layout, root, 0, device, make)
    input_blocks = torch.empty((1, layout.input_bytes), dtype=torch.uint8, device=device)
    source.fill(input_blocks)
    return [*source.arguments(input_blocks[0]).values()]


def _check_dtypes(definition: Definition, values: list[Any]) -> None:
    """They can differ from those that passed, where the model has changed torch's default."""
    for value, dtype in zip(values, definition.torch_output_dtypes, strict=True):
        if torch.is_tensor(value) and value.dtype is not dtype:
            raise ReturnError(f"returned {value.dtype} in place of {dtype}")


def _observe(definition: Definition, kernel: Kernel, inputs: list[Any]) -> Kernel:
    """The judge copies results away at once; a model keeps them over the next call."""
    result = kernel.function(*inputs)
    values = returned_values(result, [*definition.outputs])
    _check_dtypes(definition, values)
    form = {0: type(None), 1: torch.Tensor}.get(len(values), tuple)
    returns_dense = type(result) is form and all(
        torch.is_tensor(v) and v.is_contiguous() for v in values
    )
    storages = [
        StorageWeakRef(value.untyped_storage()) for value in values if torch.is_tensor(value)
    ]
    del result, values
    is_unshared = len(set(storages)) == len(storages) and all(ref.expired() for ref in storages)
    return replace(kernel, returns_dense=returns_dense, shares_results=not is_unshared)


def _written(definition: Definition, runnable: Runnable, inputs: list[Any]) -> list[torch.Tensor]:
    """One call on copies of the inputs that it updates: these, and its outputs."""
    in_place = [spec.in_place for spec in definition.inputs.values()]
    args = [x.clone() if updated else x for x, updated in zip(inputs, in_place, strict=True)]
    values = returned_values(runnable.call_value_returning(*args), [*definition.outputs])
    values += [value for value, updated in zip(args, in_place, strict=True) if updated]
    return [value.contiguous() for value in values]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def replays(call: Callable[[], Sequence[torch.Tensor]], device: torch.device) -> bool:
    """Whether a replay of `call` writes what it returns eagerly. One that waits for the host, or
    launches on another stream than the current one, does not.

    The capture goes through the driver: one that fails in `torch.cuda.graph` leaves torch's
    allocator and generators in their capturing state.
    """
    driver, stream = cuda(), _side_stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream), contextlib.ExitStack() as cleanup:
        cleanup.callback(stream.synchronize)
        expected = [tensor.clone() for tensor in call()]
        handle = driver.CUstream(stream.cuda_stream)
        graph, outputs = _capture(call, handle)
        if graph is not None:
            cleanup.callback(driver.cuGraphDestroy, graph)
        if graph is None or outputs is None:
            _clear_error(device)
            return False
        executable = check(driver.cuGraphInstantiate(graph, 0))
        cleanup.callback(driver.cuGraphExecDestroy, executable)
        torch.cuda.synchronize(device)
        for tensor in outputs:
            bytes_of(tensor).fill_(POISONS[1])
        check(driver.cuGraphLaunch(executable, handle))
        return all(map(_are_close, outputs, expected))


def _capture(call: Callable[[], Sequence[torch.Tensor]], stream: Any) -> tuple[Any, Any]:
    driver, outputs = cuda(), None
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    check(driver.cuStreamBeginCapture(stream, mode))
    try:
        with contextlib.suppress(Exception):  # a solution that raises is not capturable
            outputs = call()
    finally:
        status, graph = driver.cuStreamEndCapture(stream)
    return None if status else graph, outputs


def _clear_error(device: torch.device) -> None:
    """CUDA reports a failed capture at the next launch, which would otherwise be the model's."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)


def _are_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if torch.equal(bytes_of(found), bytes_of(expected)):
        return True
    if not expected.is_floating_point() or expected.itemsize == 1:
        return False
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=_CLOSE * scale, equal_nan=True)
