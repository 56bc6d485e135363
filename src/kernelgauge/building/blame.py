"""Tells this machine's lacks, which are skips, from a solution's faults, which are rejections."""

import errno
import os
import re
import shutil
import traceback
from pathlib import Path
from types import FrameType

from kernelgauge.building import toolchain
from kernelgauge.building.diagnostics import extension_error, quoted_output
from kernelgauge.building.needs import HOSTED, INTERPRET
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.formats import Solution

_NO_FILE = re.compile(r"(\S+): No such file|cannot find -l(\S+)")
_UNMAPPED = re.compile(r"(/.+): failed to map segment from shared object")
_NO_GPU = re.compile(
    "not compiled with CUDA|requires CUDA support|No CUDA GPUs|no NVIDIA driver|0 active drivers"
    "|cudaErrorNoDevice|cudaErrorInsufficientDriver"
)


def blame_machine(error: BaseException | None, solution: Solution) -> None:
    """Raise UnavailableError if what stopped the solution is this machine's lack."""
    if error is None:
        return
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise UnavailableError(f"the disk is full ({error}); free space") from None
    if isinstance(error, RuntimeError | AssertionError) and _NO_GPU.search(str(error)):
        remedy = INTERPRET if "active drivers" in str(error) else ""  # Triton's words
        raise UnavailableError(f"it needs a GPU{remedy}") from None
    blame_mount(error)
    for own in filter(None, (error, error.__cause__ or error.__context__)):
        if isinstance(own, RuntimeError) and "Failed to find C compiler" in str(own):
            raise UnavailableError("Triton needs a C compiler; install gcc") from None
        _blame_builder(own)
        if output := quoted_output(own):
            extension_fault(output, solution)
    _blame_dependency(error, solution)


def extension_fault(output: str, solution: Solution) -> str:
    """The solution's fault, by the compiler's output. Raises UnavailableError for the machine's."""
    error = extension_error(output, "".join(source.content for source in solution.sources))
    if isinstance(error, UnavailableError):
        raise error from None
    _blame_dependency(error, solution)
    return str(error)


def blame_mount(error: BaseException) -> None:
    """Raise UnavailableError if a library did not load because its file system allows none."""
    for own in (error, error.__cause__):
        found = _UNMAPPED.search(str(own)) if isinstance(own, OSError | ImportError) else None
        if found and Path(found[1]).is_file() and os.statvfs(found[1]).f_flag & os.ST_NOEXEC:
            raise UnavailableError(
                f"{found[1]} is on a file system that is mounted noexec; "
                "set KERNELGAUGE_CACHE_PATH and TRITON_CACHE_DIR to folders elsewhere"
            ) from None


def _blame_builder(error: BaseException) -> None:
    """Where a builder of torch's or Triton's has failed, look for all that it needs.

    Its message is no guide: a verbose build prints the compiler's words and leaves them out.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if extension := _frames_in(frames, "torch/utils/cpp_extension.py"):
        if any(frame.f_locals.get("with_cuda") for frame in extension):
            _require_cuda(extension[0].f_globals.get("CUDA_HOME"))
        _require("ninja", "torch's extensions need", "run: pip install ninja")
        _require(os.environ.get("CXX") or "c++", "torch's extensions need", "install g++")
        toolchain.python_headers()
    elif _frames_in(frames, "torch/_inductor/cpp_builder.py"):
        _require(os.environ.get("CXX") or "g++", "torch.compile needs", "install g++")
        toolchain.python_headers()
    elif _frames_in(frames, "triton/runtime/build.py"):
        toolchain.python_headers()


def _frames_in(frames: list[FrameType], file: str) -> list[FrameType]:
    return [frame for frame in frames if frame.f_code.co_filename.endswith(f"/{file}")]


def _require(command: str, who_needs: str, remedy: str) -> None:
    if not shutil.which(program := command.strip().partition(" ")[0]):
        raise UnavailableError(f"{who_needs} {program}, which was not found; {remedy}") from None


def _require_cuda(home: str | None) -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or toolchain.torch().cuda is None:
        raise UnavailableError("CUDA needs a GPU") from None
    if not (home and Path(home, "bin/nvcc").is_file()):
        raise UnavailableError(
            "torch finds no nvcc; install the CUDA toolkit, and set CUDA_HOME to it"
        ) from None


def _blame_dependency(error: BaseException, solution: Solution) -> None:
    """Only a known or declared package counts: any other may be made up."""
    if isinstance(error, BuildError) and (lacking := _NO_FILE.search(str(error))):
        for dependency in solution.spec.dependencies:
            name = re.split(r"[^a-z0-9]", dependency.lower())[0]
            if name and (lacking[1] or lacking[2]).lower().startswith(name):
                raise UnavailableError(
                    f"{dependency} was not found ({error}); install it"
                ) from None
    installs = HOSTED | {re.split(r"\W", d)[0].lower(): repr(d) for d in solution.spec.dependencies}
    missing = (error.name or "").lower() if isinstance(error, ModuleNotFoundError) else None
    if missing == "cuda.tile" and "cuda-tile" in solution.spec.dependencies:
        installs[missing] = "cuda-tile"
    if missing in installs:
        raise UnavailableError(
            f"{missing} is not installed; run: pip install {installs[missing]}"
        ) from None
