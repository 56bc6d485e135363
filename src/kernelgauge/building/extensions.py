"""Gives torch's `load_inline` and `load` the fast path.

Torch writes its sources and its ninja file as always. Where it would run ninja, the commands in
that file go to the fast path, and ninja runs only if that declines.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelgauge import torch_internals
from kernelgauge.building import needs, paths
from kernelgauge.building.blame import extension_error, quoted_output
from kernelgauge.building.fast.library import Plan
from kernelgauge.building.fast.tokens import Declined
from kernelgauge.building.recipe import LIBRARY
from kernelgauge.building.running import TIME_LIMIT_S
from kernelgauge.errors import BuildError
from kernelgauge.formats import Solution
from kernelgauge.formats.base import digest
from kernelgauge.formats.provenance import BuildPath

_RunNinja = Callable[[str, bool, str], None]
_FILE_FLAGS = ("-c", "-o", "-MF", "--dependency-output")
_DEPENDENCY_FLAGS = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_FAILURE = "failure.txt"
_FAILURE_LASTS_S = 6 * 3600
_AHEAD_AT_ONCE = 4
_intercepted: list[BuildPath] = []


def builds_extension(solution: Solution) -> bool:
    """Only a hint at what is worth setting up. No verdict depends on a solution's text."""
    texts = (source.content for source in solution.sources)
    return not needs.is_compiled(solution) and any("cpp_extension" in text for text in texts)


@contextlib.contextmanager
def building_extensions(path: BuildPath) -> Iterator[None]:
    """Within an outer one, it does nothing."""
    if _intercepted:
        yield
        return
    with _intercepting(path, lambda ninja: functools.partial(_build_to_run, ninja, path)):
        yield


@contextlib.contextmanager
def building_ahead(
    path: BuildPath, on_wait: Callable[[], None]
) -> Iterator[dict[str, Future[None]]]:
    """For a dry run: a solution's extensions build side by side, until it first uses one.

    Gives the builds by folder. Leaving waits for them, and `on_wait` is called before each wait.
    """
    builds: dict[str, Future[None]] = {}

    def starting(ninja: _RunNinja) -> _RunNinja:
        def start(folder: str, verbose: bool, error_prefix: str) -> None:
            builds[folder] = pool.submit(_build, ninja, path, True, folder, False, error_prefix)

        return start

    def deferring(load: Callable[[str, str, bool], Any]) -> Callable[[str, str, bool], Any]:
        def load_later(name: str, folder: str, is_python_module: bool) -> Any:
            @functools.cache
            def loaded() -> Any:
                if folder in builds:
                    on_wait()
                    builds[folder].result()
                return load(name, folder, is_python_module)

            if not is_python_module:
                return loaded()
            module = ModuleType(name)
            vars(module)["__getattr__"] = lambda attribute: getattr(loaded(), attribute)
            return module

        return load_later

    with (
        _intercepting(path, starting),
        torch_internals.extension_import_wrapped(deferring),
        ThreadPoolExecutor(_AHEAD_AT_ONCE) as pool,
    ):
        try:
            yield builds
        finally:
            on_wait()


@contextlib.contextmanager
def _intercepting(path: BuildPath, wrap: Callable[[_RunNinja], _RunNinja]) -> Iterator[None]:
    _intercepted.append(path)
    try:
        with torch_internals.ninja_run_wrapped(wrap):
            yield
    finally:
        _intercepted.pop()


def _build_to_run(
    ninja: _RunNinja, path: BuildPath, directory: str, verbose: bool, error_prefix: str
) -> None:
    """Without a GPU, a launch does nothing and raises nothing, which would look like a bug."""
    _build(ninja, path, False, directory, verbose, error_prefix)
    has_cuda = b"rule cuda_compile" in Path(directory, "build.ninja").read_bytes()
    if has_cuda and os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("No CUDA GPUs are available")


def _build(
    ninja: _RunNinja,
    path: BuildPath,
    is_ahead: bool,
    directory: str,
    verbose: bool,
    error_prefix: str,
) -> None:
    folder = Path(directory)
    asked = subprocess.run(["ninja", "-t", "commands"], cwd=folder, capture_output=True, text=True)
    lines = asked.stdout.splitlines()
    if not (lines and lines[-1].endswith(".so")):  # a program, or objects for setuptools
        ninja(directory, verbose, error_prefix)
        return
    target = folder / lines[-1].split()[-1]
    plan = functools.partial(_plan, lines, target.stem)
    if library := paths.try_fast(target.stem, plan, path, TIME_LIMIT_S):
        (folder / ".ninja_log").unlink(missing_ok=True)  # or ninja would take it for its own
        draft = target.with_suffix(".draft")
        shutil.copy(library, draft)
        draft.replace(target)
        return
    failure, inputs = folder / _FAILURE, _inputs(lines)
    if not is_ahead:
        _raise_earlier_failure(failure, inputs)
    try:
        # Never verbose, which would leave the compiler's words out of the error.
        ninja(directory, False, error_prefix)
    except RuntimeError as error:
        output = quoted_output(error) or ""
        if is_ahead and isinstance(extension_error(output, ""), BuildError):
            failure.write_text(f"{inputs}\n{error}", encoding="utf-8")
        raise


def _raise_earlier_failure(failure: Path, inputs: str) -> None:
    """A build that failed ahead is not repeated while it holds the GPU. That serves only once."""
    try:
        age_s, text = time.time() - failure.stat().st_mtime, failure.read_text("utf-8")
        failure.unlink()
    except OSError:
        return
    if text.startswith(f"{inputs}\n") and age_s < _FAILURE_LASTS_S:
        raise RuntimeError(text.partition("\n")[2])


def _inputs(lines: list[str]) -> str:
    files = []
    for line in lines:
        with contextlib.suppress(ValueError, OSError):
            words = shlex.split(line)
            files.append(Path(words[words.index("-c") + 1]).read_bytes().hex())
    return digest([lines, files])


def _plan(lines: list[str], module: str) -> Plan:
    if any(character in "".join(lines) for character in "$`;&|<>*?~"):
        raise Declined("its flags have shell syntax")
    try:
        *compiles, link = map(shlex.split, lines)
    except ValueError:
        raise Declined("its flags have unpaired quotes") from None
    commands, objects = {}, []
    for words in compiles:
        if "-c" not in words:
            raise Declined("its device code is linked separately")
        named = {word: words[at + 1] for at, word in enumerate(words) if word in _FILE_FLAGS}
        objects.append(named["-o"])
        dropped = {*named, *named.values(), *_DEPENDENCY_FLAGS}
        commands[named["-c"]] = [word for word in words if word not in dropped]
    start = min(map(link.index, objects))
    flags = [word for word in link[start:-2] if word not in objects]
    folder = os.path.commonpath([str(Path(file).parent) for file in commands])
    return Plan(commands, paths.read_file, folder, [link[start - 1], "-o", LIBRARY], flags, module)
