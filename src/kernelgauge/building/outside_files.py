"""The user's files outside a solution that went into its library, such as headers under `-I`.

The cache's key can't cover them, because only the compiler knows which they are.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from kernelgauge.building.cache import cache_root

_RECORD = "outside.json"


def record(folder: Path, link_flags: Sequence[str]) -> None:
    """Note the state of the files in the compilers' dependency lists, and of static libraries."""
    text = "\n".join(path.read_text(errors="replace") for path in folder.glob("*.d"))
    names = [name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", text)]
    names += [flag for flag in link_flags if flag.endswith((".a", ".o"))]
    searched = [flag[2:] for flag in link_flags if flag.startswith("-L")]
    names += [f"{at}/lib{flag[2:]}.a" for flag in link_flags if flag[:2] == "-l" for at in searched]
    own = str(cache_root())
    states = {name: _state(name) for name in names if name[0] == "/" and not name.startswith(own)}
    (folder / _RECORD).write_text(json.dumps(states))


def is_unchanged(folder: Path) -> bool:
    try:
        states = json.loads((folder / _RECORD).read_text())
    except (OSError, ValueError):
        return False
    return all(_state(name) == state for name, state in states.items())


def _state(name: str) -> list[int] | None:
    try:
        status = Path(name).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
