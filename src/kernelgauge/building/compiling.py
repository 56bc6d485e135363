"""The ordinary build: runs a recipe's commands as they are, into the build cache."""

import functools
import re
from pathlib import Path

from kernelgauge.building import cache
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.recipe import LIBRARY, SOURCES, Recipe, module_name
from kernelgauge.building.running import TIME_LIMIT_S, run
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import BuildError, BuildTimeout

_AT_ONCE = 4


def compiled(recipe: Recipe, limit_s: float = TIME_LIMIT_S) -> Path:
    """The library, from the cache if it is there."""
    make = functools.partial(_make, recipe, limit_s=limit_s)
    return cache.entry("libraries", recipe.key, make, cache.outside_files_unchanged) / LIBRARY


def _make(recipe: Recipe, folder: Path, limit_s: float) -> None:
    for source in recipe.solution.sources:
        path = folder / SOURCES / source.path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source.content, encoding="utf-8")
    objects = [f"unit{number}.o" for number in range(len(recipe.units))]
    commands, limit = _commands(recipe, folder, objects), TimeLimit(limit_s)
    try:
        for start in range(0, len(commands), _AT_ONCE):
            run(commands[start : start + _AT_ONCE], folder, limit)
        run([[*recipe.link, *objects, *recipe.link_after]], folder, limit)
    except TimeoutError:
        raise BuildTimeout(f"did not compile within {limit_s:g} s") from None
    except BuildError as error:
        blame_machine(error, recipe.solution)
        raise
    cache.record_outside_files(folder, recipe.link_after)
    for name in objects:
        (folder / name).unlink(missing_ok=True)


def _commands(recipe: Recipe, folder: Path, objects: list[str]) -> list[list[str]]:
    commands = []
    for number, unit in enumerate(recipe.units):
        file = f"{SOURCES}/{unit.path}"
        if unit.path.endswith(".cu") and not re.fullmatch(r"[\w./-]+", unit.path, re.ASCII):
            file = _plainly_named(folder, number, file)
        name = f"-DTORCH_EXTENSION_NAME={module_name(recipe.solution)}"
        files = ["-c", file, "-o", objects[number], "-MMD", "-MF", f"unit{number}.d"]
        commands.append([*unit.command, name, *files])
    return commands


def _plainly_named(folder: Path, number: int, file: str) -> str:
    """A plainly named file that includes the user's: nvcc hands file names to a shell."""
    if re.search(r'["\\\n]', file):
        raise BuildError(f"sources: nvcc can't take the name {file!r}; rename the file")
    (folder / f"unit{number}.cu").write_text(f'#include "{file}"\n', encoding="utf-8")
    return f"unit{number}.cu"
