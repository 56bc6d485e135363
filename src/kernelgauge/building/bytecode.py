"""Keeps the bytecode of installed modules that have none beside them and can't be given any.

Many images are like that: uv compiles nothing, and `PYTHONDONTWRITEBYTECODE` is set or the folder
is read-only. Each new process then compiles torch again, which takes most of its import's time.
"""

import contextlib
import hashlib
import marshal
import os
import re
import sys
import zlib
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, source_hash
from pathlib import Path
from types import CodeType

from kernelgauge.building.cache_place import cache_root

KIND = "bytecode"
_CHECKSUM_BYTES = 4
_INSTALLED = re.compile(rf"{re.escape(str(Path(os.__file__).parent))}/|.*/(site|dist)-packages/")


def keep_bytecode() -> None:
    """For the rest of this process and its forks. Files are named by the source's own hash, since
    an image's files may all have the same time.
    """
    usual, python = SourceFileLoader.get_code, f"{sys.version} {sys.flags.optimize} {sys.prefix}"
    root = cache_root()
    folder = root / KIND / hashlib.sha256(os.fsencode(python)).hexdigest()[:32]

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path, may_rewrite = os.fspath(loader.path), type(loader) is not SourceFileLoader
        if may_rewrite or path.startswith(f"{root}/") or not _needs_keeping(path):
            return usual(loader, name)
        source = loader.get_data(path)
        file = folder / source_hash(os.fsencode(path) + b"\0" + source).hex()
        if (code := _read(file)) is None:
            _write(file, code := loader.source_to_code(source, path))
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def _needs_keeping(path: str) -> bool:
    """Never a solution's or a user's code, since the sandbox can read what is kept."""
    if not _INSTALLED.match(path):
        return False
    may_write = not sys.dont_write_bytecode and os.access(Path(path).parent, os.W_OK)
    return not (may_write or os.access(cache_from_source(path), os.R_OK))


def _read(file: Path) -> CodeType | None:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(data := stored[_CHECKSUM_BYTES:]):
            code: CodeType = marshal.loads(data)
            return code
    return None


def _write(file: Path, code: CodeType) -> None:
    data = marshal.dumps(code)
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_checksum(data) + data)


def _checksum(data: bytes) -> bytes:
    """Starts from 1, or a file of four zero bytes would pass as sound."""
    return zlib.crc32(data, 1).to_bytes(_CHECKSUM_BYTES, "little")
