"""`validate`, `validate-render`, `convert` and `retire`."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from kernelgauge.authoring import converting
from kernelgauge.cli.console import show, tell
from kernelgauge.cli.settings import benchmark_config
from kernelgauge.dataset import retired
from kernelgauge.dataset.standings import PASSED, results_of
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import save_file
from kernelgauge.errors import InputError
from kernelgauge.formats.reading import parse
from kernelgauge.formats.text import read_text
from kernelgauge.report.output import plain
from kernelgauge.validating import validation
from kernelgauge.validating.report import Report, as_text, lines_of, save_report

_STYLES = {"error": "red", "warning": "yellow", "info": ""}
_SHOWN_IF_SAVED = 5


def validate(arguments: Namespace) -> int:
    folder = arguments.folder or arguments.dataset or os.environ.get("FIB_DATASET_PATH")
    if not folder:
        raise InputError('no dataset was named; write "kernelgauge validate DATASET"')
    checks = [c for c in arguments.checks if not (c == "benchmark" and arguments.disable_gpu)]
    root, report = validation.validate(
        Path(folder), benchmark_config(arguments), checks, arguments.op_types or ()
    )
    files = [output for output in arguments.outputs if output != "stdout"]
    if arguments.json:
        print(report.model_dump_json())
    elif "stdout" in arguments.outputs:
        lines = lines_of(report, _SHOWN_IF_SAVED if files else None)
        show((plain(line, _STYLES[level]) for level, line in lines), sys.stdout)
    for path in save_report(report, files, root, arguments.output_folder):
        tell(f"wrote {path}", "dim")
    return 1 if report.status == "error" else 0


def validate_render(arguments: Namespace) -> None:
    text = as_text(parse(Report, read_text(arguments.report), str(arguments.report)))
    if arguments.output is None:
        print(text, end="")
    else:
        save_file(arguments.output, text.encode(errors="replace"))


def convert(arguments: Namespace) -> None:
    dataset, output = TraceSet.from_path(arguments.source), arguments.output
    if not (written := converting.convert(dataset, output)):
        raise InputError(f"{arguments.source}: has nothing that FlashInfer-Trace can express")
    tell(f"wrote {len(written)} of {len(dataset.definitions)} definitions to {output}")


def retire(arguments: Namespace) -> None:
    dataset = TraceSet.from_path(arguments.dataset)
    traces = [trace for group in dataset.traces.values() for trace in group]
    chosen = []
    for name in arguments.solutions:
        rejections = [
            (trace, result)
            for trace in traces
            if trace.solution == name and arguments.workload in (None, trace.workload.uuid)
            for result in results_of([trace])
            if result.status != PASSED and arguments.status in (None, result.status)
        ]
        if not rejections:
            raise InputError(f'"{name}" has no such rejection; "report visualize" lists them all')
        chosen += rejections
    assert dataset.root is not None, "it was read from a folder"
    path = retired.retire(dataset.root, [trace for trace, _ in chosen])
    for _, result in chosen:
        tell(f"{result.solution}, {result.case}: {result.status}: {result.reason}")
    tell(f'retired {len(chosen)}; "run --resume" redoes them, and removing {path} undoes this')
