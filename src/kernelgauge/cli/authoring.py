"""`new`, `pack`, `unpack` and `export`."""

import dataclasses
import shlex
import signal
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kernelgauge.authoring import packing, publishing, stubs
from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.references import read_reference
from kernelgauge.authoring.sizes import parse_sizes
from kernelgauge.building import architecture, prebuilt
from kernelgauge.cli.console import stop_as_on_ctrl_c, tell
from kernelgauge.cli.kernel_argument import kernel_in_dataset, open_lookup
from kernelgauge.cli.settings import benchmark_config
from kernelgauge.dataset.layout import path_part
from kernelgauge.errors import BuildError, InputError
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Solution
from kernelgauge.formats.solution import SupportedBindings


def new(arguments: Namespace) -> None:
    with closing(Lookup(arguments.dataset)) as lookup:
        definition = lookup.definition(arguments.definition)
    binding = SupportedBindings(arguments.binding)
    solution = stubs.stub(definition, arguments.language, binding, arguments.author)
    folder = arguments.output or Path(path_part(solution.name))
    print(packing.unpack(solution, folder))
    dataset = ["--dataset", str(arguments.dataset)] if arguments.dataset else []
    command = shlex.join(["kernelgauge", "check", str(folder), *dataset, "--watch"])
    tell(f"Edit it, with this running: {command}")


def pack(arguments: Namespace) -> None:
    solution = packing.solution_from(
        arguments.kernel,
        name=arguments.name,
        definition=arguments.definition,
        author=arguments.author,
        entry=arguments.entry,
        reference=arguments.reference,
    )
    if arguments.reference:
        _pack_with_reference(arguments, solution)
        return
    if arguments.sizes or arguments.devices:
        raise InputError("--size and --device are for a reference file; add --reference FILE")
    beside = arguments.kernel if arguments.kernel.is_dir() else arguments.kernel.parent
    output = arguments.output or beside / packing.SOLUTION_FILE
    print(packing.save_solution(solution, output))


def _pack_with_reference(arguments: Namespace, solution: Solution) -> None:
    if arguments.output is None:
        raise InputError("--reference makes definitions and workloads too; add --output DATASET")
    stored, sizes = publishing.open_for_packing(arguments.output), parse_sizes(arguments.sizes)
    reference = read_reference(arguments.reference)
    reference = dataclasses.replace(reference, name=arguments.definition or reference.name)
    stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    with (
        closing(Coordinator(benchmark_config(arguments))) as coordinator,
        closing(Lookup(None, coordinator)) as lookup,
    ):
        new = lookup.dataset_for([solution], reference, sizes)
    print(*publishing.add_to_dataset(stored, new, reference.name), sep="\n")


def unpack(arguments: Namespace) -> None:
    solution = packing.solution_from(arguments.solution)
    folder = arguments.output or Path(path_part(solution.name))
    packing.unpack(solution, folder)
    print(folder)


def export(arguments: Namespace) -> int:
    stop_as_on_ctrl_c(signal.SIGTERM, signal.SIGHUP)
    target = architecture.target_for(arguments.arch)
    with (
        closing(Coordinator(BenchmarkConfig())) as coordinator,
        # Only a reference file needs a judge, which takes seconds to start.
        open_lookup(arguments, coordinator if arguments.reference else None) as lookup,
    ):
        dataset, solution = kernel_in_dataset(arguments, lookup)
    definition = dataset.definitions[solution.definition]
    try:
        print(prebuilt.export(definition, solution, arguments.output, target))
    except BuildError as error:
        tell(f"{solution.name} does not build: {error}", "red")
        return 1
    return 0
