"""Finds the files beside a source file that it includes or imports. Nothing is run."""

import ast
import functools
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
    is_in_package = path.parent != root and (path.parent / "__init__.py").is_file()
    for level, name in _imports_in(text):
        if name is None:
            if is_in_package:  # it could be any module of the package
                yield from files_in(root / path.relative_to(root).parts[0], ".py")
        elif level:
            base = path.parent.joinpath(*[".."] * (level - 1))
            yield from (base / "__init__.py", *_files_along(base, name))
        else:
            for base in [root] if is_in_package else [root, path.parent]:
                yield from _files_along(base, name)


@functools.lru_cache(maxsize=1024)  # `--watch` asks many times a second
def _imports_in(text: str) -> list[tuple[int, str | None]]:
    """Each with its number of leading dots. The name is None where the code computes it."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):  # building it says where
        return []
    found: list[tuple[int, str | None]] = []
    for node in nodes:
        match node:
            case ast.Import():
                found += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom():
                found += [(node.level, f"{node.module or ''}.{one.name}") for one in node.names]
            case ast.Call(args=[name, *_]) if _is_import_module(node.func):
                found.append((0, str(name.value) if isinstance(name, ast.Constant) else None))
    return [*dict.fromkeys(found)]


def _is_import_module(function: ast.expr) -> bool:
    return "import_module" in (getattr(function, "attr", None), getattr(function, "id", None))


def _files_along(stem: Path, dotted: str) -> Iterator[Path]:
    for part in filter(str.isidentifier, dotted.split(".")):
        stem = stem / part
        yield from (Path(f"{stem}.py"), stem / "__init__.py")
