"""`html`: one page with the results, their charts and the charting library in it.

The data is compressed and in base64, so no string of a user's is ever in the page's markup. The
scripts show strings as text alone, and the page's policy allows no other script and no request.
"""

import base64
import gzip
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from pydantic_core import to_json

from kernelgauge import __version__
from kernelgauge.dataset.standings import PASSED, Case, Result
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import save_file
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.formats import Solution
from kernelgauge.formats.definition import written_reference
from kernelgauge.report import ranking, views
from kernelgauge.report.boards import Board, Contest, reference_ms
from kernelgauge.report.output import Report, Row, Section, printable

_SCRIPTS = ("elements.js", "address.js", "tables.js", "charts.js", "definition.js", "main.js")
_CURVE = [0, *(round(2 ** (step / 16), 4) for step in range(-64, 129))]
"""The values of p on the curves: zero, and from 1/16 to 256."""

_LOG_ENDS = 1000
_WINNER = (
    *("size", "solution", "latency_ms", "baseline_speedup", "speedup", "limit_share", "bound"),
    *("runner_up", "lead", "note", "own_share"),
)


def write_page(path: Path, title: str, dataset: TraceSet, boards: Sequence[Board]) -> Report:
    if not boards:
        raise InputError(f'{dataset.root}: has no results to show; "kernelgauge run" makes them')
    data = _page_data(dataset, boards) | {"title": printable(title), "release": __version__}
    page = _page(to_json(data, inf_nan_mode="null")).encode()
    save_file(path, page)
    row = {"path": str(path), "bytes": len(page)}
    return Report("html", [*row], [Section("", (), [row])], [str(path)])


def _page(data: bytes) -> str:
    parts = files(__package__) / "page"
    code = "\n".join((parts / name).read_text("utf-8") for name in _SCRIPTS)
    scripts = {"library": _library(), "script": f'"use strict";\n{code}'}
    digests = [hashlib.sha256(script.encode()).digest() for script in scripts.values()]
    return Template((parts / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{base64.b64encode(each).decode()}'" for each in digests),
        style=(parts / "page.css").read_text("utf-8"),
        data=base64.b64encode(gzip.compress(data, compresslevel=1, mtime=0)).decode(),
    )


def _library() -> str:
    """plotly.js, as the Python package ships it. That package itself is slow to import."""
    spec = find_spec("plotly")
    path = Path(spec.origin).parent / "package_data/plotly.min.js" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise UnavailableError('the page needs plotly; run: pip install "plotly>=6"')
    # In a script, both can only be within a string or a pattern, where the escape is the same "<".
    return path.read_text("utf-8").replace("</script", r"\x3c/script").replace("<!--", r"\x3c!--")


def _page_data(dataset: TraceSet, boards: Sequence[Board]) -> Row:
    """What the page shows. Every score is computed here, and none in its scripts."""
    # Each text is numbered once: a build's log is the same for all of a solution's workloads.
    texts = defaultdict[str, int](itertools.count().__next__)
    drawn = [_board(board, texts) for board in boards]
    names = {row["solution"] for board in drawn for row in board["solutions"]}
    return {
        "boards": drawn,
        "curve": _CURVE,
        "texts": list(texts),
        "solutions": [_solution(s) for name, s in boards[0].solutions.items() if name in names],
        "definitions": [
            {"name": name, "description": d.description, "reference": written_reference(d)}
            for name, d in dataset.definitions.items()
            if name in boards[0].workloads
        ],
    }


def _solution(solution: Solution) -> Row:
    return {
        "name": solution.name,
        "author": solution.author,
        "language": solution.spec.language.value,
        "description": solution.description,
        "sources": [[source.path, source.content] for source in solution.sources],
    }


def _board(board: Board, texts: dict[str, int]) -> Row:
    solutions = ranking.solutions_on(board)
    authors = ranking.authors_among(solutions, board)
    return {
        "name": str(board.conditions),
        "solutions": [entrant.row(()) for entrant in solutions],
        "authors": [entrant.row([1]) | _curves(entrant) for entrant in authors],
        "contests": [_contest(board, contest, texts) for contest in board.contests],
    }


def _curves(entrant: ranking.Entrant) -> Row:
    curves = {"fast": entrant.fast(_CURVE), "win": entrant.win(_CURVE)}
    return {name: [round(share, 4) for share in curve] for name, curve in curves.items()}


def _contest(board: Board, contest: Contest, texts: dict[str, int]) -> Row:
    passes, rejections = [], []
    for place, results in enumerate(contest.cases.values()):
        for result in results.values():
            name = texts[result.solution]
            if result.status == PASSED:
                ns, ungated = round(1e6 * result.latency_ms), int(result.gated is False)
                low_ns, high_ns = round(1e6 * result.low_ms), round(1e6 * result.high_ms)
                passes.append((place, name, ns, low_ns, high_ns, ungated))
            else:
                words = (result.status, _ends(result.reason), _ends(result.evaluation.log))
                rejections.append([place, name, *(texts[word] for word in words)])
    return {
        "definition": contest.definition,
        "baseline": contest.baseline,
        "is_against_reference": contest.baseline is None and any(contest.baseline_ms.values()),
        "cases": [_case(case, [*results.values()]) for case, results in contest.cases.items()],
        "winners": [
            {key: row.get(key) for key in _WINNER} | _details(results.get(row.get("solution", "")))
            for row, results in zip(
                views.winners(board, contest), contest.cases.values(), strict=True
            )
        ],
        "passes": passes,
        "rejections": rejections,
    }


def _details(winner: Result | None) -> Row:
    if not (record := winner.evaluation.kernelgauge if winner else None):
        return {}
    over_compiled = record.baseline and record.baseline.speedup
    return {
        "variants": len(record.variants),
        "compile_speedup": over_compiled and over_compiled.factor,
        "backward_ms": record.backward and record.backward.solution.backward.latency_ms,
    }


def _case(case: Case, results: Sequence[Result]) -> Row:
    passes = [result for result in results if result.status == PASSED]
    counted = max(passes, key=lambda result: bool(result.limit_ms), default=None)
    record = counted.evaluation.kernelgauge if counted else None
    limit = record.limit if record else None
    return {
        "label": str(case),
        "axes": case.axes,
        "reference_ms": reference_ms(passes),
        "limit": limit and vars(limit),
    }


def _ends(log: str) -> str:
    """A compiler's first words matter, and a traceback's last."""
    if (cut := len(log) - 2 * _LOG_ENDS) <= 0:
        return log
    return f"{log[:_LOG_ENDS]}\n[{cut} more characters are in the result]\n{log[-_LOG_ENDS:]}"
