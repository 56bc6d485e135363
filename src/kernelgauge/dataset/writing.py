"""Writes into a dataset so that a kill, a full disk or a second writer loses nothing."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from io import FileIO
from pathlib import Path

from filelock import FileLock

from kernelgauge.dataset.layout import definition_file, solution_file
from kernelgauge.errors import StorageError
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.text import LFS_POINTER, wide_encoding

_SCAN_BYTES = 1 << 16


def write_definition(root: Path, definition: Definition) -> None:
    _write(root, definition_file(definition), definition)


def write_solution(root: Path, definition: Definition, solution: Solution) -> None:
    _write(root, solution_file(definition, solution), solution)


def _write(root: Path, place: Path, record: Definition | Solution) -> None:
    with writing(root, place) as path:
        replace(path, f"{record.model_dump_json(indent=2)}\n".encode())


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """Write each text, byte for byte, at its path under `folder`."""
    try:
        for name, text in texts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
    except OSError as error:
        raise StorageError(f"{folder}: can't be written ({error}); name another folder") from None


def replace(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f"{path.name}.part")
    draft.unlink(missing_ok=True)  # a link there would be followed
    draft.write_bytes(data)
    draft.replace(path)


def append(root: Path, place: Path, traces: Sequence[Trace]) -> None:
    """Add whole lines, flushed to the disk, or none at all."""
    data = "".join(f"{trace.model_dump_json()}\n" for trace in traces).encode()
    with writing(root, place) as path, FileIO(_in_utf8(path), "a+") as file:
        separator = _mend_last_line(file, path)
        size = file.seek(0, os.SEEK_END)
        try:
            rest = memoryview(separator + data)
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(size)
            raise


@contextlib.contextmanager
def writing(root: Path, place: Path) -> Iterator[Path]:
    """Hold the dataset's lock, with the folder of `place` made."""
    path = root / place
    lock = root / ".kernelgauge.lock"
    try:
        for written in (path, path.with_name(f"{path.name}.torn"), lock):
            if not Path(os.path.realpath(written)).is_relative_to(os.path.realpath(root)):
                raise OSError(f"a link on the way to {written} leads out of the dataset")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            yield path
    except OSError as error:
        raise StorageError(
            f"{path}: can't be written ({error.strerror or error}). What was stored before is "
            "intact; free space, or fix the permissions or the link; a run goes on with --resume"
        ) from error


def is_torn(line: bytes) -> bool:
    """Whether a last line without a line end stops in mid-record."""
    try:
        json.loads(line)  # reads a byte order mark too
    except (ValueError, RecursionError):
        return bool(line.strip())
    return False


def _in_utf8(path: Path) -> Path:
    """Save a file again that an editor has made UTF-16, so that new lines can follow."""
    with path.open("a+b") as file:
        file.seek(0)
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise StorageError('it is a Git LFS pointer; run "git lfs pull"')
    if encoding := wide_encoding(start):
        try:
            replace(path, path.read_bytes().decode(encoding).encode())
        except UnicodeError:
            raise StorageError("it is not text; move it away") from None
    return path


def _mend_last_line(file: FileIO, path: Path) -> bytes:
    """Move a torn last line to `<file>.torn`, and return what must precede a new line."""
    start, tail = file.seek(0, os.SEEK_END), b""
    while start and b"\n" not in tail:
        size = min(start, _SCAN_BYTES + len(tail))
        start = file.seek(start - size)
        tail = file.read(size) + tail
    line = tail.replace(b"\r", b"\n").rpartition(b"\n")[2]
    if not is_torn(line):
        return b"\n" if line else b""
    with path.with_name(f"{path.name}.torn").open("ab") as aside:
        aside.write(line + b"\n")
    file.truncate(start + len(tail) - len(line))
    return b""
