"""KernelBench's problem files, and the `ModelNew` files that solve them. No code of theirs runs.

A problem loads without its tensors, which only running it can tell: see `evaluating.sizing`.
"""

import ast
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kernelgauge.dataset.layout import files_in
from kernelgauge.dataset.reading import Collector
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace, Workload
from kernelgauge.formats.definition import ADDED_BELOW, functions_in, written_reference
from kernelgauge.formats.record import Cast
from kernelgauge.formats.solution import language_of, sources_of
from kernelgauge.formats.text import read_text

SOLUTION_CLASS = "ModelNew"

_CAST_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
_MODULE = re.compile(r"^class \w+\(.*Module\)", re.MULTILINE)
_SAMPLE = re.compile(r"level_?(\d+)_problem_(\d+)")
# Appended, so that line numbers stay the problem's own.
_ADAPTER = '''

def kernelgauge_model(kind):
    """Seeded as KernelBench seeds it, in float32, and left in training mode."""
    import torch

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(42)
            arguments = get_init_inputs() if "get_init_inputs" in globals() else []
            torch.manual_seed(42)
            return kernelgauge_as_cast(kind(*arguments)), torch.get_rng_state()
    finally:
        torch.set_default_dtype(default)


def kernelgauge_as_cast(value):
    import torch

    is_float = torch.is_tensor(value) and value.is_floating_point()
    if "kernelgauge_cast" in globals() and (is_float or isinstance(value, torch.nn.Module)):
        return value.to(getattr(torch, kernelgauge_cast))
    return value


def kernelgauge_draw(device):
    import torch

    try:
        with torch.device(device):
            values = get_inputs()
    except (RuntimeError, TypeError):
        values = get_inputs()
    values = map(kernelgauge_as_cast, values)
    return [(value, isinstance(value, (torch.Tensor, bool, int, float))) for value in values]


def kernelgauge_inputs(axes, device):
    drawn = enumerate(kernelgauge_draw(device))
    return {f"input{place}": value for place, (value, is_input) in drawn if is_input}


kernelgauge_others = {}


def kernelgauge_arguments(inputs):
    """Arguments that are neither tensors nor numbers stay as first given."""
    import inspect, torch

    if not kernelgauge_others:
        kept, parameters = [], inspect.signature(Model.forward).parameters.values()
        # Drawing on the meta device imports sympy, which takes seconds.
        if len(parameters) != len(inputs) + 1 or any("*" in str(p)[:1] for p in parameters):
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            with torch.random.fork_rng(devices=gpus):
                drawn = enumerate(kernelgauge_draw("meta"))
            kept = [(at, v) for at, (v, is_input) in drawn if not is_input]
        if any(torch.is_tensor(v) and v.is_meta for v in torch.utils._pytree.tree_leaves(kept)):
            raise ValueError("get_inputs gives tensors within a container; give each by itself")
        kernelgauge_others["kept"] = kept
    arguments = list(inputs)
    for place, value in kernelgauge_others["kept"]:
        arguments.insert(place, value)
    return arguments


def kernelgauge_caller(model):
    import torch

    def call(*inputs):
        arguments = kernelgauge_arguments(inputs)
        with torch.no_grad():
            return model(*arguments)

    return call


kernelgauge_models = {}


def run(*inputs):
    import torch

    place = next(value.device for value in inputs if torch.is_tensor(value))
    is_wide = torch.get_default_dtype() is torch.float64
    if (place, is_wide) not in kernelgauge_models:
        model = kernelgauge_model(Model)[0].to(place)
        if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise ValueError("no solution can share a lazy module's weights; give it its sizes")
        model = model.double() if is_wide else model
        kernelgauge_models[place, is_wide] = kernelgauge_caller(model)
    return kernelgauge_models[place, is_wide](*inputs)
'''


@dataclass(frozen=True)
class _Problem:
    name: str
    path: Path
    level: int | None
    number: int | None


def is_problem(source: str) -> bool:
    return _defines(source, "Model") and "def get_inputs" in source


def is_solution(source: str) -> bool:
    return _defines(source, SOLUTION_CLASS)


def definition_from(name: str, source: str, op_type: str = "kernelbench") -> Definition:
    functions_in(source)  # raises on a syntax error, before the adapter is appended
    models = [n for n in ast.parse(source).body if getattr(n, "name", None) == "Model"]
    about = ast.get_docstring(models[0]) if models and isinstance(models[0], ast.ClassDef) else None
    return Definition(
        name=name,
        op_type=op_type,
        description=about and " ".join(about.split()),
        axes={},
        inputs={},
        outputs={},
        reference=source + ADDED_BELOW + _ADAPTER,
        custom_inputs_entrypoint="kernelgauge_inputs",
        dialect="kernelbench",
    )


def with_cast(problem: Definition, cast: Cast) -> Definition:
    """Its models and its floating-point inputs have this type. It has no tensors yet."""
    source = f'{written_reference(problem)}\nkernelgauge_cast = "{_CAST_TYPES[cast]}"'
    made = definition_from(problem.name, source, problem.op_type)
    return made.model_copy(update={"reference_files": problem.reference_files})


def workload_of(name: str) -> Trace:
    return Trace(definition=name, workload=Workload(uuid="get_inputs", axes={}))


def collect(
    root: Path, collector: Collector, taken: Collection[Path] = (), only: Path | None = None
) -> list[Path]:
    """Add the problems at any depth, or `only` that one, and their solutions. Takes no folder."""
    sources: dict[Path, str] = {}
    for path in files_in(root, ".py"):
        if not any(folder in taken for folder in path.parents):
            with collector.noting("definition"):
                sources[path] = read_text(path)
    solutions = {
        p: text for p, text in sources.items() if is_solution(text) or _SAMPLE.search(p.name)
    }
    problems: list[_Problem] = []
    for path in [*(path for path in sources if path not in solutions), *solutions]:
        # A solution that carries its problem along stands alone, unless it is named after one.
        if is_problem(sources[path]) and not (path in solutions and _named(path, problems)):
            problems.append(_problem(path, {problem.name for problem in problems}))
            if only in (None, path):
                with collector.noting("definition"):
                    _add_problem(problems[-1], sources[path], collector)
    for path, source in sources.items():
        if path not in solutions and path not in {problem.path for problem in problems}:
            if _named(path, problems):  # it gets a verdict for the class that it lacks
                solutions[path] = source
            elif problems and not only and _MODULE.search(source):
                words = f"is no problem, and has no {SOLUTION_CLASS}; give its class that name"
                collector.note("solution", f"{path}: {words}")
    names = Counter(path.name for path in solutions)
    for path, source in solutions.items():
        owner = _owner(path, problems)
        if owner and owner.name in collector.contents.definitions:
            collector.add_solution(_solution(path, source, owner.name, names[path.name] > 1), path)
        elif not only and (problems or is_solution(source)):
            words = "solves no problem here; name it level_L_problem_P_*.py, or after its problem"
            collector.note("solution", f"{path}: {words}")
    return []


def _defines(source: str, name: str) -> bool:
    """By its text, so that a solution that does not parse still gets its verdict."""
    return bool(re.search(rf"^(class {name}\b|{name} *=)", source, re.MULTILINE))


def _problem(path: Path, taken: set[str]) -> _Problem:
    folder = path.absolute().parent.name
    level, number = re.fullmatch(r"level_?(\d{1,9})", folder), re.match(r"(\d{1,9})_", path.name)
    name = f"{folder}_{path.stem}" if path.stem in taken else path.stem
    return _Problem(name, path, *(int(found[1]) if found else None for found in (level, number)))


def _add_problem(problem: _Problem, source: str, collector: Collector) -> None:
    op_type = f"level{problem.level}" if problem.level else "kernelbench"
    try:
        definition = definition_from(problem.name, source, op_type)
    except InputError as error:
        raise InputError(f"{problem.path}: {error}") from None
    collector.add_definition(definition, problem.path)
    collector.add_workload(workload_of(problem.name), str(problem.path))


def _named(path: Path, problems: list[_Problem]) -> _Problem | None:
    """The problem that a solution's file or folder is named after."""
    if sample := _SAMPLE.search(path.name):
        level, number = int(sample[1]), int(sample[2])
        numbered = [p for p in problems if p.number == number and p.level in (level, None)]
        if len(numbered) == 1:
            return numbered[0]
    names = (path.stem, path.parent.name)
    named = [p for p in problems if any(name.startswith(p.path.stem) for name in names)]
    return max(
        named,
        key=lambda p: (p.path == path, len(p.path.stem), p.path.parent.name in path.parts),
        default=None,
    )


def _owner(path: Path, problems: list[_Problem]) -> _Problem | None:
    if named := _named(path, problems):
        return named
    if _SAMPLE.search(path.name) and any(problem.number is not None for problem in problems):
        return None
    beside = [problem for problem in problems if problem.path.parent == path.parent]
    return next((group[0] for group in (beside, problems) if len(group) == 1), None)


def _solution(path: Path, source: str, problem: str, has_namesake: bool) -> Solution:
    """Its author is its folder, which KernelBench names after the run."""
    author, texts = path.absolute().parent.name or "unknown", {"kernel.py": source}
    spec = {
        "language": language_of(texts),
        "target_hardware": ["cuda"],
        "entry_point": f"kernel.py::{SOLUTION_CLASS}",
        "destination_passing_style": False,
    }
    name = f"{author}_{path.stem}" if has_namesake else path.stem
    about = {"name": name, "definition": problem, "author": author}
    return Solution.model_validate({**about, "spec": spec, "sources": sources_of(texts)})
