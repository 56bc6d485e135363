"""Takes a model's call of a tool, with whatever arguments, and never raises at it."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, ParamSpec, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Solution, Workload
from kernelgauge.formats.reading import explain, record_of

P = ParamSpec("P")

_UNFIT_FOR_A_COMMAND = re.compile(r"[\x00\ud800-\udfff]")


def answering_in_text(tool: Callable[P, str]) -> Callable[P, str]:
    """Holds the arguments to the tool's annotations, and returns a failure as "ERROR: ..."."""

    @functools.wraps(tool)
    def call(*args: P.args, **kwargs: P.kwargs) -> str:
        try:
            bound = _checked(tool, args, kwargs)
            return tool(*bound.args, **bound.kwargs)
        except (KernelgaugeError, OSError) as error:
            return f"ERROR: {error}"

    return call


def _checked(
    tool: Callable[..., str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    signature, hints = inspect.signature(tool), get_type_hints(tool)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{error}; it takes {', '.join(signature.parameters)}") from None
    for name, value in list(bound.arguments.items()):
        if value is None and signature.parameters[name].default is not signature.empty:
            del bound.arguments[name]  # models send null for what they mean to leave out
        else:
            bound.arguments[name] = _converted(name, value, hints[name])
    return bound


def _converted(name: str, value: Any, hint: Any) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    for record in (Solution, Workload):
        if record in get_args(hint) and not isinstance(value, (record, str)):
            return record_of(record, value, name)  # a model that follows the schema sends a dict
    try:
        value = TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{name}: {explain(error)}") from None
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and _UNFIT_FOR_A_COMMAND.search(text):
            raise InputError(f"{name}: holds a NUL or half of a surrogate pair; remove it")
    return value
