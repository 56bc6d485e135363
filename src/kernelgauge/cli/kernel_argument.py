"""The kernel that `check`, `export`, `profile` and `sanitize` work on."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kernelgauge.authoring import packing
from kernelgauge.authoring.lookup import Lookup, sol_problem_beside
from kernelgauge.authoring.references import Reference, read_reference
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Solution


def dataset_folder(arguments: Namespace, kernel: Path) -> Path | None:
    if arguments.reference and (arguments.definition or arguments.dataset):
        raise InputError("--reference stands for the definition; drop --definition and --dataset")
    return arguments.dataset or sol_problem_beside(kernel)


def open_lookup(arguments: Namespace, coordinator: Coordinator | None) -> closing[Lookup]:
    return closing(Lookup(dataset_folder(arguments, Path(arguments.kernel)), coordinator))


def reference_of(arguments: Namespace) -> Reference | None:
    return read_reference(arguments.reference) if arguments.reference else None


def solution_in_files(kernel: Path, arguments: Namespace, lookup: Lookup | None) -> Solution:
    """Without a lookup, as for a server's dataset, the definition must be named."""
    return packing.solution_from(
        kernel,
        definition=arguments.definition,
        entry=arguments.entry,
        reference=arguments.reference,
        default_definition=lookup.only_definition if lookup else lambda: None,
    )


def kernel_in_dataset(arguments: Namespace, lookup: Lookup) -> tuple[TraceSet, Solution]:
    """Of a reference file's definitions, it solves the one with `--workload`, else the first."""
    solution = _solution_in_files_or_dataset(arguments, lookup)
    dataset = lookup.dataset_for([solution], reference_of(arguments))
    uuid = getattr(arguments, "workload", None)
    listed = (trace for workloads in dataset.workloads.values() for trace in workloads)
    named = (trace.definition for trace in listed if trace.workload.uuid == uuid)
    return dataset, dataset.solutions[next(named, next(iter(dataset.definitions)))][0]


def _solution_in_files_or_dataset(arguments: Namespace, lookup: Lookup) -> Solution:
    if Path(arguments.kernel).exists():
        return solution_in_files(Path(arguments.kernel), arguments, lookup)
    if stored := lookup.dataset().get_solution(arguments.kernel):
        return stored
    raise InputError(
        f'"{arguments.kernel}" is no file, and no solution in the dataset; '
        "fix the name, or give --dataset"
    )
