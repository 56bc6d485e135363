"""`build`: a solution as a callable, made once per process."""

import contextlib
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelgauge.building import architecture, native, needs, paths, python
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.extensions import building_extensions, builds_extension
from kernelgauge.building.kernelbench_models import with_model_as_function
from kernelgauge.building.prebuilt import library_of
from kernelgauge.building.runnable import Runnable, taking_inputs
from kernelgauge.building.running import TIME_LIMIT_S
from kernelgauge.building.signature import (
    by_keyword,
    signature_of,
    takes_destinations,
    unused_inputs,
)
from kernelgauge.errors import BuildError, InputError
from kernelgauge.formats import Definition, Solution, SourceFile
from kernelgauge.formats.arguments import arranger
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import conventions, definition_hash, reference_sources
from kernelgauge.formats.provenance import BuildPath
from kernelgauge.formats.solution import solution_hash

_built: dict[str, Runnable] = {}
_building = threading.RLock()


def build(definition: Definition, solution: Solution) -> Runnable:
    """Load a solution into this process, unchecked. Equal contents give the same callable."""
    return build_on("fast", definition, solution)


def build_on(path: BuildPath, definition: Definition, solution: Solution) -> Runnable:
    if solution.definition != definition.name:
        raise InputError(
            f'"{solution.name}" solves "{solution.definition}", not "{definition.name}"; '
            "pass its own definition"
        )
    on_cuda = needs.is_compiled(solution) and needs.uses_cuda(solution)
    target = (on_cuda and architecture.local_architecture()) or architecture.WITHOUT_GPU
    key = digest([definition_hash(definition), solution_hash(solution), target, path])
    # A task's tensors differ from workload to workload. Its solution's module is loaded only once.
    built = digest([key, definition.const_axes, definition.arguments, definition.result])
    with _building:
        if built not in _built:
            if needs.is_compiled(solution):
                library = library_of(solution, target, TIME_LIMIT_S, path)
                function, signature = native.load(library, solution)
            else:
                solution = with_model_as_function(solution, definition)
                solution = _with_task_files(solution, definition)
                is_wanted = builds_extension(solution)
                with building_extensions(path) if is_wanted else contextlib.nullcontext():
                    function = _imported(definition, solution, key)
                signature = signature_of(function)
            style = takes_destinations(signature, definition, solution.spec)
            _built[built] = Runnable(taking_inputs(function, definition), definition, style)
        return _built[built]


def unload_all() -> bool:
    """Forget all that was built. Returns whether its Python code is now gone from the process."""
    with _building:
        _built.clear()
        paths.built.clear()
        return python.unload_all()


def build_reference(definition: Definition, symbol: str = "run") -> Callable[..., Any]:
    sources, main = reference_sources(definition.reference, definition.reference_files)
    with _building:
        function = python.load(sources, f"{main}::{symbol}", definition_hash(definition))
    if symbol != "run":
        return function
    if definition.arguments is None:
        function = by_keyword(function, [*definition.inputs], definition.inputs)
    return taking_inputs(function, definition)


def reference_module(definition: Definition) -> ModuleType:
    sources, main = reference_sources(definition.reference, definition.reference_files)
    with _building:
        return python.load_module(sources, main, definition_hash(definition))


def build_check(definition: Definition, symbol: str) -> Callable[..., Any]:
    """Beside the inputs, it gets by name the arguments that are made of them."""
    check, names = build_reference(definition, symbol), [*definition.inputs]
    parts = {name: arranger(text, names) for name, text in (definition.arguments or {}).items()}

    def call(inputs: dict[str, Any], *outputs: Any) -> Any:
        values = [inputs[name] for name in names]
        return check({name: part(values) for name, part in parts.items()} | inputs, *outputs)

    return call


def _with_task_files(solution: Solution, definition: Definition) -> Solution:
    """They take the place of any of its files but the entry point's, as on GPU MODE's server."""
    if not conventions(definition).has_tasks:
        return solution
    texts, entry = {s.path: s.content for s in solution.sources}, str(solution.get_entry_path())
    texts |= {path: text for path, text in definition.reference_files.items() if path != entry}
    spec = solution.spec.model_copy(update={"destination_passing_style": False})
    sources = [SourceFile(path=path, content=text or "\n") for path, text in texts.items()]
    return solution.model_copy(update={"spec": spec, "sources": sources})


def _imported(definition: Definition, solution: Solution, key: str) -> Callable[..., Any]:
    needs.check_device(solution, on_gpu=True)  # no device is known yet, so only its package counts
    sources = {source.path: source.content for source in solution.sources}
    try:
        function = python.load(sources, solution.spec.entry_point, key)
    except BuildError as error:
        blame_machine(error.__cause__, solution)
        raise
    _refuse_triton_kernel(function, solution.get_entry_symbol())
    if solution.spec.destination_passing_style is not None or definition.arguments is not None:
        return function
    # Files older than `destination_passing_style` may take their inputs by keyword.
    return by_keyword(function, [*definition.inputs], unused_inputs(definition))


def _refuse_triton_kernel(function: Callable[..., Any], symbol: str) -> None:
    if type(function).__module__.startswith("triton.runtime"):
        raise BuildError(
            f'spec.entry_point: "{symbol}" is a Triton kernel; name the function that launches it'
        )
