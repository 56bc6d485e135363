"""Text in, record out, or an error that gives the place, the field and the remedy."""

import json
from collections import Counter
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace, Workload, spellings

M = TypeVar("M", bound=BaseModel)

_FAULTS_SHOWN = 3
_UNION_TAGS = {"const", "var", "expr", "random", "scalar", "safetensors"}
_SPELLINGS: dict[type, Any] = {
    Definition: spellings.definition,
    Solution: spellings.solution,
    Trace: spellings.trace,
    Workload: spellings.workload,
}


def parse(model: type[M], text: str | bytes, place: str) -> M:
    """Read one JSON record. `place` is the file, with the line if it holds many records."""
    return record_of(model, data_of(text, place), place)


def data_of(text: str | bytes, place: str) -> Any:
    try:
        return from_json(text)
    except (ValueError, TypeError) as error:  # the latter for text that is not Unicode
        if "recursion limit" in str(error):
            raise InputError(f"{place}: is nested more than 200 levels deep; flatten it") from None
        raise InputError(f"{place}: is not valid JSON: {error}; fix the syntax there") from None


def repeated_keys(text: str | bytes) -> list[str]:
    """Those that an object of this valid JSON has more than once."""
    found: list[str] = []

    def note(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs):
            found.extend(key for key, n in Counter(key for key, _ in pairs).items() if n > 1)

    json.loads(text, object_pairs_hook=note, parse_int=str)  # int() refuses very long numbers
    return [*dict.fromkeys(found)]


def record_of(model: type[M], data: Any, place: str) -> M:
    """A record from JSON data, in any spelling whose meaning is clear."""
    try:
        if not isinstance(data, dict):
            raise InputError(f"is not a {model.__name__.lower()}; write an object, in braces")
        return model.model_validate(_SPELLINGS.get(model, dict)(data))
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def explain(error: ValidationError) -> str:
    faults = error.errors(include_url=False)
    lines = [_explain_one(fault) for fault in faults[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        lines.append(f"and {len(faults) - _FAULTS_SHOWN} more")
    return " | ".join(lines)


def _explain_one(fault: ErrorDetails) -> str:
    path = [str(part) for part in fault["loc"]]
    # Pydantic puts a union's tag after the key, as in axes.rows.var; the file has no such level.
    field = ".".join(
        part
        for depth, part in enumerate(path)
        if not (part in _UNION_TAGS and depth >= 2 and path[depth - 2] in ("axes", "inputs"))
    )
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] == "json_invalid":
        message = f"{message.replace('Invalid', 'is not valid')}; fix the syntax there"
    elif fault["type"] == "missing":
        message = "is missing; add it"
    elif fault["type"] == "extra_forbidden":
        message = "is not a known key; correct its spelling or remove it"
    elif fault["type"] != "value_error":
        found = json.dumps(fault["input"], default=str, ensure_ascii=False, skipkeys=True)
        message = f"{message}, not {found if len(found) <= 60 else found[:57] + '...'}"
    return f"{field}: {message}" if field else message
