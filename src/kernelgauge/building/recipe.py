"""The commands that make a solution's shared library, and the cache key that covers them."""

import importlib.metadata
import os
import pkgutil
import re
import shlex
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kernelgauge.building import architecture, needs, toolchain
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.formats import Solution, SourceFile
from kernelgauge.formats.base import digest
from kernelgauge.formats.solution import (
    COMPILED_SUFFIXES,
    CompileOptions,
    SupportedBindings,
    solution_hash,
)
from kernelgauge.supported import LANGUAGES

LIBRARY = "library.so"
SOURCES = "src"

# nvcc passes its arguments through a shell, which would run or expand these.
_SHELL_SYNTAX = re.compile(r"""[$`;&|<>()\\"'\n]""")
_COMPILER_VARIABLES = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"),
)
# torch.utils.cpp_extension passes these, so sources written for it expect them.
_TORCH_NVCC_FLAGS = (
    *("-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF_CONVERSIONS__"),
    *("-D__CUDA_NO_BFLOAT16_CONVERSIONS__", "-D__CUDA_NO_HALF2_OPERATORS__"),
)


@dataclass(frozen=True)
class Unit:
    """One source file. Its command lacks only the file and the object to write."""

    path: str
    command: tuple[str, ...]
    version: str | None = None
    """Its compiler's, for the cache key, unless that is the host compiler."""
    architectures: tuple[str, ...] = ()


class Options(NamedTuple):
    """What a language makes a file's command from."""

    host_compiler: str
    standard: str
    flags: list[str]
    """The include paths and macros of the binding and the libraries."""
    cflags: list[str]
    cuda_cflags: list[str]
    on_torch: bool
    target: str


@dataclass(frozen=True)
class Recipe:
    solution: Solution
    binding: SupportedBindings
    architectures: tuple[str, ...]
    """The GPU code in the library; none for the CPU."""
    units: tuple[Unit, ...]
    link: tuple[str, ...]
    link_after: tuple[str, ...]
    toolchain: str

    @property
    def key(self) -> str:
        commands = [[unit.path, unit.command] for unit in self.units]
        whole = [solution_hash(self.solution), self.architectures, commands]
        return digest([*whole, self.link, self.link_after, self.toolchain])[:32]


class _Part(NamedTuple):
    """What a binding or a library adds to a recipe."""

    flags: list[str]
    links: list[str]
    versions: list[str]
    """These go into the cache's key."""


def module_name(solution: Solution) -> str:
    """The name of a torch extension's module."""
    return f"kernelgauge_{solution_hash(solution)[:24]}"


def torch_abi() -> str:
    return f"torch {toolchain.torch().version}, {sysconfig.get_config_var('SOABI')}"


def recipe_for(solution: Solution, target: str) -> Recipe:
    """Raises UnavailableError if a tool or a library is missing, or `target` can't run it."""
    options = solution.spec.compile_options or CompileOptions()
    cflags, cuda_cflags, ld_flags = (
        _split(name, getattr(options, name)) for name in ("cflags", "cuda_cflags", "ld_flags")
    )
    binding, compiler = needs.binding_of(solution), toolchain.host_compiler()
    on_torch, on_cuda = binding is SupportedBindings.TORCH, needs.uses_cuda(solution)
    standard = torch_standard() if on_torch else "-std=c++20"
    parts = [_torch(on_cuda) if on_torch else _tvm_ffi()]
    if on_cuda:
        parts.append(_cuda(solution))
    flags = [*(flag for part in parts for flag in part.flags), f"-I{SOURCES}"]
    versions = [compiler.version, *(version for part in parts for version in part.versions)]
    versions += environment_versions([*cflags, *cuda_cflags])

    given = Options(compiler.path, standard, flags, cflags, cuda_cflags, on_torch, target)
    units: list[Unit] = [
        pkgutil.resolve_name(language.compiler)(source, given)
        for source in solution.sources
        for language in LANGUAGES.values()
        if PurePosixPath(source.path).suffix in language.suffixes
    ]
    versions += [unit.version for unit in units if unit.version is not None]
    codes = next((unit.architectures for unit in units if unit.architectures), ())
    if not units:
        raise BuildError(
            f"sources: none can be compiled; end a file's name in {', '.join(COMPILED_SUFFIXES)}"
        )
    # -Bsymbolic keeps apart the like-named functions of two solutions in one process.
    link = (compiler.path, "-shared", "-Wl,-Bsymbolic", "-o", LIBRARY)
    after = ("-Wl,--as-needed", *_resolved(ld_flags), *(f for part in parts for f in part.links))
    return Recipe(solution, binding, codes, tuple(units), link, after, digest(versions))


def cuda_unit(source: SourceFile, options: Options) -> Unit:
    nvcc = toolchain.nvcc()
    codes, target_flags = _target(options.cuda_cflags, options.target)
    command = [nvcc.path, "-ccbin", options.host_compiler, options.standard, "-O3"]
    command += ["-Xcompiler", "-fPIC", "--expt-relaxed-constexpr"]
    if options.on_torch:
        command += _TORCH_NVCC_FLAGS
    command += [*options.flags, *target_flags, *options.cuda_cflags]
    return Unit(source.path, tuple(command), version=nvcc.version, architectures=tuple(codes))


def cpp_unit(source: SourceFile, options: Options) -> Unit:
    language = ["-x", "c"] if source.path.endswith(".c") else [options.standard]
    command = (options.host_compiler, *language, "-O2", "-fPIC", *options.flags, *options.cflags)
    return Unit(source.path, command)


def environment_versions(user_flags: Sequence[str]) -> list[str]:
    """What changes the binary without showing in a command."""
    versions = [os.environ.get(name, "") for name in _COMPILER_VARIABLES]
    if any("=native" in flag for flag in user_flags):
        processor = Path("/proc/cpuinfo").read_text()
        features = re.search(r"^(flags|Features).*", processor, re.MULTILINE)
        versions.append(features[0] if features else "")
    return versions


def _split(field: str, flags: Sequence[str]) -> list[str]:
    """A flag may hold several words, quoted as for a shell. Nothing in them is expanded."""
    try:
        words = [word for flag in flags for word in shlex.split(flag)]
    except ValueError as error:
        raise BuildError(f"spec.compile_options.{field}: {error}; balance its quotes") from None
    for word in words:
        if "\0" in word or (field == "cuda_cflags" and _SHELL_SYNTAX.search(word)):
            raise BuildError(
                f"spec.compile_options.{field}: {word!r} can't be passed on as it is, because nvcc "
                "runs a shell; put it into the source with #define"
            )
    return words


def _target(cuda_cflags: Sequence[str], target: str) -> tuple[list[str], list[str]]:
    named = architecture.named_in(cuda_cflags)
    if not named:
        return [target], [f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}"]
    if not any(architecture.runs_on(code, target) for code in named):
        raise UnavailableError(
            f"it is compiled for {named[0]}, and the GPU is {target}; use such a GPU, "
            "or drop the architecture from spec.compile_options"
        )
    return [target if code == "native" else code for code in named], []


def _tvm_ffi() -> _Part:
    folders = toolchain.package_folders("tvm_ffi")
    if not folders:
        raise UnavailableError("tvm-ffi is not installed; run: pip install apache-tvm-ffi")
    flags = ["-isystem", str(folders[0] / "include"), "-DTVM_FFI_DLL_EXPORT_INCLUDE_METADATA=1"]
    version = importlib.metadata.version("apache-tvm-ffi")
    return _Part(flags, _linked(folders[0] / "lib/libtvm_ffi.so"), [version])


def _torch(on_cuda: bool) -> _Part:
    torch, folders = toolchain.torch(), toolchain.torch_headers()
    if on_cuda and torch.cuda is None:
        raise UnavailableError(f"torch {torch.version} has no CUDA; install a build that has")
    flags = [flag for folder in folders for flag in ("-isystem", str(folder))]
    for_cuda = ["torch_cuda", "c10_cuda"] if on_cuda else []
    names = ["torch_python", *for_cuda, "torch", "torch_cpu", "c10"]
    links = [flag for name in names for flag in _linked(torch.folder / f"lib/lib{name}.so")]
    version = torch_abi() + torch.commit
    return _Part([*flags, "-DTORCH_API_INCLUDE_EXTENSION_H"], links, [version])


def torch_standard() -> str:
    release = tuple(map(int, re.findall(r"\d+", toolchain.torch().version)[:2]))
    return "-std=c++20" if release >= (2, 12) else "-std=c++17"


def _cuda(solution: Solution) -> _Part:
    runtime = toolchain.header_folder("cuda_runtime.h", "pip install 'cuda-toolkit[nvcc,cccl]'")
    headers, links = [runtime / "cuda_runtime.h"], []
    folders = [runtime, runtime / "cccl"]
    for name in needs.libraries_of(solution):
        library = toolchain.LIBRARIES[name]
        folders.append(folder := toolchain.find_library(name))
        headers.append(folder / library.header)
        if name == "cutlass":
            folders.append(folder.parent / "tools/util/include")
        links += [f"-l{link}" for link in library.links]
    # Torch's headers include headers from NVIDIA's wheels.
    folders += toolchain.wheel_headers()
    searched = [f for f in dict.fromkeys(folders) if f.is_dir() and f != Path("/usr/include")]
    # -MMD omits -isystem headers, so CUTLASS gets -I: editing it must trigger a rebuild.
    edited = [folder for folder in searched if (folder / "cutlass").is_dir()]
    flags = [flag for f in searched for flag in ("-I" if f in edited else "-isystem", str(f))]
    # The static runtime makes a library that needs only the driver.
    links += ["-lcudart_static", "-lcuda", "-ldl", "-lrt", "-lpthread"]
    versions = [f"{header.stat().st_size} {header.stat().st_mtime_ns}" for header in headers]
    return _Part(flags, _resolved(links), versions)


def _resolved(flags: Sequence[str]) -> list[str]:
    """The flags, with NVIDIA's libraries named by their files."""
    resolved = []
    for flag in flags:
        if flag == "-lcuda":
            resolved += toolchain.driver_link()
        elif re.fullmatch(r"-l(cu|nv)\w+", flag) and (file := toolchain.library_file(flag[2:])):
            resolved += _linked(file)
        else:
            resolved.append(flag)
    return resolved


def _linked(file: Path) -> list[str]:
    if file.suffix == ".a":
        return [str(file)]
    return [f"-L{file.parent}", f"-l:{file.name}", "-Xlinker", f"-rpath={file.parent}"]
