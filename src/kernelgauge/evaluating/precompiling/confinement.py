"""Keeps a solution that runs out of its turn from files that another solution may be using.

Solutions take turns on a GPU, so many may build in one fixed folder. Dry runs and parked processes
go side by side, and there one would end up with another's library. It stops accidents, not attacks.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_STARTS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}
# By audit event, which of its arguments are paths that it changes.
_CHANGES = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_SETS_VARIABLE = {"os.putenv", "os.unsetenv"}
_WATCHED = {"open", *_CHANGES, *_STARTS, *_SETS_VARIABLE}
_PATH = re.compile(r"""(?<![\w.])(?:-\w)?((?:[/~$]|\.\./)[^\s'",;]*)""")
_ONLY_COMPILES = re.compile(
    r"(/bin/sh -c )?(\S*/)?(nvcc|g?cc|[gc]\+\+|clang\+*)(-\d+)? ((?!-run\b)[^;&|`\n])*"
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _refuse(reason: str) -> None:
    raise PermissionError(f"a dry run {reason}")


class Confinement:
    """For the rest of the process, `on_breach` is called before code under `sources` names a GPU,
    starts a program itself, or writes outside `writable`, even through a library.

    With `readable`, a compiler is no breach if its command names no path outside those two.
    """

    def __init__(
        self,
        sources: Path,
        writable: list[Path],
        on_breach: Callable[[str], None] = _refuse,
        readable: Sequence[Path] = (),
    ) -> None:
        self._on_breach, self._readable = on_breach, readable
        self._sources, self.writable = f"{sources}{os.sep}", [Path(os.devnull), *writable]
        if sys.pycache_prefix:
            self.writable.append(Path(sys.pycache_prefix))
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED:
            return
        if event in _SETS_VARIABLE:
            if os.fsdecode(arguments[0]) == "CUDA_VISIBLE_DEVICES":
                self._on_breach("has no GPU")
        elif event in _STARTS:
            files = (file for file in _callers() if not _is_standard(file))
            is_its_own = next(files, "").startswith(self._sources)
            if is_its_own and not self._may_start(event, arguments):
                self._on_breach("starts no program")
        elif paths := _changed_paths(event, arguments):
            is_its_own = any(file.startswith(self._sources) for file in _callers())
            if is_its_own and not all(map(self._may_write, paths)):
                self._on_breach("writes only to the compilers' caches")

    def _may_start(self, event: str, arguments: tuple[Any, ...]) -> bool:
        """Any other program might use the GPU."""
        words = arguments if event == "os.system" else arguments[1]
        command = " ".join(map(os.fsdecode, words))
        folder = arguments[2] if event == "subprocess.Popen" else None
        return bool(self._readable and _ONLY_COMPILES.fullmatch(command)) and all(
            path[0] not in "~$"
            and (self._may_write(path) or any(map(Path(path).is_relative_to, self._readable)))
            for path in _PATH.findall(f"{command} {folder}")
        )

    def _may_write(self, path: str) -> bool:
        resolved = Path(path).resolve()
        if "__pycache__" in resolved.parts:  # or every dry run would compile its imports again
            return True
        return any(resolved.is_relative_to(folder.resolve()) for folder in self.writable)


def _changed_paths(event: str, arguments: tuple[Any, ...]) -> list[str]:
    places = (0,) if event == "open" and arguments[2] & _WRITING else _CHANGES.get(event, ())
    if event in ("os.remove", "os.rmdir") and arguments[1] >= 0:  # inside a tree that was allowed
        return []
    return [os.fsdecode(arguments[at]) for at in places if not isinstance(arguments[at], int)]


def _callers() -> list[str]:
    """The files of the running functions, the innermost first."""
    frame: FrameType | None = sys._getframe()
    files = []
    while frame is not None:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    return [file for file in files if file != __file__]


def _is_standard(file: str) -> bool:
    is_inside = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_inside or file.startswith("<frozen")
