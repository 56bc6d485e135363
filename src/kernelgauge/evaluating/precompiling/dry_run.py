"""Runs a Python solution without the GPU, so that what it compiles is cached before its turn.

This only ever saves time. It has no outcome: whatever goes wrong here shows again in the real run.
"""

import contextlib
import importlib.util
import os
import signal
import tempfile
from collections.abc import Sized
from pathlib import Path
from typing import Any

import torch

from kernelgauge.building import bytecode
from kernelgauge.building.builder import build_on
from kernelgauge.building.cache import cache_root, extensions_folder, sources_root
from kernelgauge.building.extensions import building_ahead, builds_extension
from kernelgauge.checking.inputs import index_inputs
from kernelgauge.checking.layout import lay_out
from kernelgauge.errors import InputError
from kernelgauge.evaluating.messages import Compile, DryRun
from kernelgauge.evaluating.precompiling import fake_gpu
from kernelgauge.evaluating.precompiling.confinement import Confinement
from kernelgauge.evaluating.precompiling.orders import uses_triton
from kernelgauge.formats import Definition, ScalarInput, Workload
from kernelgauge.formats.dtypes import torch_dtype
from kernelgauge.formats.solution import solution_hash

_PATIENCE_S = 20.0  # for one step, so that a solution that hangs does not wait out its limit twice


def precompile(order: Compile, dry_run: DryRun) -> None:
    """Changes torch and Triton for the rest of the process."""
    solution, definition, gpu = order.solution, dry_run.definition, dry_run.gpu

    def allow(is_compiling: bool = False) -> None:
        seconds = order.limit_s if is_compiling else min(_PATIENCE_S, order.limit_s)
        signal.setitimer(signal.ITIMER_REAL, seconds)

    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # it would compile for tensors without values
    fake_gpu.answer_for(gpu)
    # A KernelBench solution's entry point writes out its problem's sources.
    writable = [Path(tempfile.gettempdir()), sources_root(), cache_root() / bytecode.KIND]
    confinement = Confinement(sources_root(), writable)
    with contextlib.ExitStack() as stack:
        if uses_triton(solution) and importlib.util.find_spec("triton"):
            from kernelgauge.evaluating.precompiling.triton_kernels import (
                cache_folder,
                compiling_only,
            )

            confinement.writable.append(cache_folder())
            stack.enter_context(compiling_only(10 * int(gpu["major"]) + int(gpu["minor"]), allow))
        stack.enter_context(fake_gpu.OneTimeStep())
        stack.enter_context(fake_gpu.FakeGpuTensors())
        stack.enter_context(contextlib.suppress(Exception))
        builds: Sized = ()
        if builds_extension(solution):
            folder = stack.enter_context(extensions_folder(solution_hash(solution)[:32]))
            confinement.writable.append(folder)
            stack.callback(confinement.writable.pop)  # the folder is ours only while it is locked
            builds = stack.enter_context(building_ahead(order.build, lambda: allow(True)))
        allow()
        runnable = build_on(order.build, definition, solution)
        if builds and not uses_triton(solution):
            return  # calls on meta tensors take seconds, and few solutions compile there as well
        for workload in dry_run.workloads:
            with contextlib.suppress(Exception):
                runnable(*_arguments(definition, workload, dry_run.root))


def _arguments(definition: Definition, workload: Workload, root: Path | None) -> list[Any]:
    arguments: list[Any] = []
    layout, tables = lay_out(definition, workload.axes, ()), {}
    spans = {span.name: span for span in layout.inputs}
    with contextlib.suppress(InputError):  # as on a cluster's node, which has no dataset
        tables = index_inputs(definition, workload, layout, root)
    for name, spec in definition.inputs.items():
        span, dtype = spans.get(name), torch_dtype(spec.dtype)
        if name in tables:
            arguments.append(tables[name].to(dtype))
        elif span and span.strides:  # Triton compiles another kernel for a stride of 1
            form = (span.shape, span.strides)
            arguments.append(torch.empty_strided(*form, dtype=dtype, device=fake_gpu.GPU))
        elif span:
            arguments.append(torch.empty(span.shape, dtype=dtype, device=fake_gpu.GPU))
        elif isinstance(source := workload.inputs.get(name), ScalarInput):
            arguments.append(source.value)
        else:
            arguments.append(torch.tensor(2).to(dtype).item())
    return arguments
