"""GPU MODE's tasks, each a folder with a `task.yml`, and their submissions. No code of theirs runs.

A task loads without its tensors, which only running it on each case can tell: see
`evaluating.sizing`.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, JsonValue, ValidationError

from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.reading import Collector
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace, Workload
from kernelgauge.formats.definition import ADDED_BELOW
from kernelgauge.formats.reading import explain, record_of
from kernelgauge.formats.solution import language_of, sources_of
from kernelgauge.formats.text import read_text
from kernelgauge.formats.yaml_text import read_yaml

TASK_FILES = ("task.yml", "task.yaml")
ENTRY = "custom_kernel"
REFERENCE_ENTRY = "ref_kernel"

_REFERENCE, _SUBMISSION = "reference.py", "submission.py"
_NEEDED = (REFERENCE_ENTRY, "generate_input", "check_implementation")
_LEADERBOARD = re.compile(r"^#!POPCORN leaderboard +(\S+)", re.MULTILINE | re.IGNORECASE)
_AMD_GPU = re.compile(r"MI\d")
_LEVELS_TO_COMPETITION = 3
_ADAPTER = """
import reference
from kernelgauge.checking.generators import Unseeded

returned = {}


def run(data):
    result = reference.ref_kernel(data)
    returned["kind"] = type(result)
    return result


def kernelgauge_inputs(axes, device):
    case = {key: axes[key] for key in KEYWORDS if key in axes}
    case |= {key: CHOICES[key][case[key]] for key in case if key in CHOICES}
    with Unseeded():
        return {"data": reference.generate_input(**case)}


def kernelgauge_check(inputs, found, expected):
    kind, values = returned["kind"], [found[name] for name in expected]
    output = values if kind is list else tuple(values) if issubclass(kind, tuple) else values[0]
    answer = reference.check_implementation(inputs["data"], output)
    # Older tasks return only the message, which is empty if all is well.
    is_right, message = answer if isinstance(answer, tuple) else (not answer, answer)
    return None if is_right else f"the task's check: {message or 'rejected'}"
"""

_Case = dict[str, JsonValue]
_Place = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class _File(BaseModel):
    name: _Place
    source: _Place


class _TaskFile(BaseModel):
    files: list[_File]
    lang: str | None = None
    description: str | None = None
    config: dict[str, Any] | None = None
    templates: dict[str, _Place] | None = None
    tests: list[_Case] | None = None
    benchmarks: list[_Case] | None = None
    gpus: list[str] | None = None
    multi_gpu: bool = False


class _Unsupported(InputError):
    def __init__(self, path: Path, name: str, why: str) -> None:
        super().__init__(f"{path}: {name} is skipped: it {why}; choose another task")
        self.name, self.why = name, why


@dataclass(frozen=True)
class Task:
    path: Path
    name: str
    competition: str
    description: str | None
    files: Mapping[str, str]
    """Those that its reference and a submission may import, by the names that they have there."""
    parts: Collection[Path]
    """Where its files, its evaluator and its templates lie. None of them is a submission."""
    tests: Sequence[_Case]
    benchmarks: Sequence[_Case]


def read_task(path: Path) -> Task:
    if not isinstance(data := _yaml_in(path), dict):
        raise InputError(f"{path}: is no task; give it the keys files, tests and benchmarks")
    try:
        about = _TaskFile.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    folder = Path(os.path.normpath(path.absolute().parent))
    competition, listing = _listing_of(folder)
    name = str(listing.get("name") or folder.name or "task")
    if why := _obstacle(about, listing.get("gpus"), folder):
        raise _Unsupported(path, name, why)
    places = {f.name: path.parent / f.source for f in about.files if f.source != "@SUBMISSION@"}
    evaluator = (about.config or {}).get("main", "eval.py")
    try:
        files = {name: read_text(place) for name, place in places.items() if name != evaluator}
    except InputError as error:
        raise InputError(f"{path}: files: {error}") from None
    if _REFERENCE not in files:
        raise InputError(f"{path}: files: has no {_REFERENCE}; add it")
    if lacking := [name for name in _NEEDED if not mentions(files[_REFERENCE], name)]:
        raise _Unsupported(path, name, f"needs its own evaluator, with no {lacking[0]} to call")
    if not (about.tests or about.benchmarks):
        raise InputError(f"{path}: has no tests and no benchmarks; add some")
    templates = [file for file in (about.templates or {}).values() if file != _SUBMISSION]
    parts = [*places.values(), *(path.parent / file for file in templates)]
    cases = about.tests or [], about.benchmarks or []
    return Task(path, name, competition, about.description, files, parts, *cases)


def mentions(source: str, name: str) -> bool:
    """By its text: a name may be imported or assigned, and a file that does not parse counts."""
    return bool(re.search(rf"\b{name}\b", source))


def entry_in(sources: Collection[str]) -> str:
    """A task's own reference can stand as its submission."""
    has_entry, has_reference = (
        any(mentions(source, name) for source in sources) for name in (ENTRY, REFERENCE_ENTRY)
    )
    return REFERENCE_ENTRY if has_reference and not has_entry else ENTRY


def with_values(task: Task, changes: Sequence[Mapping[str, str]]) -> Task:
    """Its cases under each of these, as a user types them. Those that differ only in their seeds
    then count once.
    """
    cases = [*task.benchmarks, *task.tests]
    known = dict.fromkeys(key for case in cases for key in case)
    changed: dict[str, _Case] = {}
    for texts in changes:
        for name in texts.keys() - known:
            raise InputError(f'{task.path}: has no size "{name}"; name one of {", ".join(known)}')
        try:
            values = {name: read_yaml(text, name) for name, text in texts.items()}
        except InputError:
            raise InputError(
                f"size {label_of(texts)}: is no value; write it as in task.yml"
            ) from None
        for case in cases:
            changed.setdefault(label_of(case | values | {"seed": 0}), case | values)
    return replace(task, tests=[], benchmarks=[*changed.values()])


def problem_of(task: Task) -> tuple[Definition, list[Workload]]:
    """Each keyword of the cases is an axis. One that is no size counts its values from 0."""
    cases = [*task.tests, *task.benchmarks]
    keywords = sorted({key for case in cases for key in case})
    choices = {
        key: [*dict.fromkeys(repr(case[key]) for case in cases if key in case)]
        for key in keywords
        if any(type(value := case.get(key, 0)) is not int or value < 0 for case in cases)
    }
    listed = ", ".join(f"{key!r}: [{', '.join(values)}]" for key, values in choices.items())
    about = {
        "name": task.name,
        "op_type": task.competition,
        "description": task.description,
        "axes": {key: {"type": "var"} for key in keywords},
        "inputs": {},
        "outputs": {},
        "reference": f"from math import inf, nan\n\nKEYWORDS = {keywords}\nCHOICES = {{{listed}}}"
        + ADDED_BELOW
        + _ADAPTER,
        "reference_files": task.files,
        "custom_inputs_entrypoint": "kernelgauge_inputs",
        "custom_check_entrypoint": "kernelgauge_check",
        "dialect": "gpu_mode",
    }
    definition, workloads = record_of(Definition, about, str(task.path)), {}
    for case in cases:
        axes = {k: choices[k].index(repr(v)) if k in choices else v for k, v in case.items()}
        uuid = (label_of(case) or "case") + ("" if case in task.benchmarks else ",#test")
        workloads[uuid] = Workload.model_validate({"uuid": uuid, "axes": axes})
    return definition, [*workloads.values()]


def collect(
    root: Path, collector: Collector, taken: Collection[Path] = (), only: Path | None = None
) -> list[Path]:
    """Add the tasks at any depth, or `only` that one, with their submissions."""
    paths = [only] if only else [p for p in files_in(root, *TASK_FILES) if p.name in TASK_FILES]
    tasks: dict[Path, Task] = {}
    skipped: dict[str, list[str]] = {}
    for path in paths:
        with collector.noting("definition"):
            try:
                tasks[path.parent] = _add_task(read_task(path), collector)
            except _Unsupported as error:
                skipped.setdefault(error.why, []).append(error.name)
    for why, names in skipped.items():
        words = f"skipped each task that {why}: {', '.join(names)}"
        collector.note("definition", f"{only or root}: {words}", is_error=False)
    folders = [path.parent for path in paths]
    for path, task, source in _submissions(root, folders, tasks, collector) if tasks else ():
        with collector.noting("solution"):
            collector.add_solution(_solution(path, source, task), path)
    return folders


def _yaml_in(path: Path) -> Any:
    return read_yaml(read_text(path), path)


def _listing_of(folder: Path) -> tuple[str, dict[str, Any]]:
    """The competition whose file, in a folder above, lists this task; and what it says of it."""
    for above in folder.parents[:_LEVELS_TO_COMPETITION]:
        directory = folder.relative_to(above).as_posix()
        for path in sorted(above.glob("*.yaml")):
            with contextlib.suppress(InputError, KeyError, TypeError):  # it is some other file
                for listing in _yaml_in(path)["problems"] if directory in read_text(path) else ():
                    if listing["directory"] == directory:
                        return path.stem, listing
    return "gpu_mode", {}


def _obstacle(about: _TaskFile, listed_gpus: object, folder: Path) -> str | None:
    if about.multi_gpu:
        return "needs several GPUs"
    gpus = about.gpus or (listed_gpus if isinstance(listed_gpus, list) else None)
    # Without its competition's file, only the folder says so: amd, amd_202602 and the like.
    is_in_amd = re.match("amd($|_)", folder.parent.name)
    if all(_AMD_GPU.match(str(gpu)) for gpu in gpus) if gpus else is_in_amd:
        return "is for AMD's GPUs"
    return "has its evaluator in CUDA" if about.lang == "cu" else None


def label_of(case: Mapping[str, object]) -> str:
    return ",".join(f"{key}={str(value).replace(', ', ',')}" for key, value in case.items())


def _add_task(task: Task, collector: Collector) -> Task:
    if task.name in collector.contents.definitions:
        task = replace(task, name=f"{task.path.absolute().parent.parent.name}_{task.name}")
    if task.name in collector.contents.definitions:
        raise InputError(f'{task.path}: the name "{task.name}" is taken; rename its folder')
    definition, workloads = problem_of(task)
    collector.add_definition(definition, task.path)
    for workload in workloads:
        collector.add_workload(Trace(definition=task.name, workload=workload), str(task.path))
    return task


def _submissions(
    root: Path, folders: Collection[Path], tasks: Mapping[Path, Task], collector: Collector
) -> Iterator[tuple[Path, Task, str]]:
    """Those in a task's folder or below it, and elsewhere those that name its leaderboard."""
    parts = {os.path.realpath(part) for task in tasks.values() for part in task.parts}
    by_name = {task.name: task for task in tasks.values()}
    for path in files_in(root, ".py"):
        if os.path.realpath(path) in parts or path.name.startswith(("template", "eval")):
            continue
        home = next((folder for folder in path.parents if folder in folders), None)
        with collector.noting("solution"):
            source = read_text(path)
            header = _LEADERBOARD.search(source)
            task = tasks.get(home) if home else by_name.get(header[1]) if header else None
            if task and (mentions(source, ENTRY) or path.name == _SUBMISSION):
                yield path, task, source
            elif not home and re.search(rf"^(def )?{ENTRY}\b", source, re.MULTILINE):
                remedy = 'move it into a task\'s folder, or begin it "#!POPCORN leaderboard NAME"'
                collector.note("solution", f"{path}: solves no task here; {remedy}")


def _solution(path: Path, source: str, task: Task) -> Solution:
    """Its author is its folder, or in the task's own folder its file."""
    is_beside, texts = path.parent == task.path.parent, {_SUBMISSION: source}
    author = path.stem if is_beside else path.absolute().parent.name
    spec = {
        "language": language_of(texts),
        "target_hardware": ["cuda"],
        "entry_point": f"{_SUBMISSION}::{ENTRY}",
        "destination_passing_style": False,
    }
    name = f"{task.name}_{path.stem}" if is_beside else f"{task.name}_{author}_{path.stem}"
    about = {"name": name, "definition": task.name, "author": author or "unknown"}
    return record_of(Solution, about | {"spec": spec, "sources": sources_of(texts)}, str(path))
