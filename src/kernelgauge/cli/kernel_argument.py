"""The kernel that `check`, `export`, `profile` and `sanitize` work on."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from kernelgauge.authoring import packing
from kernelgauge.authoring.lookup import Lookup, sol_problem_beside
from kernelgauge.errors import InputError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Solution


def open_lookup(arguments: Namespace, coordinator: Coordinator | None) -> closing[Lookup]:
    if arguments.reference and (arguments.definition or arguments.dataset):
        raise InputError("--reference stands for the definition; drop --definition and --dataset")
    folder = arguments.dataset or sol_problem_beside(Path(arguments.kernel))
    return closing(Lookup(folder, coordinator))


def solution_in_files(arguments: Namespace, lookup: Lookup | None) -> Solution:
    """Without a lookup, as for a server's dataset, the definition must be named."""
    return packing.solution_from(
        Path(arguments.kernel),
        definition=arguments.definition,
        entry=arguments.entry,
        reference=arguments.reference,
        default_definition=lookup.only_definition if lookup else lambda: None,
    )


def solution_in_files_or_dataset(arguments: Namespace, lookup: Lookup) -> Solution:
    if Path(arguments.kernel).exists():
        return solution_in_files(arguments, lookup)
    if stored := lookup.dataset().get_solution(arguments.kernel):
        return stored
    raise InputError(
        f'"{arguments.kernel}" is no file, and no solution in the dataset; '
        "fix the name, or give --dataset"
    )
