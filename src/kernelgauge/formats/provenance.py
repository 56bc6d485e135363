"""What decided a solution's behaviour besides its own sources.

The solution's process reports it, so every size is bounded.
"""

from typing import Annotated, Literal

from pydantic import Field

from kernelgauge.formats.base import Frozen, unwritten

MOST_ENTRIES = 2000
LONGEST_TEXT = 1000

_Text = Annotated[str, Field(max_length=LONGEST_TEXT)]
BuildPath = Literal["fast", "ordinary"]
FoundBy = Literal["name", "path"]


class ImportedFile(Frozen):
    """A file of the user's own code, outside the solution."""

    module: _Text | None
    """None if it was loaded by its path and not by `import`."""
    path: _Text
    found_by: FoundBy
    """`name` is by the process's own search path. `path` is by the solution's doing."""
    sha256: _Text


class TunedConfig(Frozen):
    """The configuration that a Triton autotuner launched for one of its keys."""

    kernel: _Text
    key: _Text
    config: _Text


class Built(Frozen):
    """A library that was compiled for the solution."""

    name: _Text
    """The extension's, or the file of the solution's entry point."""
    path: BuildPath
    reason: _Text | None = unwritten(None)
    """Why the fast path left it to the ordinary build."""


class Provenance(Frozen):
    imports: tuple[ImportedFile, ...] = unwritten((), max_length=MOST_ENTRIES)
    has_more_imports: bool = unwritten(False)
    configs: tuple[TunedConfig, ...] = unwritten((), max_length=MOST_ENTRIES)
    builds: tuple[Built, ...] = unwritten((), max_length=MOST_ENTRIES)
