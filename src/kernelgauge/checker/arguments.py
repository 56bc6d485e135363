"""What `check` is given, as a solution, a reference, sizes and settings."""

import dataclasses
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelgauge.authoring import packing
from kernelgauge.authoring.references import Reference, read_reference
from kernelgauge.dataset.gpu_mode import entry_in
from kernelgauge.dataset.kernelbench import SOLUTION_CLASS, is_problem
from kernelgauge.errors import InputError, suggestion
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.formats import Solution
from kernelgauge.formats.reading import explain

Code = Callable[..., Any] | str | os.PathLike[str]
"""A callable, a path or source text."""

_PATH = re.compile(r"[^\n(]*\.(py|json|cu|cpp|cc|cxx|c|ya?ml)|[\w./~-]+")
# A definition's reference must have these. The loader that follows gives them their values.
_PLACEHOLDERS = {
    "run": "def run(*inputs): ...\n",
    "Model": "Model = None\ndef get_inputs(): ...\n",
}
_NOT_FOR_ONE_KERNEL = {"definitions", "solutions"}


def config_of(settings: Mapping[str, Any]) -> BenchmarkConfig:
    """From its fields, and `device` and `timeout` as the command line has them."""
    known = [*(BenchmarkConfig.model_fields.keys() - _NOT_FOR_ONE_KERNEL), "device", "timeout"]
    for name in (name for name in settings if name not in known):
        raise InputError(f"{name}: is no setting; {suggestion(name, known)}")
    try:
        return BenchmarkConfig(**as_fields(settings))
    except ValidationError as error:
        raise InputError(explain(error)) from None


def as_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(settings)
    if (device := fields.pop("device", None)) is not None:
        fields["devices"] = str(device).split(",")
    if (timeout := fields.pop("timeout", None)) is not None:
        fields["timeout_seconds"] = timeout
    return fields


def reference_of(
    given: Code, inputs: Callable[..., Any] | None, cases: object, as_given: object
) -> Reference:
    """The last three take the place of the file's `get_inputs`, `CASES` and `AS_GIVEN`."""
    if inputs is not None and not callable(inputs):
        raise InputError(
            "inputs: should be a function, which is called for new values each time; "
            "write, say, inputs=lambda: [torch.randn(64, 4096)]"
        )
    objects: dict[str, Any] = {"get_inputs": inputs, "CASES": cases, "AS_GIVEN": as_given}
    if path := _path_in(given, "reference"):
        reference = read_reference(path)
    elif isinstance(given, str):
        reference = Reference("reference", "reference", given)
    else:
        assert callable(given), "anything else was refused"
        if inputs is None:
            raise InputError(
                "inputs: a callable reference needs a function that returns its arguments; "
                "add, say, inputs=lambda: [torch.randn(64, 4096)]"
            )
        symbol = "Model" if _is_model(given) else "run"
        objects[symbol] = _as_function(given)
        if symbol == "Model":  # as in a KernelBench problem, this lies beside the class
            home = sys.modules.get(given.__module__)
            objects["get_init_inputs"] = getattr(home, "get_init_inputs", None)
        reference = Reference(_name_of(given, "reference"), "reference", _PLACEHOLDERS[symbol])
    if cases is not None and is_problem(reference.source):
        raise InputError("cases: a KernelBench problem has none; vary its constants with sizes")
    if not (objects := {name: value for name, value in objects.items() if value is not None}):
        return reference
    if reference.task:
        raise InputError("inputs, cases: a task has its own; vary them with sizes")
    from kernelgauge.authoring.pickling import pickled  # it imports torch

    loader, files, _ = pickled(objects, "reference")
    source = f"{reference.source}\n{loader}"
    return dataclasses.replace(reference, source=source, files={**reference.files, **files})


def solution_of(given: Code, entry: str | None, reference: Code, against: Reference) -> Solution:
    if path := _path_in(given, "kernel"):
        beside = _path_in(reference, "reference")
        return packing.solution_from(path, definition=against.name, entry=entry, reference=beside)
    if isinstance(given, str):
        texts = {f"kernel{packing.suffix_of(given)}": given}
        entry = entry or (entry_in([given]) if against.task else None)
        return packing.solution_of_texts(texts, "kernel", against.name, entry)
    if entry is not None:
        raise InputError("entry: names a function in a file or in source text; drop it")
    if _is_model(given) and not is_problem(against.source):
        raise InputError(
            "kernel: is a class, and the reference is no KernelBench problem; give an instance"
        )
    from kernelgauge.authoring.pickling import pickled

    symbol = SOLUTION_CLASS if _is_model(given) else "run"
    loader, files, has_triton = pickled({symbol: _as_function(given)}, "kernel")
    return packing.solution_of_texts(
        {"main.py": loader, **files},
        _name_of(given, "kernel"),
        against.name,
        f"main.py::{symbol}",
        language="triton" if has_triton else "python",
    )


def _path_in(given: object, subject: str) -> Path | None:
    """Text is a path if it looks like one, or if it is one line that names a file."""
    if isinstance(given, os.PathLike):
        return Path(given)
    if isinstance(given, str):
        is_path = _PATH.fullmatch(given) or os.path.exists(given)  # noqa: PTH110 - it never raises
        return Path(given).expanduser() if is_path else None
    if not callable(given):
        raise InputError(
            f"{subject}: is a {type(given).__name__}; give a callable, a path or source text"
        )
    return None


def _is_model(given: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and inspect.isclass(given) and issubclass(given, torch.nn.Module))


def _as_function(given: Any) -> Any:
    torch = sys.modules.get("torch")
    is_function = torch and inspect.isclass(given) and issubclass(given, torch.autograd.Function)
    return given.apply if is_function else given


def _name_of(given: Any, default: str) -> str:
    inner = getattr(given, "func", given)  # of a partial
    name = str(getattr(inner, "__name__", type(inner).__name__))
    return name if name.isidentifier() else default
