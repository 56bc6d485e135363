"""A binding: which calls of a target a definition stands for, and how its results go back.

A dataset keeps each definition's in `bindings/<op_type>/<definition>.json`.
"""

import ast
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from kernelgauge.dataset.layout import files_in, place_of
from kernelgauge.dataset.writing import replace, writing
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition
from kernelgauge.formats.base import Frozen, Model, versioned
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.reading import parse

_VERSION = 1


def _is_python(source: str) -> str:
    try:
        ast.parse(f"({source})" if ":=" in source else source)
    except SyntaxError:
        raise ValueError("is not valid Python; delete the file, and trace again") from None
    return source


_Source = Annotated[str, AfterValidator(_is_python)]


class Binding(Frozen):
    """All but `target`, `ones` and `autocast` is Python, over the call's `args` and `kwargs`."""

    target: str
    checks: tuple[_Source, ...]
    """All must hold, in this order. They name the values that they reach."""
    inputs: tuple[_Source, ...]
    """The definition's, in order."""
    updates: tuple[_Source, ...]
    """Statements that store the kernel's `outputs` where the original would."""
    result: _Source
    ones: tuple[str, ...] = ()
    """The variable axes that are 1 in its calls. The others are larger."""
    autocast: str | None = None
    """The kind of device for which its calls have autocast on. Its kernel runs with that off."""


class Stored(Model):
    version: Annotated[int, versioned(_VERSION)]
    definition: str
    definition_hash: str
    bindings: list[Binding]


def _read(path: Path) -> Stored:
    try:
        return parse(Stored, path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}); fix or remove it") from None


def read_bindings(root: Path) -> list[Stored]:
    return [_read(path) for path in files_in(root / "bindings", ".json")]


def targets_of(root: Path, definitions: Collection[str]) -> tuple[str, ...]:
    wanted = (stored for stored in read_bindings(root) if stored.definition in definitions)
    return (*dict.fromkeys(binding.target for stored in wanted for binding in stored.bindings),)


def add_bindings(root: Path, definition: Definition, bindings: Sequence[Binding]) -> None:
    content_hash = definition_hash(definition)
    with writing(root, Path(f"bindings/{place_of(definition)}.json")) as path:
        known = _read(path) if path.exists() else None
        kept = known.bindings if known and known.definition_hash == content_hash else []
        stored = Stored(
            version=_VERSION,
            definition=definition.name,
            definition_hash=content_hash,
            bindings=[*dict.fromkeys([*kept, *bindings])],
        )
        replace(path, f"{stored.model_dump_json(indent=2)}\n".encode())
