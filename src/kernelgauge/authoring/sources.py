"""Source files as a solution: which files belong, their language, and the entry point."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelgauge.building.needs import includes
from kernelgauge.dataset.kernelbench import SOLUTION_CLASS, is_solution
from kernelgauge.errors import InputError
from kernelgauge.formats.solution import COMPILED_SUFFIXES
from kernelgauge.formats.text import read_text

_SOURCE_SUFFIXES = (*COMPILED_SUFFIXES, ".py", ".h", ".hpp", ".cuh", ".inl", ".inc")
_NATIVE_ENTRY = re.compile(r'(?:TVM_FFI_DLL_EXPORT_TYPED_FUNC\s*\(\s*|\.def\s*\(\s*")(\w+)')
_PYTHON_ENTRY = re.compile(r"^(?:def (\w+)\s*\(|(\w+) *=)", re.MULTILINE)


def files_in(folder: Path, any_suffix: bool = False) -> list[Path]:
    """The sources at any depth, without hidden folders and Python's caches."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if (any_suffix or path.suffix in _SOURCE_SUFFIXES)
        and path.is_file()
        and not path.name.endswith(("~", ".so", ".o", ".pyc"))
        and not any(
            part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts
        )
    ]


def files_with(file: Path) -> list[Path]:
    """A file, and those in or below its folder that it includes or imports, at any remove."""
    found = [file]
    for path in found:
        for near in _neighbours(path, file.parent):
            name = Path(os.path.relpath(near, file.parent))
            if ".." not in name.parts:
                own = file.parent / name
                found += [own] * (own.is_file() and own not in found)
            elif near.is_file() and path.suffix != ".py":
                raise InputError(
                    f"{path}: includes {near}, which is outside its folder; "
                    "move that in, or name a folder that holds both"
                )
    return found


def _neighbours(path: Path, root: Path) -> Iterator[Path]:
    if path.suffix != ".py":
        names = [name for name in includes(read_text(path)) if not name.startswith("/")]
        yield from (folder / name for name in names for folder in (path.parent, root))
        return
    try:
        nodes = list(ast.walk(ast.parse(read_text(path))))
    except SyntaxError:  # building it says where
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            base = path.parent.joinpath(*[".."] * (level - 1), *module.split("."))
            for stem in (base, *(base.joinpath(*name.name.split(".")) for name in node.names)):
                yield from (Path(f"{stem}.py"), stem / "__init__.py")


def entry_point(sources: Mapping[str, str], language: str, named: str | None) -> str:
    """`file::symbol`, from either half or none: `run`, else the one function that it can be."""
    if named and "::" in named:
        return named
    models = [path for path, text in sources.items() if path.endswith(".py") and is_solution(text)]
    if len(models) == 1 and named in (None, SOLUTION_CLASS):
        return f"{models[0]}::{SOLUTION_CLASS}"
    is_native = language in ("cuda", "cpp")
    found = [
        (path, name)
        for path, text in sources.items()
        if path.endswith(COMPILED_SUFFIXES if is_native else ".py")
        for name in (_NATIVE_ENTRY.findall(text) if is_native else _python_functions(text, named))
    ]
    for fitting in ([e for e in found if e[1] == (named or "run")], [] if named else found):
        if len(set(fitting)) == 1:
            return "::".join(fitting[0])
    if len(sources) == 1 or not found:  # building it gives the better message
        code = [
            path for path in sources if path.endswith(COMPILED_SUFFIXES if is_native else ".py")
        ]
        return f"{(code or list(sources))[0]}::{named or 'run'}"
    choices = ", ".join("::".join(entry) for entry in found) or "none"
    raise InputError(f"the entry point is not clear; name it with --entry (found: {choices})")


def _python_functions(text: str, named: str | None) -> list[str]:
    """Those that the host can call: not private, and not under a `jit` decorator."""
    kernels = set(re.findall(r"^@.*jit.*\n(?:[^d].*\n)*?def (\w+)", text, re.MULTILINE))
    return [
        function or variable
        for function, variable in _PYTHON_ENTRY.findall(text)
        if variable in (named, "run")
        or (function and function not in kernels and function[0] != "_")
    ]
