"""The empty working and temporary folder of a process that runs a solution's code.

Solutions that build `kernel.so` if it is missing must not find each other's, and one that tidies
up must not reach the user's files.
"""

import contextlib
import fcntl
import getpass
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from kernelgauge.import_watch import ImportWatch
from kernelgauge.torch_internals import INDUCTOR_CODE_CACHE, keep_inductor_headers_in_its_cache

_NAMES_PLACES = re.compile(r".*(PATH|_DIR|_HOME)|CC|CXX")
_MADE_LATER = re.compile("CACHE|LOCK")
_FOLDER_DESCRIPTOR = 200  # above those that a new process has open, so the same in each


def enter(folder: str) -> None:
    """What named a place from the old folders still names that place."""
    sys.path[:] = map(_absolute, sys.path)
    for name, value in os.environ.items():
        if value and _NAMES_PLACES.fullmatch(name):
            places = (
                _absolute(at, bool(_MADE_LATER.search(name))) for at in value.split(os.pathsep)
            )
            os.environ[name] = os.pathsep.join(places)
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        usual = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(usual))
    os.chdir(folder)
    os.environ["PWD"] = os.environ["TMPDIR"] = tempfile.tempdir = folder
    _pin_pwd_for_nvrtc_cache(folder)


def share_inductor_headers() -> None:
    """Keep Inductor's precompiled headers out of this folder, or each process that uses
    torch.compile on the CPU spends 7 s making them. Not for the sandbox, which shares no cache.
    """
    ImportWatch().on_import(INDUCTOR_CODE_CACHE, keep_inductor_headers_in_its_cache)


def empty(folder: Path) -> bool:
    """For the next solution. Returns whether all could be removed."""
    try:
        for entry in [*folder.iterdir()]:
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    except OSError:
        return False
    return True


def _pin_pwd_for_nvrtc_cache(folder: str) -> None:
    """Give native code the same PWD in every process. NVRTC's cache key includes it, so otherwise
    cuDNN would recompile its kernels in each process, which takes seconds.

    `os.environ` keeps the real path. Child processes inherit a PWD that does not exist: shells
    replace it with the real one, but a program that trusts it, such as make, does not.
    """
    opened = os.open(folder, os.O_PATH)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _FOLDER_DESCRIPTOR)
    os.close(opened)
    os.putenv("PWD", f"/proc/self/fd/{descriptor}")


def _absolute(place: str, is_made_later: bool = False) -> str:
    """Other text, such as a model's name on a hub, stays as it is."""
    is_place = os.path.lexists(place or ".") or (is_made_later and not place.startswith("~"))
    return os.path.abspath(place) if is_place and not os.path.isabs(place) else place  # noqa: PTH100, PTH117
