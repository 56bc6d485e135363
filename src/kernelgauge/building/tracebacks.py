"""An exception from a user's code, told in terms of the user's own files."""

import heapq
import importlib
import re
import traceback
from pathlib import Path

from kernelgauge.building.blame import error_place, first_error, quoted_output
from kernelgauge.building.cache import sources_root
from kernelgauge.errors import BuildError, KernelgaugeError

_CONTEXT_LINES = 8
_HARNESS = (f"{Path(__file__).parents[1]}/", "<frozen importlib", str(Path(importlib.__file__)))


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own files that it crossed."""
    root = sources_root()
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
        lines = [error.msg]
    elif type(error).__name__ == "CompilationError":  # Triton's quotes the source first
        lines = lines[-1:]
    elif output := quoted_output(error):  # torch's quotes the commands first
        lines = [first_error(output)[1].partition("\n")[0]]
        places += _origin_of_error(output, [Path(file) for file, _ in places])
    in_sources = [(Path(file), line) for file, line in places if Path(file).is_relative_to(root)]
    place = ""
    if in_sources:
        file, line = in_sources[-1]
        place = f"{Path(*file.relative_to(root).parts[1:])}:{line}: "
    return place + ": ".join([type(error).__name__, *lines[:1]])


def _origin_of_error(output: str, crossed: list[Path]) -> list[tuple[str, int]]:
    """Where the solution has the line that the compiler names. `load_inline` compiles a copy."""
    root = sources_root()
    place = error_place(output, rf"(?P<file>{re.escape(str(root))}/.+?|/.+?/(main\.cpp|cuda\.cu))")
    folders = [root / f.relative_to(root).parts[0] for f in crossed if f.is_relative_to(root)]
    if not (place and folders):
        return []
    if Path(place[0]).is_relative_to(root):
        return [place]
    compiled, at = _stripped_lines(Path(place[0])), place[1] - 1
    around = {
        step: compiled[at + step]
        for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        if 0 <= at + step < len(compiled) and len(compiled[at + step]) > 2
    }
    scores = []
    for file in folders[-1].rglob("*.*"):
        lines = dict(enumerate(_stripped_lines(file), 1))
        for number in lines:
            found = [step for step, text in around.items() if text in lines.get(number + step, "")]
            # Escapes and f-strings change a line, so its neighbours count too.
            scores.append((len(found) + 2 * (0 in found), str(file), number))
    best = heapq.nlargest(2, scores)
    is_clear = best and best[0][0] >= 3 and [score for score, *_ in best].count(best[0][0]) == 1
    return [best[0][1:]] if is_clear else []


def _stripped_lines(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8").split("\n")]
    except (OSError, ValueError):
        return []


def users_traceback(error: BaseException) -> str:
    """The traceback from where the user's code was entered, with its files' own names.

    It is empty where the message says it all, as for a signature that does not fit.
    """
    if isinstance(error, BuildError) and error.__cause__:
        error = error.__cause__
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_HARNESS):
        frames = frames.tb_next
    if frames is None and isinstance(error, KernelgaugeError):
        return ""
    if frames is None and not isinstance(error, SyntaxError):  # it may be the harness's own fault
        frames = error.__traceback__
    text = "".join(traceback.format_exception(type(error), error, frames))
    return re.sub(rf"{re.escape(str(sources_root()))}/\w+/", "", text)
