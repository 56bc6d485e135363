"""Finds what a kernel is to be checked against: a dataset's definition, or a reference file."""

import difflib
import os
import tempfile
from pathlib import Path

from kernelgauge.dataset import kernelbench, sol
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.formats import Definition, Solution
from kernelgauge.formats.text import read_text


def sol_problem_beside(kernel: Path) -> Path | None:
    """The SOL-ExecBench problem in whose folder a kernel lies."""
    is_inside = kernel.exists() and (kernel.parent / sol.DEFINITION).is_file()
    return kernel.parent if is_inside else None


class Lookup:
    """The dataset is the one named, else $FIB_DATASET_PATH, the current folder, or the starter.

    A coordinator is needed for a reference file, and gives the starter its sizes for a GPU.
    """

    def __init__(self, folder: Path | None, coordinator: Coordinator | None = None) -> None:
        here = Path() if Path("definitions").is_dir() or Path(sol.DEFINITION).is_file() else None
        self._folder = folder or os.environ.get("FIB_DATASET_PATH") or here
        self._coordinator = coordinator
        self._scratch = tempfile.TemporaryDirectory(prefix="kernelgauge-")
        self._dataset: TraceSet | None = None
        self._derived: dict[str, Definition] = {}

    def close(self) -> None:
        self._scratch.cleanup()

    def dataset(self) -> TraceSet:
        if self._dataset is None:
            if self._folder is None:
                from kernelgauge.starter.writing import write_starter  # numpy is slow to import

                large = self._coordinator is not None and self._coordinator.uses_gpus()
                write_starter(Path(self._scratch.name), large)
            self._dataset = TraceSet.from_path(self._folder or self._scratch.name)
        return self._dataset

    def only_definition(self) -> str | None:
        """Its name, if the dataset has just one."""
        names = list(self.dataset().definitions) if self._folder else []
        return names[0] if len(names) == 1 else None

    def definition(self, name: str) -> Definition:
        definitions = self.dataset().definitions
        if name not in definitions:
            near = difflib.get_close_matches(name, definitions, 5, cutoff=0)
            raise InputError(
                f'{self._folder or "the starter dataset"} has no definition "{name}"; '
                f"name another --dataset, or one such as {', '.join(near)}"
            )
        return definitions[name]

    def dataset_for(self, solution: Solution, reference: Path | None) -> TraceSet:
        """A dataset of this solution alone."""
        name = solution.definition
        if reference is None:
            definition, stored = self.definition(name), self.dataset()
            root, workloads = stored.root, stored.workloads.get(name, [])
        else:
            definition, root = self._derive(name, reference), None
            workloads = [kernelbench.workload_of(name)]
        return TraceSet(root, {name: definition}, {name: [solution]}, {name: workloads})

    def _derive(self, name: str, reference: Path) -> Definition:
        assert self._coordinator is not None, "deriving runs the reference"
        source = read_text(reference)
        if source not in self._derived:
            try:
                is_problem = kernelbench.is_problem(source)
                derive = kernelbench.definition_from if is_problem else self._coordinator.derive
                self._derived = {source: derive(name, source)}
            except InputError as error:
                words = str(error).removeprefix("reference.py:")
                gap = "" if words[:1].isdigit() else " "  # a line's number follows at once
                raise InputError(f"{reference}:{gap}{words}") from None
        return self._derived[source]
