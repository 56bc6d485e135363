"""Finds compilers, headers and libraries, in the CUDA toolkit or in wheels. No torch."""

import ctypes.util
import functools
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from kernelgauge.errors import UnavailableError

_ASK_S = 30


@dataclass(frozen=True)
class Compiler:
    path: str
    version: str
    """All that `--version` prints, which sees through wrapper scripts."""

    @property
    def release(self) -> str:
        """The version without the program's name, and so the same for gcc and g++."""
        return self.version.partition(" ")[2]


@dataclass(frozen=True)
class Library:
    header: str
    links: tuple[str, ...]
    remedy: str


LIBRARIES = {
    "cublas": Library(
        "cublas_v2.h",
        ("cublas", "cublasLt"),
        "pip install nvidia-cublas, or for CUDA 12 nvidia-cublas-cu12",
    ),
    "cudnn": Library("cudnn.h", ("cudnn",), "pip install nvidia-cudnn-cu13, or -cu12"),
    "cutlass": Library("cutlass/cutlass.h", (), "pip install nvidia-cutlass, or set CUTLASS_DIR"),
}


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str
    cuda: str | None


def host_compiler() -> Compiler:
    named = os.environ.get("CXX")
    for name in [named] if named else ["c++", "g++", "clang++"]:
        if path := shutil.which(name):
            return compiler_at(path)
    raise UnavailableError(
        f"no C++ compiler{f' named {named}' if named else ''} was found; install g++, or set CXX"
    )


def nvcc() -> Compiler:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [f"{home}/bin" for home in homes if home] or [
        os.environ.get("PATH", ""),
        "/usr/local/cuda/bin",
        *(str(folder / "bin") for folder in _wheels()),
    ]
    if path := shutil.which("nvcc", path=os.pathsep.join(places)):
        return compiler_at(path)
    raise UnavailableError(
        "nvcc was not found; install the CUDA toolkit (pip install 'cuda-toolkit[nvcc,cccl]'), "
        "or set CUDA_HOME to it"
    )


def offer_ninja() -> None:
    """Torch looks on the PATH. Ours is beside Python, whose environment may not be active."""
    scripts = sysconfig.get_path("scripts")
    if not shutil.which("ninja") and shutil.which("ninja", path=scripts):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), scripts])


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include", "posix_prefix"))  # Debian's default has none
    if not (folder / "Python.h").is_file():
        raise UnavailableError("Python.h was not found; install Python's headers (python3-dev)")
    return folder


def torch_headers() -> list[Path]:
    include = torch().folder / "include"
    return [include, include / "torch/csrc/api/include", python_headers()]


def header_folder(header: str, remedy: str) -> Path:
    """Where this header is. A wheel's copy goes with the library that torch loads."""
    cutlass = [Path(named)] if (named := os.environ.get("CUTLASS_DIR")) else []
    cutlass += [folder / "source" for folder in package_folders("cutlass_library")]
    homes = [*_toolkit(), *_wheels()] if header == "cuda_runtime.h" else [*_wheels(), *_toolkit()]
    for home in [*cutlass, *homes, Path("/usr")]:
        if (home / "include" / header).is_file():
            return home / "include"
    raise UnavailableError(f"{header} was not found; run: {remedy}")


def find_library(name: str) -> Path:
    """The folder with the headers of one of LIBRARIES, if it has all that it links too."""
    library = LIBRARIES[name]
    folder = header_folder(library.header, library.remedy)
    for link in library.links:
        if not (library_file(link) or ctypes.util.find_library(link)):
            raise UnavailableError(f"lib{link} was not found; run: {library.remedy}")
    return folder


def wheel_headers() -> list[Path]:
    return [folder / "include" for folder in _wheels() if (folder / "include").is_dir()]


def library_file(name: str) -> Path | None:
    """`-lname` finds nothing in a wheel, which has `libname.so.13` and no `libname.so`."""
    homes = [*_toolkit(), *_wheels()] if name.endswith("_static") else [*_wheels(), *_toolkit()]
    for home in homes:
        for pattern in (f"lib*/lib{name}.so*", f"lib*/lib{name}.a"):
            if found := sorted(home.glob(pattern)):
                return found[0]
    return None


@functools.cache
def driver_link() -> list[str]:
    """The library with the driver's own API: the driver, else the toolkit's stub of it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [str(stub) for home in _toolkit() for stub in home.glob("lib*/stubs/libcuda.so")][:1]
    # The loader knows folders that the linker does not, as in containers.
    return re.findall(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[:1]


@functools.cache
def torch() -> Torch:
    folder = next(iter(package_folders("torch")), None)
    if folder is None:
        raise UnavailableError("torch is not installed; run: pip install torch")
    facts = runpy.run_path(str(folder / "version.py"))
    return Torch(folder, facts["__version__"], facts["git_version"], facts["cuda"])


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _wheels() -> list[Path]:
    return [home for folder in package_folders("nvidia") for home in sorted(folder.iterdir())]


def _toolkit() -> list[Path]:
    try:
        return [home_of(nvcc().path)]
    except UnavailableError:
        return []


@functools.cache
def home_of(nvcc_path: str) -> Path:
    """nvcc may be a link or a script, so ask it."""
    top = re.search(r"^#\$ TOP=(.+)$", _ask(nvcc_path, "--dryrun", "-E", "none.cu"), re.MULTILINE)
    return Path(top[1]).resolve() if top else Path(nvcc_path).resolve().parents[1]


@functools.cache
def compiler_at(path: str) -> Compiler:
    return Compiler(path, _ask(path, "--version").strip())


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_ASK_S, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise UnavailableError(f"{command[0]} does not run ({error}); install it again") from None
    return done.stdout + done.stderr
