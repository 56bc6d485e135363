"""Between a solution and files: a source file, a folder, or the contest starter kit's layout.

config.toml                 [solution] and [build]
solution/<language>/...     the sources
"""

import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from kernelgauge.authoring import sources
from kernelgauge.dataset.reading import read_solution
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats import BuildSpec, Solution
from kernelgauge.formats.reading import explain
from kernelgauge.formats.solution import language_of
from kernelgauge.formats.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG = "config.toml"

_log = logging.getLogger(__name__)


def solution_from(
    path: Path,
    given: Mapping[str, str | None],
    reference: Path | None = None,
    only_definition: Callable[[], str | None] = lambda: None,
) -> Solution:
    """`given` may set name, definition, author and entry, and wins over what the files say.

    A `reference` file stands for the definition, and is left out of a folder's sources.
    """
    about = {key: value for key, value in given.items() if value is not None}
    entry = about.pop("entry", None)
    if reference:
        about["definition"] = reference.stem
    if path.suffix == ".json" and not path.is_dir():
        stored = read_solution(path).model_dump(mode="json")
        build, texts = stored.pop("spec"), {s["path"]: s["content"] for s in stored.pop("sources")}
    else:
        stored, build = _config(path)
        root = _source_root(path, build)
        # An empty file, such as __init__.py, is not allowed in a solution.
        texts = {
            f.relative_to(root).as_posix(): read_text(f) or "\n"
            for f in _files(path, root)
            if f == path or not (reference and f.resolve() == reference.resolve())
        }
        if not texts:
            raise InputError(f"{root}: holds no source files; name the folder that has them")
    language = str(build.setdefault("language", language_of(texts))).lower()
    named = entry or build.get("entry_point")
    # In a single file's company, only that file has the entry point.
    own = {path.name: texts[path.name]} if path.name in texts and path.is_file() else texts
    build |= {
        "language": language,
        "entry_point": sources.entry_point(own, language, named and str(named)),
    }
    build.setdefault("target_hardware", ["cuda" if language != "cpp" else "any"])
    fields = {"name": path.absolute().stem, "author": "unknown"} | stored | about
    if not fields.setdefault("definition", None) and (only := only_definition()):
        fields["definition"] = only
    if not fields["definition"]:
        raise InputError(f"{path}: names no definition; give --definition NAME")
    listed = [{"path": name, "content": text} for name, text in texts.items()]
    try:
        return Solution.model_validate(fields | {"spec": build, "sources": listed})
    except ValidationError as error:
        place = path / CONFIG if (path / CONFIG).is_file() else path
        raise InputError(f"{place}: {explain(error)}") from None


def files_of(path: Path) -> list[Path]:
    """All that `solution_from` may read, for watching."""
    return [*sources.files_in(path), path / CONFIG] if path.is_dir() else sources.files_with(path)


def unpack(solution: Solution, folder: Path) -> None:
    """Write a new folder from which `solution_from` gives the same solution."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: is not empty; name a new folder")
    about = solution.model_dump(mode="json", exclude={"spec", "sources"}, exclude_none=True)
    build = solution.spec.model_dump(mode="json", exclude_none=True)
    files = {f"solution/{build['language']}/{s.path}": s.content for s in solution.sources}
    files[CONFIG] = tomli_w.dumps({"solution": about, "build": build})
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode())
    except OSError as error:
        raise StorageError(f"{folder}: can't be written ({error}); name another folder") from None


def _config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (path / CONFIG).is_file():
        return {}, {}
    try:
        config = tomllib.loads(read_text(path / CONFIG))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path / CONFIG}: is not valid TOML ({error}); fix the syntax") from None
    about, build = config.get("solution", {}), config.get("build", {})
    if not (isinstance(about, dict) and isinstance(build, dict)):
        raise InputError(f"{path / CONFIG}: needs the tables [solution] and [build]; add them")
    for table, keys, model in (("solution", about, Solution), ("build", build, BuildSpec)):
        for key in sorted(keys.keys() - model.model_fields.keys()):
            _log.warning("%s: %s.%s is not a known key, and is ignored", path / CONFIG, table, key)
    return about, build


def _source_root(path: Path, build: Mapping[str, Any]) -> Path:
    if not path.is_dir():
        return path.parent
    if "language" not in build or not (path / "solution").is_dir():
        return path
    kit = path / "solution" / str(build["language"]).lower()
    if not kit.is_dir():
        raise InputError(f"{kit}: is missing; put the sources there, or fix language in {CONFIG}")
    return kit


def _files(path: Path, root: Path) -> list[Path]:
    if not path.is_dir():
        return sources.files_with(path)
    return sources.files_in(root, any_suffix=root != path)
