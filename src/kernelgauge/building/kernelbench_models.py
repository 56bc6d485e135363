"""Turns a KernelBench solution, which is a class, into an ordinary one."""

from importlib.resources import files

from kernelgauge.dataset.kernelbench import SOLUTION_CLASS
from kernelgauge.errors import BuildError
from kernelgauge.formats import Definition, Solution, SourceFile
from kernelgauge.formats.definition import conventions

_ENTRY = """import importlib.util
import sys

from kernelgauge.building.python import load_module
from kernelgauge.formats.base import digest

from . import kernelgauge_weights

# In a package of its own, since its neighbours may have the names of the solution's.
kernelgauge_problem = load_module({problem!r}, "kernelgauge_problem.py", digest(__name__))

# As in KernelBench, the solution sees the problem's names.
spec = importlib.util.find_spec({module!r}, __package__)
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
vars(module).update({{k: v for k, v in vars(kernelgauge_problem).items() if k[:2] != "__"}})
spec.loader.exec_module(module)
if not hasattr(module, {name!r}):
    raise NameError("it defines no class {name}; give its model that name")
run = kernelgauge_weights.as_function(module.{name}, kernelgauge_problem)
"""


def with_model_as_function(solution: Solution, definition: Definition) -> Solution:
    """The solution as it is, unless its entry point is a KernelBench problem's `ModelNew`."""
    if solution.get_entry_symbol() != SOLUTION_CLASS:
        return solution
    if not conventions(definition).has_models:
        raise BuildError(
            f"spec.entry_point: {SOLUTION_CLASS} solves a KernelBench problem, which "
            f'"{definition.name}" is not; name a function'
        )
    entry = solution.get_entry_path()
    # No import can name a file such as kernel.v2.py.
    renamed = entry.with_name(entry.stem.replace(".", "_") + entry.suffix)
    module = "." + ".".join(renamed.with_suffix("").parts)
    texts = {str(renamed) if s.path == str(entry) else s.path: s.content for s in solution.sources}
    problem = {**definition.reference_files, "kernelgauge_problem.py": definition.reference}
    texts |= {
        "kernelgauge_weights.py": (files(__package__) / "same_weights.py").read_text("utf-8"),
        "kernelgauge_entry.py": _ENTRY.format(module=module, name=SOLUTION_CLASS, problem=problem),
    }
    spec = {"entry_point": "kernelgauge_entry.py::run", "destination_passing_style": False}
    return solution.model_copy(
        update={
            "spec": solution.spec.model_copy(update=spec),
            "sources": [SourceFile(path=path, content=text) for path, text in texts.items()],
        }
    )
