"""Reads an ordinary compile command. A flag that is not known to be safe declines the build."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgauge.building import toolchain
from kernelgauge.building.fast.tokens import Declined

_LAUNCHERS = ("ccache", "sccache")
# These take their value as the next word, or after "=".
_WITH_VALUE = re.compile(
    r"-(?:isystem|ccbin|Xcompiler|Xptxas|gencode|arch|code|maxrregcount|std|[IDUt])"
    r"|--(?:compiler-options|ptxas-options|generate-code|gpu-architecture|gpu-code|maxrregcount"
    r"|threads|std|diag-suppress)"
)
_MACRO = re.compile(r"-[DU]\w+(=[\w.+-]*)?")  # nvcc splits a value at commas, and runs a shell
_CODE = re.compile(
    r"-m(arch=|tune=|avx|sse|fma|f16c|bmi)[\w.=-]*|-g\d?|-pthread|-Ofast"
    r"|-f(no-)?(openmp|openmp-simd|fast-math|math-errno|strict-aliasing|unroll-loops"
    r"|tree-vectorize|omit-frame-pointer|inline-functions|finite-math-only)"
)
_WITHOUT_EFFECT = re.compile(r"-w|-W(?!error|[alp],)[\w=+-]+|-fPIC|-l\w+|-L\S+")
_DEVICE_ONLY = re.compile(
    r"--?(use_fast_math|restrict|lineinfo|generate-line-info|extra-device-vectorization|G"
    r"|expt-relaxed-constexpr|(expt-)?extended-lambda|res-usage|resource-usage"
    r"|(fmad|ftz|prec-div|prec-sqrt|maxrregcount|arch|gpu-architecture|code|gpu-code|gencode"
    r"|generate-code|Xptxas|ptxas-options|t|threads|diag-suppress)=.+)"
)


@dataclass
class Flags:
    """Paths to search for the user's headers are apart, since those headers get inlined."""

    host_compiler: toolchain.Compiler
    nvcc: toolchain.Compiler | None = None
    standard: str = ""
    optimisation: str = "-O0"
    code: list[str] = field(default_factory=list)
    """The other flags that change the host's code, and so need their own precompiled header."""
    macros: list[str] = field(default_factory=list)
    system_folders: list[str] = field(default_factory=list)
    user_folders: list[str] = field(default_factory=list)
    device: list[str] = field(default_factory=list)

    def for_headers(self, on_device: bool) -> list[str]:
        """A command that finds the same headers, and reads them under the same standard."""
        start = [self.host_compiler.path, "-x", "c++"]
        if on_device:
            assert self.nvcc, "only a CUDA file has device code"
            start = [self.nvcc.path, "-ccbin", self.host_compiler.path, "-x", "cu"]
        folders = list(self.system_folders)
        if self.nvcc:  # it adds these by itself
            home = toolchain.home_of(self.nvcc.path)
            folders = [str(home / "include"), *folders, str(home / "include/cccl")]
        searched = [flag for folder in folders for flag in ("-isystem", folder)]
        return [*start, *filter(None, [self.standard]), *searched]

    def for_host(self) -> list[str]:
        return [*self.for_headers(False), self.optimisation, "-fPIC", *self.code, *self.macros]

    def for_device(self) -> list[str]:
        assert self.nvcc, "only a CUDA file has device code"
        host = [word for flag in ("-fPIC", *self.code) for word in ("-Xcompiler", flag)]
        command = [*self.for_headers(True), self.optimisation, *host, *self.macros, *self.device]
        release = re.search(r"release (\d+)\.(\d+)", self.nvcc.version)
        if release and (int(release[1]), int(release[2])) >= (12, 8):
            command.append("-static-global-template-stub=false")  # the host half links to them
        return command


def read_command(command: Sequence[str], is_cuda: bool) -> Flags:
    """`command` lacks the file to compile and the files to write."""
    program, *words = command[Path(command[0]).name in _LAUNCHERS :]
    given = list(_joined(words))
    if is_cuda:
        if any(map(os.environ.get, ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"))):
            raise Declined("the environment gives nvcc flags")
        named = [flag.partition("=")[2] for flag in given if flag.startswith("-ccbin=")]
        flags = Flags(gcc_named(named[-1] if named else "gcc"), _found(program))
    else:
        flags = Flags(gcc_named(program))
    for flag in given:
        option, _, value = flag.partition("=")
        if is_cuda and option in ("-Xcompiler", "--compiler-options"):
            for passed in re.split("[, ]+", value):
                _add_host_flag(flags, passed)
        elif is_cuda and _DEVICE_ONLY.fullmatch(flag):
            flags.device.append(flag)
        elif option != "-ccbin":
            _add_host_flag(flags, flag)
    flags.user_folders = [at for at in flags.user_folders if at not in flags.system_folders]
    return flags


def gcc_named(name: str) -> toolchain.Compiler:
    compiler = _found(name)
    if "Free Software Foundation" not in compiler.version:
        raise Declined(f"{name} is not GCC")
    return compiler


def _found(name: str) -> toolchain.Compiler:
    if not (path := shutil.which(name)):
        raise Declined(f"{name} was not found")
    return toolchain.compiler_at(path)


def _joined(words: Sequence[str]) -> Iterator[str]:
    """Each option and its value as one word."""
    rest = iter(words)
    for word in rest:
        if _WITH_VALUE.fullmatch(word):
            word += ("" if word in ("-I", "-D", "-U") else "=") + next(rest, "")
        yield word


def _add_host_flag(flags: Flags, flag: str) -> None:
    option, _, value = flag.partition("=")
    if option in ("-std", "--std"):
        flags.standard = f"-std={value}"
    elif re.fullmatch("-O[0-3]", flag):
        flags.optimisation = flag
    elif option == "-isystem":
        flags.system_folders.append(value)
    elif flag.startswith("-I"):
        flags.user_folders.append(flag[2:])
    elif re.match("-D(_GLIBCXX_|PYBIND11_)", flag) or _CODE.fullmatch(flag):
        flags.code.append(flag)
    elif _MACRO.fullmatch(flag):
        if option != "-DTORCH_EXTENSION_NAME":  # it changes with each edit, so it is added later
            flags.macros.append(flag)
    elif not _WITHOUT_EFFECT.fullmatch(flag):
        raise Declined(f"the flag {flag} is not known to be safe")
