"""`check`, `run` and `demo`."""

from argparse import ArgumentParser
from pathlib import Path

from kernelgauge.cli.flags.authoring import add_source
from kernelgauge.cli.flags.common import (
    NewCommand,
    add_checking,
    add_common,
    add_dataset,
    add_executor,
    add_selection,
    add_timing,
)


def add_commands(command: NewCommand) -> None:
    _add_check(command("check", "checking", "check and time one kernel from its source files"))
    _add_run(command("run", "running", "check and time a dataset's solutions"))
    demo = command("demo", "running", "run the built-in starter dataset")
    demo.add_argument(
        "--output", type=Path, metavar="FOLDER", help="keep the dataset and its results here"
    )
    add_common(demo)


def _add_run(command: ArgumentParser) -> None:
    add = command.add_argument
    add("datasets", nargs="*", type=Path, metavar="DATASET", help="a dataset's folder")
    add("--local", type=Path, action="append", default=[], metavar="DATASET", help="the same")
    add("--stress", action="store_true", help="then try other scales, offsets and nearby sizes")
    for add_group in (add_selection, add_checking, add_timing, add_executor, add_common):
        add_group(command)


def _add_check(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file, a folder or solution JSON")
    add("--reference", type=Path, metavar="FILE", help="a Python file with run and get_inputs")
    add("--watch", action="store_true", help="check again on every save")
    add("--remote", metavar="URL", help="have the server at this address evaluate it")
    for add_group in (add_source, add_dataset, add_checking, add_timing, add_common):
        add_group(command)
