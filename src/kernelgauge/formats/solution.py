"""A Solution: source files that implement a definition, and how to call them."""

import hashlib
import re
from collections.abc import Mapping
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from kernelgauge.formats.base import Frozen, Model, Text, Texts, digest
from kernelgauge.supported import LANGUAGES

_LONGEST_FILE_NAME = 255
COMPILED_SUFFIXES = tuple(suffix for known in LANGUAGES.values() for suffix in known.suffixes)
_PYTHON_IMPORT = r"(?:^|;)[ \t]*(?:import (?:[\w. ]+,[ \t]*)*|from ){}\b"


class SupportedLanguages(str, Enum):
    PYTHON = "python"
    TRITON = "triton"
    TILELANG = "tilelang"
    CUDA = "cuda"
    CPP = "cpp"
    _ignore_ = "added"
    for added in LANGUAGES:  # those above are written out for type checkers
        if added.upper() not in vars():
            vars()[added.upper()] = added


class SupportedBindings(str, Enum):
    TVM_FFI = "tvm-ffi"
    TORCH = "torch"


class SourceFile(Model):
    path: Text
    content: Text

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        require_inside(path, "the solution")
        return path


def require_inside(path: str, whole: str) -> None:
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or not parts or "\0" in path:
        raise ValueError(f'"{path}" is no file inside {whole}; write a relative path without ".."')
    if any(len(part.encode()) > _LONGEST_FILE_NAME for part in parts):
        raise ValueError("is too long for a file's name; shorten it")


class CompileOptions(Model):
    """Flags that follow the defaults: for the C++ compiler, for nvcc and for linking."""

    model_config = ConfigDict(extra="forbid")  # a flag lost to a typo would change the binary

    cflags: list[str] = []
    cuda_cflags: list[str] = []
    ld_flags: list[str] = []


class BuildSpec(Model):
    language: SupportedLanguages
    target_hardware: list[str] = Field(min_length=1)
    entry_point: Text
    dependencies: Texts = []
    destination_passing_style: bool | None = None
    """Whether outputs arrive as arguments. Left out, it is inferred from the entry point."""
    binding: SupportedBindings | None = None
    """Left out, it is inferred from the sources."""
    compile_options: CompileOptions | None = None

    @field_validator("entry_point")
    @classmethod
    def _names_file_and_symbol(cls, entry_point: str) -> str:
        parts = entry_point.split("::")
        if len(parts) != 2 or not all(parts):
            symbol = parts[-1] if parts[-1].isidentifier() else "run"
            raise ValueError(
                f'"{entry_point}" should name a file and a function; write "main.py::{symbol}"'
            )
        return entry_point

    @model_serializer(mode="wrap")
    def _omit_unknown_style(self, write: SerializerFunctionWrapHandler) -> Any:
        data = write(self)
        if self.destination_passing_style is None:  # FlashInfer-Bench refuses a null here
            data.pop("destination_passing_style", None)
        return data


class Solution(Frozen):
    name: Text
    definition: Text
    author: Text
    spec: BuildSpec
    sources: list[SourceFile] = Field(min_length=1)
    description: str | None = None

    @model_validator(mode="after")
    def _sources_agree(self) -> "Solution":
        if [source.path for source in self.sources] == self.spec.entry_point.split("::")[:1]:
            return self  # the usual case, in a fraction of the time
        paths = [PurePosixPath(source.path) for source in self.sources]
        folders = {folder for path in paths for folder in path.parents}
        for path in paths:
            if paths.count(path) > 1 or path in folders:
                raise ValueError(f'sources: "{path}" is used twice; give each file its own path')
        if self.get_entry_source() is None:
            raise ValueError(
                f'spec.entry_point: "{self.get_entry_path()}" is not among the sources; '
                f"name one of {', '.join(map(str, paths))}"
            )
        return self

    def get_entry_path(self) -> Path:
        return Path(self.spec.entry_point.partition("::")[0])

    def get_entry_symbol(self) -> str:
        return self.spec.entry_point.partition("::")[2]

    def get_entry_source(self) -> SourceFile | None:
        entry = self.get_entry_path()
        return next((source for source in self.sources if Path(source.path) == entry), None)

    def hash(self) -> str:
        """FlashInfer-Bench's SHA-1, which equality uses. It leaves out the calling style."""
        spec = self.spec
        parts = [self.definition, spec.language.value, spec.entry_point]
        parts += [spec.binding.value if spec.binding else "", *spec.dependencies]
        parts += [part for source in self.sources for part in (source.path, source.content)]
        return hashlib.sha1("".join(parts).encode(), usedforsecurity=False).hexdigest()

    def with_unique_name(self) -> "Solution":
        return self.model_copy(update={"name": f"{self.name}_{self.hash()[:8]}"})

    def __eq__(self, other: object) -> bool:
        return self.hash() == other.hash() if isinstance(other, Solution) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.hash())


def sources_of(texts: Mapping[str, str]) -> list[dict[str, str]]:
    """A solution's `sources`, from texts by path. The format has no empty file."""
    return [{"path": path, "content": text or "\n"} for path, text in texts.items()]


def language_of(sources: Mapping[str, str]) -> str:
    suffixes = {PurePosixPath(path).suffix for path in sources}
    for name, language in LANGUAGES.items():
        if suffixes.intersection(language.suffixes):
            return name
    text = "\n".join(sources.values())
    hosted = (n for n in ("tilelang", "triton") if re.search(_PYTHON_IMPORT.format(n), text, re.M))
    return next(hosted, "python")


def solution_hash(solution: Solution) -> str:
    """Covers all that decides what runs, and no name or description. Results store it."""
    spec = solution.spec
    build = [spec.language.value, spec.entry_point, spec.binding, spec.dependencies]
    sources = sorted((source.path, source.content) for source in solution.sources)
    options = [spec.compile_options.model_dump()] if spec.compile_options else []
    return digest([build, spec.destination_passing_style, sources, *options])
