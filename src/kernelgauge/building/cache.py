"""The build cache: folders named by a hash of all that made them, each whole or absent."""

import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from kernelgauge.building import bytecode, checksums
from kernelgauge.building.cache_place import cache_root as cache_root
from kernelgauge.errors import UnavailableError

KINDS = {
    "libraries": "compiled solutions",
    "headers": "torch's precompiled headers, and the binder",
    "objects": "the host and device halves of compiled files",
    "python": "Python solutions' and references' sources",
    "extensions": "what solutions build with torch's load_inline",
    "blobs": "recorded tensors that were sent to this node of a cluster",
    "peaks": "devices' measured bandwidth and arithmetic",
    "sizes": "KernelBench problems' shapes",
    "triton": "the hash of Triton's own files",
    bytecode.KIND: "installed Python modules that have no bytecode of their own",
}
"""The cache's folders, and what each holds."""
_BUILDS = ("libraries", "headers", "objects", "extensions", bytecode.KIND)
_LIMIT_VARIABLE, _USUAL_LIMIT_GB = "KERNELGAUGE_CACHE_LIMIT_GB", "20"
_IN_USE_S = 600  # a compiler may read a header for this long after it was looked up
_OUTSIDE_FILES = "outside.json"

read_only_roots: list[Path] = []
"""Other caches, in which a sandboxed process finds what its own lacks."""
_extension_locks: dict[Path, BaseFileLock] = {}


@dataclass(frozen=True)
class Usage:
    kind: str
    entries: int
    size_bytes: int


def find(kind: str, key: str, is_fresh: Callable[[Path], bool] = Path.is_dir) -> Path | None:
    """The folder for `key`, unless it is missing, stale or damaged."""
    folders = (root / kind / key for root in (cache_root(), *read_only_roots))
    return next((folder for folder in folders if _is_sound(folder, is_fresh)), None)


def _is_sound(folder: Path, is_fresh: Callable[[Path], bool]) -> bool:
    try:
        if not is_fresh(folder):
            return False
    except PermissionError:
        return False
    # Earlier releases kept no checksums. Their entries serve where they can't be made again.
    is_checked = checksums.are_recorded(folder) or os.access(folder, os.W_OK)
    if is_checked and not checksums.match(folder):
        return False
    with suppress(OSError):  # a read-only cache is never trimmed
        os.utime(folder)
    return True


def entry(
    kind: str,
    key: str,
    make: Callable[[Path], None],
    is_fresh: Callable[[Path], bool] = Path.is_dir,
) -> Path:
    """As `find`. If there is none, one process has `make` fill it; the others wait."""
    folder = cache_root() / kind / key
    if found := find(kind, key, is_fresh):
        return found
    with writable(), _lock(folder):
        if not _is_sound(folder, is_fresh):
            _remove(folder)  # with the drafts of builds that were killed
            draft = Path(tempfile.mkdtemp(prefix=f"{key}.draft-", dir=folder.parent))
            try:
                make(draft)
                checksums.record(draft, draft.rglob("*"))
                draft.chmod(0o755)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            if kind in ("libraries", "headers"):  # a library follows its objects
                _trim()
    return folder


def is_being_made(kind: str) -> bool:
    """Whether any process is at work on an entry. A killed one leaves its draft, but no lock."""
    for draft in (cache_root() / kind).glob("*.draft-*"):
        try:
            with _lock(draft.with_suffix("")).acquire(blocking=False):
                pass
        except OSError as error:
            if isinstance(error, Timeout):
                return True
    return False


def sources_root() -> Path:
    """Where Python solutions and references are imported from."""
    return cache_root() / "python"


@contextmanager
def extensions_folder(key: str) -> Iterator[Path]:
    """Give what this process builds with torch's `load_inline` a folder of its own.

    Torch keeps builds by the name that their author chose, and waits for ever on the lock file of
    one that was killed. Such a build is removed first, and so is a damaged one.
    """
    folder = cache_root() / "extensions" / key
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    with writable():
        held = (lock := _lock(folder)).acquire()
    with held:
        with writable():
            for extension in folder.glob("*/"):
                if (extension / "lock").exists() or not checksums.match(extension):
                    shutil.rmtree(extension, ignore_errors=True)
        _extension_locks[folder] = lock
        try:
            yield folder
        finally:
            del _extension_locks[folder]
            with writable():
                _record_extensions(folder)


@contextmanager
def extensions_unlocked() -> Iterator[None]:
    """For a long wait between two builds, within `extensions_folder` or not."""
    with ExitStack() as later:
        for folder, lock in [*_extension_locks.items()]:
            if lock.is_locked:  # by this thread
                with suppress(OSError):
                    _record_extensions(folder)
                lock.release()
                later.callback(lock.acquire)
        yield


def _record_extensions(folder: Path) -> None:
    has_grown = False
    for extension in filter(Path.is_dir, folder.glob("*")):
        has_grown |= checksums.record(extension, [*extension.glob("*.o"), *extension.glob("*.so")])
        os.utime(folder)  # marks it as used, for `_trim`
    if has_grown:
        _trim()


@contextmanager
def writable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"can't write the build cache ({error}); "
            "free space, or set KERNELGAUGE_CACHE_PATH to a writable folder"
        ) from None


def usage() -> list[Usage]:
    found = []
    for kind in KINDS:
        folder = cache_root() / kind
        entries = sum(not path.suffix for path in _entries_in(folder))
        found.append(Usage(kind, entries, _size_of(folder)))
    return found


def clear() -> None:
    """Remove every entry but those being built just now."""
    with writable():
        for kind in KINDS:
            for folder in {path.with_suffix("") for path in _entries_in(cache_root() / kind)}:
                _remove_if_unused(folder)


def _trim() -> None:
    """Remove the builds that were used longest ago, until all fit the limit."""
    text = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT_GB
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UnavailableError(f'{_LIMIT_VARIABLE} is "{text}"; set it to a number, such as 20')
    builds = []
    for folder in (path for kind in _BUILDS for path in _entries_in(cache_root() / kind)):
        with suppress(FileNotFoundError):  # another process has just removed it
            builds.append((folder.stat().st_mtime, _size_of(folder), folder.with_suffix("")))
    excess = sum(size for _, size, _ in builds) - float(text) * 1e9
    for _, size, folder in sorted(builds):
        if excess > 0 and _remove_if_unused(folder, _IN_USE_S):
            excess -= size


def _size_of(folder: Path) -> int:
    size = 0
    for file in (Path(at, name) for at, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):  # a running build's
            size += file.stat().st_size
    return size


def _remove_if_unused(folder: Path, for_s: float = -math.inf) -> bool:
    with suppress(Timeout), _lock(folder).acquire(blocking=False):
        if not folder.exists() or time.time() - folder.stat().st_mtime > for_s:
            _remove(folder)
            return True
    return False


def _entries_in(folder: Path) -> list[Path]:
    """Only what is named like a key: the root may be a folder that holds other things too."""
    return [path for path in folder.glob("[0-9a-f]" * 32 + "*") if len(path.stem) == 32]


def _lock(folder: Path) -> FileLock:
    locks = cache_root() / "locks"
    for needed in (folder.parent, locks):
        needed.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / folder.name)


def _remove(folder: Path) -> None:
    if folder.is_dir():  # renamed first, so that no reader sees half of it
        folder.rename(tempfile.mkdtemp(prefix=f"{folder.name}.draft-", dir=folder.parent))
    for draft in folder.parent.glob(f"{folder.name}.draft-*"):
        shutil.rmtree(draft, ignore_errors=True)


def record_outside_files(folder: Path, link_flags: Sequence[str]) -> None:
    """Note the state of the user's headers and static libraries that went into a library.

    The key can't cover them, because only the compiler knows which they are.
    """
    text = "\n".join(path.read_text(errors="replace") for path in folder.glob("*.d"))
    names = [name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", text)]
    names += [flag for flag in link_flags if flag.endswith((".a", ".o"))]
    searched = [flag[2:] for flag in link_flags if flag.startswith("-L")]
    names += [f"{at}/lib{flag[2:]}.a" for flag in link_flags if flag[:2] == "-l" for at in searched]
    root = str(cache_root())
    states = {name: _state(name) for name in names if name[0] == "/" and not name.startswith(root)}
    (folder / _OUTSIDE_FILES).write_text(json.dumps(states))


def outside_files_unchanged(folder: Path) -> bool:
    try:
        states = json.loads((folder / _OUTSIDE_FILES).read_text())
    except (OSError, ValueError):
        return False
    return all(_state(name) == state for name, state in states.items())


def _state(name: str) -> list[int] | None:
    try:
        status = Path(name).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
