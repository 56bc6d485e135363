"""Derives definitions from a file with `run` and `get_inputs`, or a KernelBench problem, by
calling them on each case."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from pydantic import ValidationError
from torch.utils._pytree import tree_map_only

from kernelgauge.backends import claim_backend
from kernelgauge.backends.base import mixes_devices
from kernelgauge.building import python
from kernelgauge.building.signature import signature_of
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.layout import bytes_of, copy_with_strides
from kernelgauge.errors import BuildError, InputError, KernelgaugeError
from kernelgauge.evaluating.cases import (
    GENERATOR,
    Case,
    adapted,
    case_uuid,
    definitions_of,
    is_literal,
)
from kernelgauge.evaluating.messages import Derive, Derived, Ready
from kernelgauge.evaluating.precompiling.fake_gpu import OneTimeStep
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.user_modules import ImportLog
from kernelgauge.formats import Definition, DType
from kernelgauge.formats.arguments import flatten, flatten_result
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import (
    ADDED_BELOW,
    calls_autograd,
    python_texts,
    reference_sources,
)
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.formats.reading import explain

_SCALARS = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT32}
# Further draws show whether an output's size depends on the data.
_MOST_DRAWS, _DRAWING_S = 8, 0.25
_ROOM, _LEAST_ROOM = 4, 1024  # for such an output: times its largest size seen, and elements more


def serve(channel: Channel, descriptors: list[int]) -> None:
    channel.send(Ready(pid=os.getpid()))
    order = channel.receive(Derive)
    start_limit = functools.partial(channel.send, Derived())  # the worker restarts its time limit
    if order.is_model:
        start_limit()
        channel.send(_sized(order))
        return
    try:
        backend = claim_backend()
    except (KernelgaugeError, RuntimeError) as error:
        problem = f"the device can't be used ({describe(error)}); choose another device"
        channel.send(Derived(problem=problem))
        return
    try:
        with backend.lock():
            start_limit()
            if order.workloads:
                derived = _size_task(order, backend.device, start_limit)
            else:
                derived = _derive(order, backend.device)
    except (InputError, BuildError) as error:
        derived = Derived(problem=str(error))
    except ValidationError as error:
        derived = Derived(problem=explain(error))
    except Exception as error:  # noqa: BLE001 - the reference's own
        derived = Derived(problem=describe(error))
    channel.send(derived)


def serve_sizes(descriptor: int) -> None:
    """Answers for one KernelBench problem after another, without touching a GPU."""
    channel = Channel(socket.socket(fileno=descriptor))
    while True:
        channel.send(_sized(channel.receive(Derive)))


def _sized(order: Derive) -> Derived:
    try:
        return Derived(definitions=[_size(order)])
    except (InputError, BuildError) as error:
        return Derived(problem=str(error))
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the problem's own
        return Derived(problem=describe(error))


def _size(order: Derive) -> Definition:
    def on(device: torch.device) -> Definition:
        sources, main = reference_sources(order.source, order.files)
        key = digest([sources, device.type])
        run, make = (python.load(sources, f"{main}::{name}", key) for name in ("run", GENERATOR))
        try:
            return _described(order, run, lambda: make({}, device))
        finally:
            run.__globals__["kernelgauge_models"].clear()

    # Tensors without memory are enough, unless the model looks at their values.
    with contextlib.suppress(Exception), torch.device("meta"), OneTimeStep():
        return on(torch.device("meta"))
    return on(torch.device("cpu"))


def _size_task(order: Derive, device: torch.device, start_limit: Callable[[], None]) -> Derived:
    """On the device: a task's generator names it, and its cases are too large for a CPU."""
    sources, main = reference_sources(order.source, order.files)
    run, make = (python.load(sources, f"{main}::{n}", digest(sources)) for n in ("run", GENERATOR))
    derived = Derived()
    for workload in order.workloads:
        start_limit()
        try:
            found = _described(order, run, functools.partial(make, workload.axes, device))
        except Exception as error:  # noqa: BLE001 - the task's own
            derived.faults[workload.uuid] = describe(error)
            continue
        if not found.outputs:
            raise InputError("returns nothing; return its results")
        if found.result:  # its own check would get them in another form
            raise InputError(f"returns {found.result}; return a tensor, or a tuple of tensors")
        for spec in found.inputs.values():  # what it writes there, it also returns
            spec.in_place = False
        derived.definitions.append(found)
    return derived


def names_no_device(source: str, files: Mapping[str, str]) -> bool:
    """Whether a reference file leaves the device to us. Tensors that its code, or a solution's,
    makes without naming one are then meant to be where the inputs are.
    """
    written, _, added = source.partition(ADDED_BELOW)
    texts = python_texts(written, files)
    return bool(added) and not any(re.search("cuda|device", text) for text in texts)


def _derive(order: Derive, device: torch.device) -> Derived:
    with contextlib.closing(ImportLog()) as log:
        sources, main = reference_sources(order.source, order.files)
        names = vars(python.load_module(sources, main, digest(sources)))
        if not (callable(names.get("run")) and callable(names.get("get_inputs"))):
            raise InputError("define both run(...) and get_inputs() in it")
        found = []
        for case in _cases(names, order.sizes):
            try:
                found.append(_derive_case(order, case, names, device))
            except Exception as error:
                if not case.values:
                    raise
                words = str(error) if isinstance(error, InputError) else describe(error)
                raise InputError(f"{words} (in the case {case_uuid(case.values)})") from None
    definitions, workloads = definitions_of(order.source, found)
    imports = {path: file.sha256 for path, file in log.files.items()}
    return Derived(definitions=definitions, workloads=workloads, imports=imports)


def _cases(names: Mapping[str, Any], sizes: Sequence[Mapping[str, str]]) -> list[Case]:
    """Those of `CASES`, under each of the overrides. Cases that become alike count once."""
    listed = names.get("CASES", [{}])
    is_list = isinstance(listed, list | tuple) and listed
    if not (
        is_list and all(isinstance(c, dict) and all(type(k) is str for k in c) for c in listed)
    ):
        raise InputError('CASES should be a list of dicts; write, say, CASES = [{"rows": 64}]')
    signature, cases = inspect.signature(names["get_inputs"]), dict[str, Case]()
    defaults = {n: p.default for n, p in signature.parameters.items() if "*" not in str(p)[:1]}
    known = [*dict.fromkeys([*(key for case in listed for key in case), *defaults])]
    for name in (name for name in sizes[0] if name not in known):
        remedy = f"name one of {', '.join(known)}" if known else "give get_inputs that parameter"
        raise InputError(f'has no size "{name}"; {remedy}, or a constant of the file')
    for changes in sizes:
        for place, given in enumerate(listed):
            values = dict(given)
            codes = {
                k: repr(v) if is_literal(v) else f"CASES[{place}][{k!r}]" for k, v in given.items()
            }
            for name, text in changes.items():
                values[name] = _value_of(name, text, given.get(name, defaults.get(name)))
                codes[name] = repr(values[name])
            try:
                signature.bind(**values)
            except TypeError as error:
                raise InputError(
                    f"get_inputs{signature} can't take the case {values} ({error}); "
                    "give each case of CASES its keywords"
                ) from None
            cases.setdefault(repr(sorted(codes.items())), Case(values, codes))
    return [*cases.values()]


def _value_of(name: str, text: str, replaced: Any) -> Any:
    """What a user means by this text: a literal, a dtype, or the word itself."""
    with contextlib.suppress(ValueError, SyntaxError):
        if is_literal(value := ast.literal_eval(text)):
            return value
    dtype = vars(torch).get(text.removeprefix("torch."))
    if isinstance(dtype, torch.dtype) and not isinstance(replaced, str):
        return dtype
    if isinstance(replaced, int | float | torch.dtype | tuple | list):
        raise InputError(f'size {name}: "{text}" is no value; write one like {replaced}')
    return text


def _derive_case(
    order: Derive, case: Case, names: dict[str, Any], device: torch.device
) -> tuple[Case, Definition]:
    """The file was loaded once, and only the adapter is run for each case."""
    source, run = adapted(order.source, case.expressions, case.is_placed), names["run"]
    if signature_of(run) is None:
        raise InputError("run has no signature to name its inputs; call it from a def run(...)")
    try:
        exec(source[len(order.source) :], names)
        alone = order.model_copy(update={"source": source})
        return case, _derive_from(alone, names["run"], names[GENERATOR], device)
    except RuntimeError as error:
        if case.is_placed or not (mixes_devices(error) and names_no_device(source, order.files)):
            raise
    finally:
        names["run"] = run
    return _derive_case(order, dataclasses.replace(case, is_placed=True), names, device)


def _derive_from(
    order: Derive, run: Callable[..., Any], make: Callable[..., Any], device: torch.device
) -> Definition:
    made, signature = make({}, device), inspect.signature(run)
    by_position = [
        name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD
    ][: len(made)]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    rest = [name for name in made if name not in by_position]
    if not made.keys() >= set(by_position) or (rest and not takes_any):
        raise InputError(
            f"get_inputs gives {', '.join(made)}, which can't be passed by position to "
            f"run{signature}; give its first parameters, without a gap"
        )
    names = [*by_position, *rest]

    def draw() -> dict[str, Any]:
        try:
            with torch.enable_grad():  # or `randn(..., requires_grad=True) / 8` would require none
                made = make({}, device)
        except RuntimeError:  # it writes into such a tensor
            made = make({}, device)
        return {name: tree_map_only(torch.Tensor, on_device, made[name]) for name in names}

    def on_device(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor if tensor.device == device else copy_with_strides(tensor, device)
        return moved.detach().requires_grad_(tensor.requires_grad)

    del made
    return _described(order, run, draw)


def _described(
    order: Derive, run: Callable[..., Any], draw: Callable[[], dict[str, Any]]
) -> Definition:
    torch.manual_seed(0)  # so that the same file gives the same definition
    has_gradients = any(map(calls_autograd, python_texts(order.source, order.files)))
    started = time.monotonic()

    def results_of(arguments: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        with torch.set_grad_enabled(has_gradients):
            return flatten_result(run(*arguments.values()), stem)

    axes: dict[str, object] = {}
    inputs, expressions = flatten(arguments := draw())
    specs = {name: _spec(name, value, axes) for name, value in inputs.items()}
    tensors = {name: value for name, value in inputs.items() if torch.is_tensor(value)}
    before = {name: _state(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        specs[name]["requires_grad"] = tensor.requires_grad
        if not tensor.is_contiguous():
            specs[name]["strides"] = _new_axes(f"{name}_stride", tensor.stride(), axes)
    stem = "result" if any(name.startswith("output") for name in inputs) else "output"
    results, result = results_of(arguments)
    for name, tensor in tensors.items():
        specs[name]["in_place"] = not torch.equal(_state(tensor), before[name])
    if not results and not any(spec.get("in_place") for spec in specs.values()):
        raise InputError("run returns nothing and changes no input; return its results")
    outputs = {name: _spec(name, value, axes) for name, value in results.items()}
    shapes = [_shapes_of(results)]
    largest_input = max((tensor.numel() for tensor in tensors.values()), default=0)
    is_real = not any(tensor.is_meta for tensor in tensors.values())
    del arguments, inputs, tensors, before, results
    while is_real and len(shapes) < _MOST_DRAWS:
        # Once sizes differ, every draw is made, so that their bound does not depend on the clock.
        is_steady = len(shapes) > 1 and all(seen == shapes[0] for seen in shapes)
        if is_steady and time.monotonic() - started > _DRAWING_S:
            break
        shapes.append(_shapes_of(results_of(draw())[0]))
    for name, seen in zip(outputs, zip(*shapes, strict=False), strict=False):
        if len(set(seen)) > 1:
            bound = _bound(seen, largest_input)
            outputs[name] |= {"shape": _new_axes(name, bound, axes), "variable_size": True}
    is_plain = [*expressions.values()] == [*specs]
    return Definition.model_validate(
        {
            "name": order.name,
            "op_type": "custom",
            "axes": axes,
            "inputs": specs,
            "outputs": outputs,
            "reference": order.source,
            "reference_files": order.files,
            "custom_inputs_entrypoint": GENERATOR,
            "arguments": None if is_plain else expressions,
            "result": result if outputs else None,
        }
    )


def _shapes_of(results: Mapping[str, Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(value, "shape", ())) for value in results.values()]


def _bound(seen: Sequence[tuple[int, ...]], largest_input: int) -> list[int]:
    """A shape with room for what a selection from the input could give, or more."""
    if len({len(shape) for shape in seen}) > 1:  # as after `nonzero().squeeze()`
        seen = [(math.prod(shape),) for shape in seen]
    bound = [max(sizes) for sizes in zip(*seen, strict=True)]
    varying = max(range(len(bound)), key=lambda at: len({shape[at] for shape in seen}))
    others = max(1, math.prod(bound) // max(1, bound[varying]))
    room = max(_ROOM * math.prod(bound) + _LEAST_ROOM, largest_input)
    bound[varying] = 1 << (room // others).bit_length()
    return bound


def _spec(name: str, value: Any, axes: dict[str, object]) -> dict[str, object]:
    value = value.item() if isinstance(value, numpy.generic) else value
    if type(value) in _SCALARS:
        return {"shape": None, "dtype": _SCALARS[type(value)]}
    dtype = next((d for d in DType if torch_dtype(d) is getattr(value, "dtype", None)), None)
    if dtype is None:
        kind = value.dtype if torch.is_tensor(value) else type(value).__name__
        is_complex = torch.is_tensor(value) and value.is_complex()
        remedy = "torch.view_as_real" if is_complex else "numbers, and tensors of the usual types"
        raise InputError(f'"{name}" is a {kind}; use {remedy}')
    return {"shape": _new_axes(name, value.shape, axes), "dtype": dtype}


def _new_axes(stem: str, sizes: Sequence[int], axes: dict[str, object]) -> list[str]:
    added = {f"{stem}_{place}": {"value": size} for place, size in enumerate(sizes)}
    axes |= added
    return [*added]


def _state(tensor: torch.Tensor) -> torch.Tensor:
    """Something that changes when the tensor does."""
    if tensor.is_meta:
        return torch.tensor(tensor._version, device="cpu")
    return bytes_of(tensor.detach().contiguous()).clone()
