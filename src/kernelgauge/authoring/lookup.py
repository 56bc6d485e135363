"""Finds what a kernel is to be checked against: a dataset's definition, or a reference file."""

import difflib
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kernelgauge.authoring.references import Reference
from kernelgauge.authoring.sizes import Sizes, combinations, constants_in, with_axes, with_constants
from kernelgauge.dataset import gpu_mode, kernelbench, sol
from kernelgauge.dataset.imported_code import content_hash
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.evaluating.cases import GENERATOR, ONLY_CASE, case_uuid, distinct_names, takes_axes
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.messages import Derive
from kernelgauge.formats import Definition, Solution, Trace, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import conventions, reference_sources, written_reference

_Problem = list[tuple[Definition, list[Workload]]]
_MOST_REFERENCES = 256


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
        self._derived: dict[str, _Problem] = {}
        self._imports: dict[str, str] = {}
        self._deriving = threading.Lock()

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

    def dataset_for(
        self,
        solutions: Sequence[Solution],
        reference: Reference | None,
        sizes: Sizes | None = None,
        limit_s: float | None = None,
        within: TraceSet | None = None,
    ) -> TraceSet:
        """A dataset of these solutions alone. Each keeps its name in all of its definitions.

        `within` has their definitions, in the place of the lookup's own dataset.
        """
        sizes, dataset = (
            sizes or {},
            TraceSet(None if reference else (within or self.dataset()).root),
        )
        for solution in solutions:
            problem = (
                self._of_reference(reference, sizes, limit_s)
                if reference
                else self._of_dataset(solution.definition, sizes, within)
            )
            for definition, workloads in problem:
                name = definition.name
                _add(dataset, definition, workloads)
                solving = solution.model_copy(update={"definition": name})
                dataset.solutions.setdefault(name, []).append(solving)
        return dataset

    def dataset_of(self, reference: Reference, limit_s: float) -> TraceSet:
        """Its definitions and workloads."""
        dataset = TraceSet()
        for definition, workloads in self._of_reference(reference, {}, limit_s):
            _add(dataset, definition, workloads)
        return dataset

    def has_stale_imports(self) -> bool:
        """Whether a module has changed that a reference imported from outside its own folder."""
        return any(content_hash(Path(at)) != seen for at, seen in [*self._imports.items()])

    def forget_references(self) -> None:
        self._derived.clear()
        self._imports.clear()

    def _of_dataset(self, name: str, sizes: Sizes, within: TraceSet | None) -> _Problem:
        definition = within.definitions[name] if within else self.definition(name)
        workloads = [t.workload for t in (within or self.dataset()).workloads.get(name, ())]
        if not sizes:
            return [(definition, workloads)]
        is_derived = definition.custom_inputs_entrypoint == GENERATOR
        if is_derived and not (conventions(definition).has_tasks or takes_axes(definition, sizes)):
            return self._derived_again(definition, sizes)
        groups: dict[str, tuple[Definition, dict[str, Workload]]] = {}
        for values in combinations(sizes):
            changed, resized = with_axes(definition, workloads, values)
            _, found = groups.setdefault(repr(changed.const_axes), (changed, {}))
            found |= {workload.uuid: workload for workload in resized}
        names = distinct_names(name, [changed.const_axes for changed, _ in groups.values()])
        return [
            (changed.model_copy(update={"name": new_name}), [*found.values()])
            for new_name, (changed, found) in zip(names, groups.values(), strict=True)
        ]

    def _derived_again(self, definition: Definition, sizes: Sizes) -> _Problem:
        """For one that came from a reference file: the file's cases that have its dtypes."""
        name, source = definition.name, written_reference(definition)
        reference = Reference(name, name, source, definition.reference_files)
        problem = self._of_reference(reference, sizes, None)
        dtypes = [spec.dtype for spec in definition.inputs.values()]
        alike = [e for e in problem if [spec.dtype for spec in e[0].inputs.values()] == dtypes]
        if len(alike) == 1:
            return [(alike[0][0].model_copy(update={"name": name}), alike[0][1])]
        return alike or problem

    def _of_reference(self, reference: Reference, sizes: Sizes, limit_s: float | None) -> _Problem:
        if task := reference.task:
            changed = gpu_mode.with_values(task, combinations(sizes)) if sizes else task
            return [gpu_mode.problem_of(changed)]
        key = digest([reference.name, reference.source, {**reference.files}, {**sizes}])
        if (problem := self._derived.get(key)) is not None:
            return problem
        with self._deriving:  # threads that bring the same reference derive it once
            try:
                problem = self._derived.get(key) or [*self._derive(reference, sizes, limit_s)]
            except InputError as error:
                _, main = reference_sources(reference.source, reference.files)
                words = str(error).removeprefix(f"{main}:")
                gap = "" if words[:1].isdigit() else " "  # a line's number follows at once
                raise InputError(f"{reference.origin}:{gap}{words}") from None
            if len(self._derived) >= _MOST_REFERENCES:
                del self._derived[next(iter(self._derived))]
            self._derived[key] = problem
        return problem

    def _derive(
        self, reference: Reference, sizes: Sizes, limit_s: float | None
    ) -> Iterator[tuple[Definition, list[Workload]]]:
        """Each value of a constant makes another file, and each file is derived by itself."""
        is_problem, files = kernelbench.is_problem(reference.source), {**reference.files}
        if is_problem and re.search(r"^CASES\b", reference.source, re.MULTILINE):
            raise InputError("a KernelBench problem has no CASES; vary its constants with --size")
        constants = constants_in(reference.source) if sizes else []
        keywords = {name: values for name, values in sizes.items() if name not in constants}
        for name in keywords if is_problem else ():
            raise InputError(
                f'has no size "{name}"; name one of {", ".join(constants) or "its constants"}'
            )
        variants = combinations({name: sizes[name] for name in sizes if name in constants})
        for name, values in zip(distinct_names(reference.name, variants), variants, strict=True):
            source = with_constants(reference.source, values)
            if is_problem:
                definition = kernelbench.definition_from(name, source)
                definition.reference_files = files
                yield definition, [Workload(uuid=case_uuid(values), axes={})]
                continue
            assert self._coordinator is not None, "deriving runs the reference"
            order = Derive(name=name, source=source, files=files, sizes=combinations(keywords))
            derived = self._coordinator.derive(order, limit_s)
            self._imports |= derived.imports
            for definition in derived.definitions:
                listed = (t.workload for t in derived.workloads if t.definition == definition.name)
                yield definition, [_labelled(workload, values) for workload in listed]


def _add(dataset: TraceSet, definition: Definition, workloads: Sequence[Workload]) -> None:
    name = definition.name
    dataset.definitions[name] = definition
    dataset.workloads[name] = [Trace(definition=name, workload=w) for w in workloads]


def _labelled(workload: Workload, constants: Mapping[str, str]) -> Workload:
    if not constants:
        return workload
    keywords = [] if workload.uuid == ONLY_CASE else [workload.uuid]
    return workload.model_copy(update={"uuid": ",".join([case_uuid(constants), *keywords])})
