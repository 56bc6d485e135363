"""Saves a validation report as JSON and as text."""

import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from kernelgauge.dataset.writing import replace, writing
from kernelgauge.errors import StorageError
from kernelgauge.report.plain_text import printable
from kernelgauge.validating.report import Report, lines_of

_log = logging.getLogger(__name__)
_SUFFIXES = {"json": "json", "text": "txt"}


def as_text(report: Report) -> str:
    return "".join(f"{printable(line)}\n" for _, line in lines_of(report))


def save_report(
    report: Report, forms: Sequence[str], dataset: Path, folder: Path | None
) -> list[Path]:
    """Into `folder`, else the dataset's `reports/`: there, a failure is only a warning."""
    root, below = (folder, Path()) if folder else (dataset, Path("reports"))
    stem, written = f"report-{datetime.now():%Y%m%d-%H%M%S-%f}", []
    try:
        for form in forms:
            text = as_text(report) if form == "text" else f"{report.model_dump_json(indent=2)}\n"
            with writing(root, below / f"{stem}.{_SUFFIXES[form]}") as path:
                replace(path, text.encode(errors="replace"))
            written.append(path)
    except StorageError as error:
        if folder:
            raise
        _log.warning("the report was not saved (%s); name an --output-folder", error.__cause__)
    return written
