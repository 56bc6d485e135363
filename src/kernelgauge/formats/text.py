"""Reads text files as editors save them, within limits that make a refusal quick."""

import codecs
import contextlib
import io
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kernelgauge.errors import InputError

MOST_BYTES = 64 << 20
"""Of one record: a file, or one line of a file that holds many."""
LFS_POINTER = b"version https://git-lfs"

_USUAL_BYTES = 1 << 16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def wide_encoding(start: bytes) -> str | None:
    """The encoding of a file that begins so, if it is UTF-16 or UTF-32."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if len(start) >= 2 and start[:2].count(0) == 1:  # an ASCII character without a mark
        return "utf-16-le" if start[0] else "utf-16-be"
    return None


def read_text(path: Path) -> str:
    with _opened(path, io.DEFAULT_BUFFER_SIZE) as (file, encoding):
        data = file.read(_USUAL_BYTES)  # a read takes room for all that it asks for
        if len(data) == _USUAL_BYTES:
            data += file.read(MOST_BYTES + 1 - _USUAL_BYTES)
        if len(data) > MOST_BYTES:
            raise InputError(_too_large(path))
        return data.decode(encoding or "utf-8-sig")


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, by number, in UTF-8 and with any line end as a line feed."""
    with _opened(path, 1 << 20) as (file, encoding):
        for number, line in enumerate(_lines(file, encoding), 1):
            if len(line) > MOST_BYTES:
                raise InputError(_too_large(f"{path}:{number}"))
            if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                yield number, line


def _lines(file: BinaryIO, encoding: str | None) -> Iterator[bytes]:
    """UTF-8 is not decoded here, so a bad byte spoils only its own line."""
    if encoding:
        with io.TextIOWrapper(file, encoding) as text:
            yield from (line.encode() for line in iter(lambda: text.readline(MOST_BYTES + 1), ""))
        return
    while line := file.readline(MOST_BYTES + 1):
        if b"\r" in line and len(line) <= MOST_BYTES:
            yield from line.replace(b"\r\n", b"\n").replace(b"\r", b"\n").splitlines(keepends=True)
        else:
            yield line


@contextlib.contextmanager
def _opened(path: Path, buffer_bytes: int) -> Iterator[tuple[BinaryIO, str | None]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise InputError(f"{path}: is not a regular file; name one that is")
        with path.open("rb", buffering=buffer_bytes) as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                raise InputError(f'{path}: is a Git LFS pointer; run "git lfs pull"')
            file.seek(0)
            yield file, wide_encoding(start)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}); fix the path") from None
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _too_large(place: object) -> str:
    return f"{place}: is over the limit of {MOST_BYTES >> 20} MiB for one record; split or trim it"
