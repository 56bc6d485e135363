"""`pack --reference`: adds a reference file's definitions and workloads to a dataset, and a
kernel as a solution of each."""

import logging
from pathlib import Path

from kernelgauge.dataset.layout import definition_file, solution_file, workloads_file
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import (
    replace,
    require_new_folder,
    write_definition,
    write_solution,
    writing,
)
from kernelgauge.errors import InputError
from kernelgauge.evaluating.cases import GENERATOR, is_case
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import definition_hash, parameters_of

_log = logging.getLogger(__name__)


def open_for_packing(root: Path) -> TraceSet:
    """The dataset there, which is empty if the folder is new."""
    if (root / "definitions").is_dir():
        return TraceSet.from_path(root)
    require_new_folder(root, "name a dataset that has definitions/, or a new folder")
    return TraceSet(root)


def add_to_dataset(stored: TraceSet, new: TraceSet, stem: str) -> list[Path]:
    """Returns the files written. They replace what was packed from the same reference before.

    The definitions' names begin with `stem`, and what follows is added to the solutions' too.
    """
    root, written = stored.root, []
    assert root is not None, "it was opened from a folder"
    solutions = {
        name: solution.model_copy(update={"name": solution.name + name.removeprefix(stem)})
        for name, (solution,) in new.solutions.items()
    }
    for name, definition in new.definitions.items():  # nothing is written unless all can be
        if name in stored.definitions:
            _require_same_operator(root, stored.definitions[name], definition)
        solution = solutions[name]
        namesake = stored.get_solution(solution.name)
        if namesake and (namesake.definition, namesake.author) != (name, solution.author):
            raise InputError(
                f'{root}: has a solution "{solution.name}" already, of "{namesake.definition}" '
                f"by {namesake.author}; give this one another --name"
            )
    for name, definition in new.definitions.items():
        old = stored.definitions.get(name)
        if old and stored.traces.get(name) and definition_hash(old) != definition_hash(definition):
            _log.warning('"%s" has changed, so its results no longer count; run them again', name)
        write_definition(root, definition)
        added_by_user = [t for t in stored.workloads.get(name, ()) if not is_case(t.workload)]
        lines = (f"{trace.model_dump_json()}\n" for trace in new.workloads[name] + added_by_user)
        with writing(root, workloads_file(definition)) as path:
            replace(path, "".join(lines).encode())
        write_solution(root, definition, solutions[name])
        written += [definition_file(definition), workloads_file(definition)]
        written.append(solution_file(definition, solutions[name]))
    return [root / place for place in written]


def _require_same_operator(root: Path, old: Definition, new: Definition) -> None:
    """Many reference files are called ref.py, and one must not replace another's definition."""
    is_packed = old.custom_inputs_entrypoint == GENERATOR and old.op_type == new.op_type
    if not is_packed or parameters_of(old) != parameters_of(new):
        raise InputError(
            f'{root}: has another definition called "{old.name}"; '
            "give this one a name with --definition"
        )
