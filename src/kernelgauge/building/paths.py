"""Chooses between the fast and the ordinary build, and remembers which made each library."""

from collections.abc import Callable
from pathlib import Path

from kernelgauge.building.compiling import compiled
from kernelgauge.building.fast.library import NO_GAIN, Plan, fast_library
from kernelgauge.building.fast.tokens import Declined
from kernelgauge.building.recipe import SOURCES, Recipe, module_name
from kernelgauge.formats.provenance import LONGEST_TEXT, MOST_ENTRIES, BuildPath, Built

built: dict[str, Built] = {}
"""By name, the libraries that this process has asked for."""


def note(name: str, path: BuildPath, reason: str | None = None) -> None:
    if len(built) < MOST_ENTRIES:
        name = name[:LONGEST_TEXT]
        built[name] = Built(name=name, path=path, reason=reason and reason[:LONGEST_TEXT])


def try_fast(name: str, plan: Callable[[], Plan], path: BuildPath, limit_s: float) -> Path | None:
    """None if it is left to the ordinary build."""
    reason = None
    if path == "fast":
        try:
            library = fast_library(plan(), limit_s)
        except Declined as declined:
            reason = None if str(declined) == NO_GAIN else str(declined)
        else:
            note(name, "fast")
            return library
    note(name, "ordinary", reason)
    return None


def library_from(recipe: Recipe, path: BuildPath, limit_s: float) -> Path:
    name = recipe.solution.get_entry_path().as_posix()
    return try_fast(name, lambda: _plan(recipe), path, limit_s) or compiled(recipe, limit_s)


def read_file(path: str) -> str | None:
    """Only by an absolute path: a build has no working folder of the user's."""
    file = Path(path)
    if not (file.is_absolute() and file.is_file()):
        return None
    try:
        return file.read_text("utf-8")
    except UnicodeDecodeError:
        raise Declined(f"{file.name} is not UTF-8") from None


def _plan(recipe: Recipe) -> Plan:
    texts = {f"{SOURCES}/{source.path}": source.content for source in recipe.solution.sources}
    return Plan(
        commands={f"{SOURCES}/{unit.path}": unit.command for unit in recipe.units},
        read=lambda path: texts[path] if path in texts else read_file(path),
        folder="",
        link=recipe.link,
        link_after=recipe.link_after,
        module=module_name(recipe.solution),
        versions=recipe.toolchain,
    )
