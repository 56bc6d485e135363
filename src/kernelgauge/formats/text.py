"""Reads text files as editors save them, within limits that make a refusal quick."""

import codecs
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kernelgauge.errors import InputError

MOST_BYTES = 64 << 20
"""Of one record: a file, or one line of a file that holds many."""
LFS_POINTER = b"version https://git-lfs"

# Opening a pipe would wait for ever, and Windows would translate line ends.
_OPEN_FLAGS = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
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
    try:
        descriptor, size = _open(path)
        try:
            if size > MOST_BYTES:
                raise InputError(_too_large(path))
            data = os.read(descriptor, size)
        finally:
            os.close(descriptor)
        return data.decode(_encoding(path, data) or "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise _unreadable(path, error) from None


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, by number, in UTF-8 and with any line end as a line feed."""
    try:
        with io.BufferedReader(io.FileIO(_open(path)[0]), 1 << 20) as file:
            for number, line in enumerate(_lines(file, _encoding(path, file.peek())), 1):
                if len(line) > MOST_BYTES:
                    raise InputError(_too_large(f"{path}:{number}"))
                if (line := line.removeprefix(codecs.BOM_UTF8)) and not line.isspace():
                    yield number, line
    except (OSError, UnicodeError) as error:
        raise _unreadable(path, error) from None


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


def _open(path: Path) -> tuple[int, int]:
    """A regular file's descriptor and size, in few system calls: a dataset can have very many."""
    descriptor = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise InputError(f"{path}: is not a regular file; name one that is")
    return descriptor, status.st_size


def _encoding(path: Path, start: bytes) -> str | None:
    if start.startswith(LFS_POINTER):
        raise InputError(f'{path}: is a Git LFS pointer; run "git lfs pull"')
    return wide_encoding(start)


def _unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, OSError):
        return InputError(f"{path}: can't be read ({error.strerror}); fix the path")
    return InputError(f"{path}: is not UTF-8 or UTF-16 text; save it as UTF-8")


def _too_large(place: object) -> str:
    return f"{place}: is over the limit of {MOST_BYTES >> 20} MiB for one record; split or trim it"
