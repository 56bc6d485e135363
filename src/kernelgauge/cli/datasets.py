"""`validate`, `validate-render` and `convert`."""

import os
import sys
from argparse import Namespace
from datetime import datetime
from pathlib import Path

from kernelgauge.authoring import converting
from kernelgauge.cli.console import complain, config_from, show
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import replace, writing
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats.reading import parse
from kernelgauge.formats.text import read_text
from kernelgauge.report.plain_text import plain
from kernelgauge.validating import validation
from kernelgauge.validating.report import CHECKS, Report, lines_of

_OUTPUTS = ("stdout", "json", "text")
_STYLES = {"error": "red", "warning": "yellow", "info": ""}
_SHOWN = 5


def validate(arguments: Namespace) -> int:
    folder = arguments.folder or arguments.dataset or os.environ.get("FIB_DATASET_PATH")
    if not folder:
        raise InputError('no dataset was named; write "kernelgauge validate DATASET"')
    checks = _listed("--checks", arguments.checks, CHECKS)
    checks = [check for check in checks if not (check == "benchmark" and arguments.disable_gpu)]
    outputs = _listed("--outputs", arguments.outputs, _OUTPUTS)
    root, report = validation.validate(
        Path(folder), config_from(arguments), checks, arguments.op_types or ()
    )
    if arguments.json:
        print(report.model_dump_json())
    elif "stdout" in outputs:
        most = _SHOWN if len(outputs) > 1 else None
        show((plain(line, _STYLES[level]) for level, line in lines_of(report, most)), sys.stdout)
    texts = {
        "json": ("json", report.model_dump_json(indent=2) + "\n"),
        "text": ("txt", _text(report)),
    }
    base, below = (
        (arguments.output_folder, Path()) if arguments.output_folder else (root, Path("reports"))
    )
    stem = f"report-{datetime.now():%Y%m%d-%H%M%S-%f}"
    for suffix, text in (texts[kind] for kind in outputs if kind in texts):
        try:
            with writing(base, below / f"{stem}.{suffix}") as path:
                replace(path, text.encode(errors="replace"))
            complain(f"wrote {path}", "dim")
        except StorageError as error:
            if arguments.output_folder:
                raise
            complain(
                f"warning: the report was not saved ({error.__cause__}); name an --output-folder",
                "yellow",
            )
            break
    return int(report.status == "error")


def validate_render(arguments: Namespace) -> None:
    text = _text(parse(Report, read_text(arguments.report), str(arguments.report)))
    if arguments.output is None:
        print(text, end="")
        return
    try:
        replace(arguments.output, text.encode(errors="replace"))
    except OSError as error:
        raise StorageError(
            f"{arguments.output}: can't be written ({error.strerror}); name another"
        ) from None


def convert(arguments: Namespace) -> None:
    output = arguments.output or arguments.target
    if output is None:
        raise InputError('no output was named; write "kernelgauge convert SOURCE --output FOLDER"')
    dataset = TraceSet.from_path(arguments.source)
    if not (written := converting.convert(dataset, output)):
        raise InputError(f"{arguments.source}: has nothing that FlashInfer-Trace can express")
    complain(f"wrote {len(written)} of {len(dataset.definitions)} definitions to {output}", "")


def _listed(flag: str, text: str | None, choices: tuple[str, ...]) -> list[str]:
    names = (
        [name.strip().lower() for name in text.split(",")] if text is not None else list(choices)
    )
    for name in names:
        if name not in choices:
            raise InputError(f'{flag}: "{name}" is not known; choose among {",".join(choices)}')
    return names


def _text(report: Report) -> str:
    return "".join(f"{plain(line).plain}\n" for _, line in lines_of(report))
