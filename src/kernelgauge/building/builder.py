"""`build`: a solution as a callable, made once per process."""

import errno
import importlib.util
import os
import re
import threading
from collections.abc import Callable
from typing import Any

from kernelgauge.building import python
from kernelgauge.building.runnable import Runnable
from kernelgauge.building.signature import takes_destinations
from kernelgauge.errors import BuildError, InputError, UnavailableError
from kernelgauge.formats import Definition, Solution, SupportedLanguages
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash

_PYTHON_HOSTED = {
    SupportedLanguages.PYTHON: "torch",
    SupportedLanguages.TRITON: "triton",
    SupportedLanguages.TILELANG: "tilelang",
}

_built: dict[str, Runnable] = {}
_building = threading.RLock()


def build(definition: Definition, solution: Solution) -> Runnable:
    """Load a solution into this process, unchecked. Equal contents give the same callable."""
    if solution.definition != definition.name:
        raise InputError(
            f'"{solution.name}" solves "{solution.definition}", not "{definition.name}"; '
            "pass its own definition"
        )
    key = digest([definition_hash(definition), solution_hash(solution)])
    with _building:
        if key not in _built:
            check_language(solution, on_gpu=True)
            function = _load(solution, key)
            style = takes_destinations(function, definition, solution.spec)
            _built[key] = Runnable(function, definition, style)
        return _built[key]


def build_reference(definition: Definition) -> Callable[..., Any]:
    sources = {"reference.py": definition.reference}
    with _building:
        return python.load(sources, "reference.py::run", definition_hash(definition))


def check_language(solution: Solution, on_gpu: bool) -> None:
    """Raise UnavailableError if no solution in this language could run here."""
    language = solution.spec.language
    if language not in _PYTHON_HOSTED:
        raise UnavailableError(
            f"{language.value} solutions can't be built; write it in Python or Triton"
        )
    package = _PYTHON_HOSTED[language]
    interpreted = package == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if package != "torch" and not (on_gpu or interpreted):
        remedy = "; set TRITON_INTERPRET=1 to check it on the CPU" * (package == "triton")
        raise UnavailableError(f"{language.value} needs a GPU{remedy}")
    if importlib.util.find_spec(package) is None:
        raise UnavailableError(f"{package} is not installed; run: pip install {package}")


def _load(solution: Solution, key: str) -> Callable[..., Any]:
    sources = {source.path: source.content for source in solution.sources}
    try:
        return python.load(sources, solution.spec.entry_point, key)
    except BuildError as error:
        blame_machine(error.__cause__, solution)
        raise


def blame_machine(error: BaseException | None, solution: Solution) -> None:
    """Raise UnavailableError if what stopped the solution is this machine's lack."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise UnavailableError(f"the disk is full ({error}); free space") from None
    if isinstance(error, RuntimeError) and "Failed to find C compiler" in str(error):
        raise UnavailableError("Triton needs a C compiler; install gcc") from None
    # Only a declared package counts: an undeclared one may be made up.
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    for dependency in solution.spec.dependencies:
        if missing and re.split(r"[^\w]", dependency)[0].lower() == missing.lower():
            raise UnavailableError(
                f"{missing} is not installed; run: pip install {dependency!r}"
            ) from None
