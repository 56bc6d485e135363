"""Text in, record out, or an error that gives the place, the field and the remedy."""

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from kernelgauge.errors import InputError

M = TypeVar("M", bound=BaseModel)

_FAULTS_SHOWN = 3
_UNION_TAGS = {"const", "var", "random", "scalar", "safetensors"}


def parse(model: type[M], text: str | bytes, place: str) -> M:
    """Read one JSON record. `place` is the file, with the line if it holds many records."""
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from None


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
