"""Builds a shared library on the fast path, from the commands of its ordinary build."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelgauge.building import cache
from kernelgauge.building.fast import headers
from kernelgauge.building.fast.flags import Flags, read_command
from kernelgauge.building.fast.splitting import LIBRARY_NAMESPACES
from kernelgauge.building.fast.steps import CompileFailed, Steps, made, our_headers
from kernelgauge.building.fast.tokens import Declined, Token, names_in, render, with_headers
from kernelgauge.building.fast.units import MODULE, Unit, symbols_of
from kernelgauge.building.recipe import LIBRARY
from kernelgauge.errors import BuildTimeout, UnavailableError
from kernelgauge.formats.base import digest

NO_GAIN = "it has no slow header to keep from a compiler"
_TORCH_LIBRARY = re.compile(r"-l(?::lib)?((?:torch|c10)\w*)(?:\.so)?")
_NEEDS_PYBIND11 = re.compile(r"kernelgauge_module\.h:\d+:\d+: error|kernelgauge::(Module|Function)")


class Plan(NamedTuple):
    """An ordinary build. Files are named from `folder`, which is no part of any key."""

    commands: Mapping[str, Sequence[str]]
    """By source file, each without the files that it reads and writes."""
    read: Callable[[str], str | None]
    """A file's text, or None if there is no such file."""
    folder: str
    link: Sequence[str]
    link_after: Sequence[str]
    module: str
    versions: str = ""
    """Whatever else the objects depend on."""


def fast_library(plan: Plan, limit_s: float) -> Path:
    """From the cache if it is there. Raises Declined if the ordinary build must be used."""
    try:
        sources = [_read_source(plan, file) for file in plan.commands]
        _require_a_gain(sources)
        contents = [(render(tokens), repr(_without_user_folders(f))) for tokens, f in sources]
        parts = [
            _splitter(),
            our_headers(),
            contents,
            plan.link,
            plan.link_after,
            plan.module,
            plan.versions,
        ]
        make = functools.partial(_make, plan, sources, Steps(limit_s))
        return made("libraries", parts, make, cache.outside_files_unchanged) / LIBRARY
    except TimeoutError:
        raise BuildTimeout(f"did not compile within {limit_s:g} s") from None
    except (UnavailableError, OSError) as error:  # the ordinary build says so, if it is affected
        raise Declined(str(error)) from None


@functools.cache
def _splitter() -> str:
    """Another release may decline other sources, or split them otherwise."""
    return digest([file.read_text("utf-8") for file in sorted(Path(__file__).parent.glob("*.py"))])


def _read_source(plan: Plan, file: str) -> tuple[list[Token], Flags]:
    if not file.endswith((".cu", ".cpp", ".cc", ".cxx")):
        raise Declined(f"{Path(file).name} is neither CUDA nor C++")
    flags = read_command(plan.commands[file], file.endswith(".cu"))

    def find(include: Token) -> tuple[str, str] | None:
        name = include.header
        if name.startswith(("cutlass/", "cute/")):
            raise Declined("it uses CUTLASS")
        beside = [Path(plan.folder, include.file).parent] if include.words[1].text != "<" else []
        for folder in (*beside, *map(Path, flags.user_folders)):
            path = os.path.normpath(folder / name)
            if (text := plan.read(path)) is None:
                continue
            kinds = (headers.BINDING, headers.DEVICE_ONLY, headers.ON_BOTH_SIDES)
            if any(kind.fullmatch(name) for kind in kinds):
                raise Declined(f"it has a {name} of its own")
            return _from(plan.folder, path), text
        return None

    if (text := plan.read(file)) is None:
        raise Declined(f"{file} can't be read")
    return with_headers(text, _from(plan.folder, file), find), flags


def _from(folder: str, path: str) -> str:
    return path.removeprefix(f"{folder}/") if folder else path


def _without_user_folders(flags: Flags) -> dict[str, object]:
    return vars(flags) | {"user_folders": None}


def _require_a_gain(sources: list[tuple[list[Token], Flags]]) -> None:
    has_cuda = any(flags.nvcc for _, flags in sources)
    included = [name for tokens, _ in sources for name in headers.headers_in(tokens)]
    has_binding = any(map(headers.BINDING.fullmatch, included))
    if not ((has_cuda and has_binding) or {*included} & {*headers.WITH_TENSORS}):
        raise Declined(NO_GAIN)


def _make(plan: Plan, sources: list[tuple[list[Token], Flags]], steps: Steps, folder: Path) -> None:
    units = [Unit(*source, str(at), plan.module) for at, source in enumerate(sources)]
    private = Counter(name for unit in units if unit.split for name in unit.split.private_kernels)
    if shared := [name for name, count in private.items() if count > 1]:
        raise Declined(f"several files have a kernel {shared[0]}")
    if sum(unit.module is not None for unit in units) > 1:
        raise Declined("it has several modules")
    try:
        objects = _objects(units, steps, plan.versions)
    except CompileFailed as error:
        if not _NEEDS_PYBIND11.search(error.log):
            raise
        for unit in units:
            unit.use_real_pybind11()
        objects = _objects(units, steps, plan.versions)
    _link(plan, units, objects, steps, folder)
    _require_definitions(units, folder / LIBRARY, steps)
    cache.record_outside_files(folder, plan.link_after)


def _objects(units: list[Unit], steps: Steps, versions: str) -> list[Path]:
    # Preparing costs less than nvcc's passes over torch's headers, but more than one compile of
    # a C++ file. So a build without CUDA leaves it to the next build that could use it.
    if not any(unit.split and unit.has_tensors for unit in units):
        for unit in units:
            due = [prepared.is_due() for prepared in unit.preparation()]
            if not all(due):
                unit.use_real_pybind11()
                unit.is_prepared = False
    for host, guest in ((host, guest) for host in units for guest in units if host is not guest):
        if host.can_host(guest):
            host.guest, units = guest, [unit for unit in units if unit is not guest]
            break
    each = steps.together(*(functools.partial(unit.objects, steps, versions) for unit in units))
    return [file for files in each for file in files]


def _link(plan: Plan, units: list[Unit], objects: list[Path], steps: Steps, folder: Path) -> None:
    text = "".join(unit.line_function() for unit in units)
    text = f"#pragma GCC visibility push(hidden)\n{text}void* PyInit_{MODULE}();\n"
    text += "#pragma GCC visibility pop\n"
    for name in (unit.module for unit in units if unit.module):
        text += f"void* PyInit_{name}() {{ return PyInit_{MODULE}(); }}\n"
    (folder / "names.cpp").write_text(f'extern "C" {{\n{text}}}\n', encoding="utf-8")
    # The linker takes most of a second to read torch's libraries, and needs only their names.
    names = [found[1] for flag in plan.link_after if (found := _TORCH_LIBRARY.fullmatch(flag))]
    stubs = [f"-L{_empty_libraries(names, plan.link[0], steps)}"] if names else []
    needed = ["-Wl,--no-as-needed", *(f"-l{name}" for name in names)]
    files = ["-fPIC", "names.cpp", *map(str, objects)]
    steps.run([*plan.link, *files, *stubs, *plan.link_after, *needed], folder)


def _empty_libraries(names: list[str], compiler: str, steps: Steps) -> Path:
    def make(folder: Path) -> None:
        for name in set(names):
            file = f"lib{name}.so"
            flags = ["-shared", "-nostdlib", f"-Wl,-soname,{file}", "-o", file]
            steps.run([compiler, *flags, "-x", "c++", os.devnull], folder)

    return made("objects", [sorted(names), compiler], make)


def _require_definitions(units: list[Unit], library: Path, steps: Steps) -> None:
    """A missing function shows only on loading, and the ordinary build may have had it."""
    names = {name for unit in units for name in names_in(unit.tokens)}
    for symbol in symbols_of(library, "--undefined-only", steps):
        parts = re.match(r"(?:\w+ )?((?:\w+::)*\w+)[<(]", symbol)
        path = parts[1].split("::") if parts else [""]
        if path[0] not in LIBRARY_NAMESPACES and names.issuperset(path):
            raise Declined(f"{symbol} is not defined")
