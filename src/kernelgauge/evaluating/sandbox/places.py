"""What a confined solution may read: the system, Python and the toolchains."""

import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import kernelgauge

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /opt /nix/store /sys /dev/urandom /dev/random"
_SETTINGS = "ld.so.* passwd group nsswitch.conf localtime os-release python3* ssl/openssl.cnf"
_SEARCH_PATHS = """CUDA_HOME CUDA_PATH LD_LIBRARY_PATH LIBRARY_PATH CPATH C_INCLUDE_PATH
CPLUS_INCLUDE_PATH PYTHONPYCACHEPREFIX KERNELGAUGE_LIBRARY_PATH"""
_TOOLCHAIN = "bin include lib lib64 libexec nvvm targets extras"
_PROGRAMS = {"nvcc": "nvcc", "CC": "gcc", "CXX": "g++", "ninja": "ninja"}


def readable(hidden: Iterable[Path]) -> list[Path]:
    """Neither the hidden places nor the user's home, but toolchains that lie inside them."""
    closed = _closed(hidden)
    return [part for place in set(_wanted()) for part in _around(place.resolve(), closed)]


def listable(hidden: Iterable[Path]) -> list[Path]:
    """Python lists a folder to import from it, which shows the names in a dataset below."""
    home, closed = Path("~").expanduser().resolve(), _closed(hidden)
    folders = {folder.resolve() for folder in _import_path() if folder.is_dir()} - closed
    return [folder for folder in folders if not home.is_relative_to(folder)]


def gpus() -> list[Path]:
    return [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]


def _closed(hidden: Iterable[Path]) -> set[Path]:
    return {place.resolve() for place in (Path("~").expanduser(), *hidden)}


def _import_path() -> list[Path]:
    """Without the script's folder and the working folder, which Python adds unasked."""
    asked = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [
        *map(Path, asked),
        *(Path(at) for at in sys.path[1:] if Path(at).resolve() != Path.cwd()),
    ]


def _wanted() -> Iterator[Path]:
    yield from map(Path, _SYSTEM.split())
    yield from (file for pattern in _SETTINGS.split() for file in Path("/etc").glob(pattern))
    # Each process has a folder with a number, and each link leads into one.
    yield from (p for p in Path("/proc").iterdir() if not (p.name.isdigit() or p.is_symlink()))
    yield from map(Path, (sys.prefix, sys.base_prefix, *kernelgauge.__path__))
    yield from _import_path()
    for name in _SEARCH_PATHS.split():
        yield from map(Path, filter(None, os.environ.get(name, "").split(os.pathsep)))
    for variable, name in _PROGRAMS.items():
        if found := shutil.which(os.environ.get(variable) or name):
            yield Path(found)
            if name != "ninja" and (folder := Path(found).resolve().parent).name == "bin":
                yield from (folder.with_name(part) for part in _TOOLCHAIN.split())


def _around(place: Path, closed: Collection[Path]) -> Iterator[Path]:
    """Landlock opens whole trees, so one that holds a closed place is opened branch by branch."""
    if place in closed:
        return
    if not any(inner.is_relative_to(place) for inner in closed):
        yield place
    elif os.access(place, os.R_OK):
        for branch in place.iterdir():
            yield from () if branch.is_symlink() else _around(branch, closed)
