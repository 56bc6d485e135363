"""`html`: one page with the results, their charts and the charting library in it.

The data is compressed and in base64, so no string of a user's is ever in the page's markup. The
scripts show strings as text alone, and the page's policy allows no other script and no request.
"""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from pydantic_core import to_json

from kernelgauge import __version__
from kernelgauge.dataset.output_files import save_file
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.report.boards import Board
from kernelgauge.report.output import Report, Section
from kernelgauge.report.page_data import page_data
from kernelgauge.report.plain_text import printable

_SCRIPTS = ("elements.js", "tables.js", "charts.js", "definition.js", "main.js")


def write_page(path: Path, title: str, dataset: TraceSet, boards: Sequence[Board]) -> Report:
    if not boards:
        raise InputError(f'{dataset.root}: has no results to show; "kernelgauge run" makes them')
    data = page_data(dataset, boards) | {"title": printable(title), "release": __version__}
    page = _page(to_json(data, inf_nan_mode="null")).encode()
    save_file(path, page)
    row = {"path": str(path), "bytes": len(page)}
    return Report("html", [*row], [Section("", (), [row])], [str(path)])


def _page(data: bytes) -> str:
    parts = files(__package__) / "page"
    own = "\n".join((parts / name).read_text("utf-8") for name in _SCRIPTS)
    scripts = {"library": _library(), "script": f'"use strict";\n{own}'}
    digests = [hashlib.sha256(script.encode()).digest() for script in scripts.values()]
    return Template((parts / "page.html").read_text("utf-8")).substitute(
        scripts,
        allowed=" ".join(f"'sha256-{base64.b64encode(own).decode()}'" for own in digests),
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
