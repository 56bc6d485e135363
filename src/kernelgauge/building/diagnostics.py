"""Finds the first real error in a compiler's output, and whose fault it is."""

import re

from kernelgauge.building.recipe import SOURCES
from kernelgauge.errors import BuildError, KernelgaugeError, UnavailableError

# gcc and clang write file:line:column, and nvcc writes file(line).
_ERROR = re.compile(r"(?:fatal |catastrophic )?(?:error|fatal)(?: #\S+)? *: *(.+)")
_OWN_PLACE = re.compile(rf"(?:^|[\s\"]|\./){SOURCES}/([^\n]+?)(?::|\()(\d+)[:,)]", re.MULTILINE)
_OWN_INSTANCE = re.compile(rf"at line (\d+) of {SOURCES}/(.+)")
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
    r"No space left on device": "the disk is full ({}); free space",
    r"Killed signal terminated|virtual memory exhausted|died due to signal 9": (
        "the compiler ran out of memory ({}); free some"
    ),
}


def error_from(output: str) -> KernelgaugeError:
    lines = output.splitlines()
    number, words = first_error(output)
    return _machine_fault(words) or BuildError(_place(lines, number) + words, log=output)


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
    _, words = first_error(output)
    refused = _REFUSED_TARGET.search(words)
    names_it = refused and re.search(rf"(sm|compute)_{refused[1]}\b", sources)
    is_own = names_it or re.search(_LACKS_FEATURE, words)
    if not is_own and (fault := _machine_fault(words)):
        return fault
    if "-lcudart" in words or ("nvcc" in output and _TOOLKIT_HEADER.match(words)):
        return UnavailableError(
            f"torch's CUDA toolkit is not whole ({words}); set CUDA_HOME to one that is"
        )
    return BuildError(words.partition("\n")[0], log=output)


def first_error(output: str) -> tuple[int, str]:
    """Its line's number, and its words."""
    # Indented lines quote the source, and a warning's text can hold the word "error" too.
    faults = [
        (number, found[0] if pattern is _LINKER else found[1])
        for number, line in enumerate(output.splitlines())
        if not line.startswith(" ") and not re.search(r"\b(warning|note)( #\S+)?:", line)
        for pattern in (_LINKER, _ERROR)
        if (found := pattern.search(line))
    ]
    return faults[0] if faults else (0, output.strip()[-300:] or "the compiler failed")


def _machine_fault(words: str) -> UnavailableError | None:
    remedy = next((own for sign, own in _MACHINE_FAULTS.items() if re.search(sign, words)), None)
    return UnavailableError(remedy.format(words)) if remedy else None


def _place(lines: list[str], number: int) -> str:
    """The user's own file and line: the error's, or the one that included or instantiated it."""
    if lines and not _OWN_PLACE.search(lines[number]):
        for line in lines[number + 1 :]:
            if instance := _OWN_INSTANCE.search(line):
                return f"{instance[2].strip()}:{instance[1]}: "
    for line in reversed(lines[: number + 1]):
        if place := _OWN_PLACE.search(line):
            return f"{place[1]}:{place[2]}: "
        if re.search(r"\bwarning\b", line):  # what comes before belongs to that
            break
    return ""
