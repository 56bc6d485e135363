"""`validate`, `validate-render` and `convert`."""

from argparse import ArgumentParser
from pathlib import Path

from kernelgauge.cli.flags.common import NewCommand, add_checking, add_device, add_log_level


def add_commands(command: NewCommand) -> None:
    _add_validate(command("validate", "datasets", "check a dataset's files, and test its tests"))
    render = command("validate-render", "datasets", "turn a validation report's JSON into text")
    render.add_argument("report", type=Path, metavar="REPORT")
    render.add_argument("--output", type=Path, metavar="FILE", help="default: stdout")
    convert = command("convert", "datasets", "write any dataset as today's FlashInfer-Trace")
    convert.add_argument("source", type=Path, metavar="SOURCE")
    convert.add_argument("target", nargs="?", type=Path, metavar="FOLDER", help="a new folder")
    convert.add_argument("--output", type=Path, metavar="FOLDER", help="the same")
    for each in (render, convert):
        add_log_level(each)


def _add_validate(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", nargs="?", type=Path, metavar="DATASET", help="default: $FIB_DATASET_PATH")
    add("--dataset", "--local", type=Path, metavar="DATASET", help="the same")
    add("--definitions", nargs="+", action="extend", metavar="NAME", help="only these")
    add("--op-types", nargs="+", action="extend", metavar="NAME", help="only these")
    add(
        "--checks",
        metavar="LIST",
        help="of layout,definition,workload,solution,trace,baseline,benchmark",
    )
    add("--disable-gpu", action="store_true", help="leave out benchmark, which runs references")
    add("--outputs", metavar="LIST", help="of stdout,json,text (default: all)")
    add("--output-folder", type=Path, metavar="FOLDER", help="default: reports, in the dataset")
    add("--json", action="store_true", help="print the report as JSON")
    for add_group in (add_device, add_checking, add_log_level):
        add_group(command)
