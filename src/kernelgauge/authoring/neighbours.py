"""Finds the files beside a source file that it includes or imports. Nothing is run."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from kernelgauge.building.needs import includes
from kernelgauge.dataset.layout import files_in
from kernelgauge.errors import InputError
from kernelgauge.formats.text import read_text


def files_used_by(file: Path) -> list[Path]:
    """A file, and those in or below its folder that it includes or imports, at any remove."""
    found, seen = [file], set[Path]()
    for path in found:
        for near in _files_named_in(path, file.parent):
            if near in seen:
                continue
            seen.add(near)
            name = Path(os.path.relpath(near, file.parent))
            if ".." not in name.parts:
                used = file.parent / name
                if used.is_file() and used not in found:
                    found.append(used)
            elif near.is_file() and path.suffix != ".py":
                raise InputError(
                    f"{path}: includes {near}, which is outside its folder; "
                    "move that in, or name a folder that holds both"
                )
    return found


def _files_named_in(path: Path, root: Path) -> Iterator[Path]:
    """Every file that an include or an import there could mean, whether it exists or not."""
    text = read_text(path)
    if path.suffix != ".py":
        names = [name for name in includes(text) if not name.startswith("/")]
        yield from (folder / name for name in names for folder in (path.parent, root))
        return
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # building it says where
        return
    is_in_package = path.parent != root and (path.parent / "__init__.py").is_file()
    plain_bases = [root] if is_in_package else [root, path.parent]
    for node in nodes:
        bases = plain_bases
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
                if node.level:
                    bases = [path.parent.joinpath(*[".."] * (node.level - 1))]
                    yield bases[0] / "__init__.py"
            case ast.Call(args=[argument, *_]) if _is_import_module(node.func):
                is_written_out = isinstance(argument, ast.Constant)
                names = [str(argument.value)] if isinstance(argument, ast.Constant) else []
                if is_in_package and not is_written_out:  # it could be any module of the package
                    yield from files_in(root / path.relative_to(root).parts[0], ".py")
            case _:
                continue
        for stem in bases:
            yield from (file for name in names for file in _files_along(stem, name))


def _is_import_module(function: ast.expr) -> bool:
    return "import_module" in (getattr(function, "attr", None), getattr(function, "id", None))


def _files_along(stem: Path, dotted: str) -> Iterator[Path]:
    for part in filter(str.isidentifier, dotted.split(".")):
        stem = stem / part
        yield from (Path(f"{stem}.py"), stem / "__init__.py")
