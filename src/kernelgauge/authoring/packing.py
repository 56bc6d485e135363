"""Between a solution and files: a source file, a folder, or the contest starter kit's layout.

config.toml                 [solution] and [build]
solution/<language>/...     the sources

A kernel's files are those in its folder, or those that one file uses.
"""

import logging
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from kernelgauge.authoring.lookup import Lookup
from kernelgauge.authoring.neighbours import files_used_by
from kernelgauge.authoring.references import is_task
from kernelgauge.building.needs import includes
from kernelgauge.dataset import gpu_mode
from kernelgauge.dataset.kernelbench import SOLUTION_CLASS, is_solution
from kernelgauge.dataset.layout import solution_file
from kernelgauge.dataset.reading import read_solution
from kernelgauge.dataset.writing import require_new_folder, save_file, write_files, write_solution
from kernelgauge.errors import InputError
from kernelgauge.formats import BuildSpec, Solution
from kernelgauge.formats.reading import explain, record_of
from kernelgauge.formats.solution import COMPILED_SUFFIXES, language_of, sources_of
from kernelgauge.formats.text import read_text
from kernelgauge.supported import LANGUAGES, for_cpu

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG = "config.toml"
SOLUTION_FILE = "solution.json"

_log = logging.getLogger(__name__)
_Table = dict[str, Any]

_ENTRY_SUFFIXES = (*COMPILED_SUFFIXES, ".py")
_SOURCE_SUFFIXES = (*_ENTRY_SUFFIXES, ".h", ".hpp", ".cuh", ".inl", ".inc")

_EXPORTED = re.compile(r'(?:TVM_FFI_DLL_EXPORT_TYPED_FUNC\s*\(\s*|\.def\s*\(\s*")(\w+)')
_PYTHON_STATEMENT = re.compile(r"^(import \w|from [\w.]+ import |def \w+\()", re.MULTILINE)
_DEFINED = re.compile(r"^(?:def (\w+)\s*\(|(\w+) *=)", re.MULTILINE)
_UNDER_JIT = re.compile(r"^@.*jit.*\n(?:[^d].*\n)*?def (\w+)", re.MULTILINE)


def solution_from(
    path: Path,
    *,
    name: str | None = None,
    definition: str | None = None,
    author: str | None = None,
    entry: str | None = None,
    reference: Path | None = None,
    default_definition: Callable[[], str | None] = lambda: None,
) -> Solution:
    """From a source file, a folder or solution JSON. What is given wins over what they say.

    A `reference` file stands for the definition, and is left out of a folder's sources.
    """
    stored, build, texts = _read(path, reference)
    given = {"name": name, "definition": definition or (reference and reference.stem)}
    given = {key: value for key, value in (given | {"author": author}).items() if value is not None}
    fields = {"name": path.absolute().stem, "author": "unknown"} | stored | given
    if is_task(reference) and not (entry or "entry_point" in build):
        entry = gpu_mode.entry_in([texts[path.name]] if path.name in texts else texts.values())
    fields["spec"] = _complete_build(path, build, texts, entry)
    fields["sources"] = sources_of(texts)
    fields["definition"] = fields.get("definition") or default_definition()
    if not fields["definition"]:
        raise InputError(
            f"{path}: names no definition; give --definition NAME, or to check it, --reference FILE"
        )
    try:
        return Solution.model_validate(fields)
    except ValidationError as error:
        place = path / CONFIG if (path / CONFIG).is_file() else path
        raise InputError(f"{place}: {explain(error)}") from None


def solution_of_texts(
    texts: dict[str, str], name: str, definition: str, entry: str | None, **build: str
) -> Solution:
    """From sources that are in no file. `build` has any keys of its spec that are known."""
    spec = _complete_build(Path(), build, texts, entry)
    about = {"name": name, "definition": definition, "author": "unknown"}
    return record_of(Solution, about | {"spec": spec, "sources": sources_of(texts)}, name)


def suffix_of(text: str) -> str:
    """The suffix that a file of this source would have. Python may hold C++ in its strings."""
    if not includes(text) or _PYTHON_STATEMENT.search(text):
        return ".py"
    return ".cu" if re.search(r"__global__|__device__|<<<", text) else ".cpp"


def files_of(path: Path) -> list[Path]:
    """All that `solution_from` may read, for watching."""
    if not path.is_dir():
        return files_used_by(path)
    return [*files_in(path), *files_in(path / "solution", any_suffix=True), path / CONFIG]


def save_solution(solution: Solution, output: Path) -> Path:
    """As the file `output`; at its place in the dataset `output`; or else in that folder."""
    if (output / "definitions").is_dir():
        with closing(Lookup(output)) as lookup:
            definition = lookup.definition(solution.definition)
        write_solution(output, definition, solution)
        return output / solution_file(definition, solution)
    path = output / SOLUTION_FILE if output.is_dir() else output
    save_file(path, f"{solution.model_dump_json(indent=2)}\n".encode())
    return path


def unpack(solution: Solution, folder: Path) -> Path:
    """Write a new folder that gives the same solution again. Returns its entry point's file."""
    require_new_folder(folder)
    about = solution.model_dump(mode="json", exclude={"spec", "sources"}, exclude_none=True)
    build = solution.spec.model_dump(mode="json", exclude_none=True)
    home = f"solution/{build['language']}"
    texts = {f"{home}/{source.path}": source.content for source in solution.sources}
    write_files(folder, texts | {CONFIG: tomli_w.dumps({"solution": about, "build": build})})
    return folder / home / solution.get_entry_path()


def _read(path: Path, reference: Path | None) -> tuple[_Table, _Table, dict[str, str]]:
    """A solution's top-level fields, those of its spec, and its sources by path."""
    if path.suffix == ".json" and not path.is_dir():
        stored = read_solution(path).model_dump(mode="json")
        build, listed = stored.pop("spec"), stored.pop("sources")
        return stored, build, {source["path"]: source["content"] for source in listed}
    if path.is_file() and path.suffix not in _ENTRY_SUFFIXES:
        lower = path.suffix.lower()
        suffix = lower if lower in _ENTRY_SUFFIXES else f"one of {', '.join(_ENTRY_SUFFIXES)}"
        raise InputError(f"{path}: compilers go by the suffix; rename it to end in {suffix}")
    stored, build = _read_config(path)
    root = _source_root(path, build)
    files = files_in(root, any_suffix=root != path) if path.is_dir() else files_used_by(path)
    if reference and path.is_dir():
        others = [file for file in files if file.resolve() != reference.resolve()]
        used = {file for other in others if other.suffix == ".py" for file in files_used_by(other)}
        files = [file for file in files if file in others or file in used]
    if not files:
        raise InputError(f"{root}: holds no source files; name the folder that has them")
    return stored, build, {f.relative_to(root).as_posix(): read_text(f) for f in files}


def _complete_build(path: Path, build: _Table, texts: dict[str, str], entry: str | None) -> _Table:
    language = str(build.get("language", language_of(texts))).lower()
    named = entry or build.get("entry_point")
    # A file that was named has the entry point, and not those that it imports.
    searched = {path.name: texts[path.name]} if path.name in texts and path.is_file() else texts
    return {
        "target_hardware": ["any" if for_cpu(language) else "cuda"],
        **build,
        "language": language,
        "entry_point": entry_point(searched, language, named and str(named)),
    }


def _read_config(path: Path) -> tuple[_Table, _Table]:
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


def entry_point(sources: Mapping[str, str], language: str, named: str | None) -> str:
    """`file::symbol`, from the whole, the symbol or nothing: `run`, else the only function."""
    if named and "::" in named:
        return named
    models = [path for path, text in sources.items() if path.endswith(".py") and is_solution(text)]
    if len(models) == 1 and named in (None, SOLUTION_CLASS):
        return f"{models[0]}::{SOLUTION_CLASS}"
    wanted, is_native = named or "run", language in LANGUAGES
    suffixes = COMPILED_SUFFIXES if is_native else ".py"
    code = {path: text for path, text in sources.items() if path.endswith(suffixes)}
    found = [
        f"{path}::{name}"
        for path, text in code.items()
        for name in (_EXPORTED.findall(text) if is_native else _python_functions(text, wanted))
    ]
    fitting = {entry for entry in found if entry.endswith(f"::{wanted}")}
    if not fitting and not named:
        fitting = {entry for entry in found if entry.endswith(f"::{gpu_mode.ENTRY}")} or set(found)
    if len(fitting) == 1:
        return fitting.pop()
    names_run = any(re.search(r"\brun\b", text) for text in code.values())
    # The patterns miss names from macros or imports. If the name is absent, the build fails.
    if not found or (len(code) == 1 and (named or names_run)):
        return f"{next(iter(code or sources))}::{wanted}"
    raise InputError(
        f"the entry point is not clear (found: {', '.join(found)}); "
        "call one function run, or name it with --entry"
    )


def _python_functions(text: str, wanted: str) -> list[str]:
    """The wanted name, and other functions unless they are private or under a `jit` decorator."""
    kernels = set(_UNDER_JIT.findall(text))
    return [
        function or variable
        for function, variable in _DEFINED.findall(text)
        if (function or variable) in (wanted, gpu_mode.ENTRY)
        or (function and function not in kernels and function[0] != "_")
    ]
