"""Writes datasets and output files so that a kill, a full disk or a second writer loses nothing."""

import codecs
import contextlib
import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from io import FileIO
from pathlib import Path

from filelock import FileLock

from kernelgauge.dataset.layout import definition_file, solution_file
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.text import LFS_POINTER, is_indented, is_torn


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


def replace(path: Path, data: bytes | memoryview) -> None:
    """The file appears whole or not at all."""
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a draft to fill, which reaches the new or empty `folder` only once it is whole."""
    require_new_folder(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", ".", folder) as draft:
            yield Path(draft)
            # A folder is a dataset once it has its definitions.
            for entry in sorted(Path(draft).iterdir(), key=lambda e: e.name == "definitions"):
                entry.rename(folder / entry.name)
    except OSError as error:
        raise StorageError(f"{folder}: can't be written ({error}); name another folder") from None


def append(root: Path, place: Path, traces: Sequence[Trace]) -> None:
    """Add whole lines in the file's encoding, flushed to the disk, or none at all."""
    text = "".join(f"{trace.model_dump_json()}\n" for trace in traces)
    with writing(root, place) as path, FileIO(path, "a+") as file:
        if is_indented(path):  # with a line after it, none of the file would load
            raise StorageError("it is indented JSON; rename it to end in .json")
        separator = _mend_last_line(file, path)
        data = (separator + text).encode(_append_encoding(file))
        size = file.seek(0, os.SEEK_END)
        try:
            rest = memoryview(data)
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


def _append_encoding(file: FileIO) -> str:
    """The file's codec, in the form that keeps its byte order and writes no second mark."""
    file.seek(0)
    start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise StorageError('it is a Git LFS pointer; run "git lfs pull"')
    encoding = json.detect_encoding(start).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        return encoding + ("-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be")
    return encoding


def _mend_last_line(file: FileIO, path: Path) -> str:
    """Move a torn last line to `<file>.torn`, and return what must precede a new line."""
    encoding = _append_encoding(file)
    newline, carriage_return = "\n".encode(encoding), "\r".encode(encoding)
    width = len(newline)
    start = file.seek(0, os.SEEK_END) // width * width
    while start:  # by whole code units: in UTF-16, other characters contain a newline's bytes
        file.seek(start - width)
        if file.read(width) in (newline, carriage_return):
            break
        start -= width
    file.seek(start)
    line = file.readall()
    if not is_torn(line, encoding):
        return "\n" if line else ""
    with path.with_name(f"{path.name}.torn").open("ab") as aside:
        aside.write(line + newline)
    file.truncate(start)
    return ""


def save_file(path: Path, data: bytes) -> None:
    """The file appears whole or not at all, with its folder made. No device is replaced by it."""
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder or a device")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, data)
    except (OSError, ValueError) as error:
        raise StorageError(f"{path}: can't be written ({error}); name another --output") from None


def require_new_folder(folder: Path, remedy: str = "name a new folder") -> None:
    """An empty one will do."""
    if draft := next(folder.glob(".*.part"), None):
        raise InputError(
            f"{draft}: is the draft of a command that still runs or was killed; "
            f"remove it, or {remedy}"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: is not empty; {remedy}")
