"""Tells whether a cache entry's files are as they were made.

A library that is cut short ends the process that loads it with SIGBUS, and the kernel would be
blamed. A full disk, a power cut or a half-copied image can leave one.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kernelgauge.dataset.blobs import file_hash

_LIST = "checksums.json"
_LARGE_BYTES = 1 << 26
_BOOT = Path("/proc/sys/kernel/random/boot_id")


def record(folder: Path, files: Iterable[Path]) -> bool:
    """Returns whether they differ from those that were recorded before."""
    sums = {str(file.relative_to(folder)): _hash_of(file) for file in [*files] if file.is_file()}
    path, text = folder / _LIST, json.dumps(sums, sort_keys=True)
    if path.exists() and path.read_text() == text:
        return False
    path.write_text(text)
    return True


def are_recorded(folder: Path) -> bool:
    return (folder / _LIST).exists()


def match(folder: Path) -> bool:
    """False also if nothing was recorded."""
    try:
        sums = json.loads((folder / _LIST).read_bytes())
        return all(_hash_of(folder / name) == known for name, known in sums.items())
    except (OSError, ValueError, AttributeError):
        return False


def _hash_of(file: Path) -> str:
    """Reading a precompiled header would double a build's time. So a large file's hash is kept
    until the file is touched or the machine restarts, as it does after a power cut.
    """
    status = file.stat()
    if status.st_size < _LARGE_BYTES or not _BOOT.exists():
        return file_hash(file)
    state = f"{_BOOT.read_text()}{status.st_ino} {status.st_size} {status.st_ctime_ns}\n"
    note = file.with_name(f"{file.name}.hashed")
    with suppress(OSError, ValueError):
        if (text := note.read_text()).startswith(state) and text.endswith("."):
            return text[len(state) : -1]
    found = file_hash(file)
    with suppress(OSError):  # a read-only cache
        note.write_text(f"{state}{found}.")
    return found
