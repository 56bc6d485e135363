"""Tells this machine's lacks, which are skips, from a solution's faults, which are rejections.

The evidence is an exception, or the first real error in a compiler's output.
"""

import errno
import os
import re
import shutil
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from kernelgauge.backends import is_triton_interpreted
from kernelgauge.building import toolchain
from kernelgauge.building.needs import HOSTED, INTERPRET
from kernelgauge.building.recipe import SOURCES
from kernelgauge.errors import BuildError, KernelgaugeError, UnavailableError
from kernelgauge.formats import Solution

_NO_FILE = re.compile(r"(\S+): No such file|cannot find -l(\S+)")
_UNMAPPED = re.compile(r"(/.+): failed to map segment from shared object")
_NO_GPU = re.compile(
    "not compiled with CUDA|requires CUDA support|No CUDA GPUs|no NVIDIA driver|0 active drivers"
    "|cudaErrorNoDevice|cudaErrorInsufficientDriver"
)
# gcc and clang write file:line:column, and nvcc writes file(line).
_ERROR = re.compile(r"(?:fatal |catastrophic )?(?:error|fatal)(?: #\S+)? *: *(.+)")
_LINKER = re.compile(r"undefined reference to .+|multiple definition of [^;]+|cannot find -l\S+")
_EXTENSION = r"Error building extension '[^']*'"
_TOOLKIT_HEADER = re.compile(r"cu(da|da_runtime\w*|blas_v2|blasLt|sparse|solverDn|dnn)\.h: No such")
_REFUSED_TARGET = re.compile(r"Unsupported gpu architecture '[a-z]+_(\w+)'")
_LACKS_FEATURE = r"not supported on \.target|requires \.target|cannot be compiled for architecture"
_MACHINE_FAULTS = {
    _LACKS_FEATURE: "it needs another GPU architecture ({}); run it on a GPU that has that feature",
    r"Unsupported gpu architecture": "nvcc does not know the GPU ({}); install another toolkit",
    r"unsupported (GNU|clang) version": "nvcc refuses the compiler ({}); set CXX to an older one",
    r"cannot execute 'cc1|unrecognized command.line option '-std=c\+\+(17|20)'": (
        "the C++ compiler is incomplete or too old ({}); install g++ 10 or later, or set CXX"
    ),
}
# All that nvcc prints when it is killed or can't write. It may print the same after a real error.
_CUT_SHORT = re.compile(r"\A\s*\Z|Compilation terminated|nvcc: Terminated|Failed to preprocess")
# These may come from any program of the toolchain, before or after an error that follows from them.
_INTERRUPTIONS = {
    r"No space left on device|Disk quota exceeded": "the disk is full ({}); free space",
    r"Killed signal terminated|virtual memory exhausted|(due to|terminated with) signal 9\b"
    r"|(^|command: )Killed$": "the compiler ran out of memory or was killed ({}); free some",
    r"(Terminated|Interrupt|Hangup) signal terminated|(due to|terminated with) signal (1|2|15)\b"
    r"|(^|command: )(Terminated|Hangup)$|build stopped: interrupted": (
        "the compiler was ended from outside ({}); run it again"
    ),
}


def blame_machine(error: BaseException | None, solution: Solution) -> None:
    """Raise UnavailableError if what stopped the solution is this machine's lack."""
    if error is None:
        return
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise UnavailableError(f"the disk is full ({error}); free space") from None
    if isinstance(error, RuntimeError | AssertionError) and _NO_GPU.search(str(error)):
        remedy = INTERPRET if "active drivers" in str(error) else ""  # Triton's words
        if remedy and is_triton_interpreted():
            remedy = "; Triton's interpreter can't autotune, so keep one configuration"
        raise UnavailableError(f"it needs a GPU{remedy}") from None
    blame_mount(error)
    for raised in filter(None, (error, error.__cause__ or error.__context__)):
        if isinstance(raised, RuntimeError) and "Failed to find C compiler" in str(raised):
            raise UnavailableError("Triton needs a C compiler; install gcc") from None
        _blame_builder(raised)
        if output := quoted_output(raised):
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
    for raised in (error, error.__cause__):
        found = _UNMAPPED.search(str(raised)) if isinstance(raised, OSError | ImportError) else None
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
                    f"{dependency} was not found ({error}); install it if you trust it"
                ) from None
    # Anyone can publish a package under a name that a solution has made up.
    unknown = "the solution declares it, so install it if you trust it"
    installs = {re.split(r"\W", d)[0].lower(): unknown for d in solution.spec.dependencies}
    installs |= {name: f"run: pip install {package}" for name, package in HOSTED.items()}
    missing = (error.name or "").lower() if isinstance(error, ModuleNotFoundError) else None
    if missing == "cuda.tile" and "cuda-tile" in solution.spec.dependencies:
        installs[missing] = "run: pip install cuda-tile"
    if missing in installs:
        raise UnavailableError(f"{missing} is not installed; {installs[missing]}") from None


def error_from(output: str, status: int = 1) -> KernelgaugeError:
    """`status` is the compiler's exit status, or minus the signal that ended it."""
    if status < 0:
        output += f"\nthe compiler terminated with signal {-status}"
    words, place = first_error(output)[1], error_place(output, rf"{SOURCES}/(?P<file>.+?)")
    where = f"{place[0]}:{place[1]}: " if place else ""
    return _interruption(output) or _machine_fault(words) or BuildError(where + words, log=output)


def quoted_output(error: BaseException) -> str | None:
    """What the compiler said, if this is torch's error for an extension and quotes it."""
    quoted = isinstance(error, RuntimeError) and re.match(f"{_EXTENSION}: (.+)", str(error), re.S)
    return quoted[1] if quoted else None


def printed_output(reason: str, log: str) -> str | None:
    """The same for a verbose build, which prints it and leaves it out of the error."""
    start = log.find("FAILED: ") if re.search(_EXTENSION, reason) else -1
    return log[start:] if start >= 0 else None


def extension_error(output: str, sources: str) -> KernelgaugeError:
    """As `error_from`, for a build with torch's toolkit and the flags that `sources` name."""
    if interruption := _interruption(output):
        return interruption
    _, words = first_error(output)
    refused = _REFUSED_TARGET.search(words)
    names_it = refused and re.search(rf"(sm|compute)_{refused[1]}\b", sources)
    is_solutions_fault = names_it or re.search(_LACKS_FEATURE, words)
    if not is_solutions_fault and (fault := _machine_fault(words)):
        return fault
    if "-lcudart" in words or ("nvcc" in output and _TOOLKIT_HEADER.match(words)):
        return UnavailableError(
            f"torch's CUDA toolkit is not whole ({words}); set CUDA_HOME to one that is"
        )
    return BuildError(words.partition("\n")[0], log=output)


def first_error(output: str) -> tuple[int, str]:
    """Its line's number, and its words."""
    return next(_errors_in(output), (0, output.strip()[-300:] or "the compiler failed"))


def _errors_in(output: str) -> Iterator[tuple[int, str]]:
    return (
        (number, found[0] if pattern is _LINKER else found[1])
        for number, line in _message_lines(output)
        for pattern in (_LINKER, _ERROR)
        if (found := pattern.search(line))
    )


def _message_lines(output: str) -> Iterator[tuple[int, str]]:
    """All but indented lines, which quote the source, and warnings, which can hold any words."""
    for number, line in enumerate(output.splitlines()):
        if not line.startswith(" ") and not re.search(r"\b(warning|note)( #\S+)?:", line):
            yield number, line


def _interruption(output: str) -> UnavailableError | None:
    if _CUT_SHORT.search(output) and not any(_errors_in(output)):
        return UnavailableError(
            f"the compiler ended without naming an error ({first_error(output)[1]}); "
            "check that the disk has room, and run it again"
        )
    faults = (
        _machine_fault(line[-300:].strip(), _INTERRUPTIONS) for _, line in _message_lines(output)
    )
    return next(filter(None, faults), None)


def _machine_fault(words: str, signs: dict[str, str] = _MACHINE_FAULTS) -> UnavailableError | None:
    remedy = next((text for sign, text in signs.items() if re.search(sign, words)), None)
    return UnavailableError(remedy.format(words)) if remedy else None


def error_place(output: str, users_file: str) -> tuple[str, int] | None:
    """The user's own file and line: the error's, or the one that included or instantiated it.

    `users_file` is a pattern for the names of the user's files, with a group called `file`.
    """
    lines, (number, _) = output.splitlines(), first_error(output)
    at_place = re.compile(rf"(?:^|[\s\"]|\./){users_file}[:(](?P<line>\d+)[:,)]")
    if lines and not at_place.search(lines[number]):
        for line in lines[number + 1 :]:
            if instance := re.search(rf"at line (?P<line>\d+) of {users_file}\s*$", line):
                return instance["file"], int(instance["line"])
    for line in reversed(lines[: number + 1]):
        if place := at_place.search(line):
            return place["file"], int(place["line"])
        if re.search(r"\bwarning\b", line):  # what comes before belongs to that
            break
    return None
