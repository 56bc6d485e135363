"""`run` and `demo`."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from kernelgauge.cli.flags import settings
from kernelgauge.cli.flags.common import NewCommand, add_datasets, add_log_level


def add_commands(command: NewCommand) -> None:
    _add_run(command("run", "check and time a dataset's solutions"))
    demo = command("demo", "run the built-in starter dataset")
    demo.add_argument(
        "--output", type=Path, metavar="FOLDER", help="keep the dataset and its results here"
    )
    add_device_and_output(demo)


def add_device_and_output(command: ArgumentParser) -> None:
    """For every command that prints results as it makes them."""
    settings.add_device(command)
    settings.add_clock(command)
    command.add_argument(
        "--json", action="store_true", help="print one trace per line, and nothing else, on stdout"
    )
    add_log_level(command)


def _add_run(command: ArgumentParser) -> None:
    add_datasets(command)
    command.add_argument(
        "--stress", action="store_true", help="then try other scales, offsets and nearby sizes"
    )
    _add_selection(command)
    settings.add_checking(command)
    settings.add_timing(command)
    settings.add_executor(command)
    add_device_and_output(command)


def _add_selection(command: ArgumentParser) -> None:
    add = command.add_argument_group("what to run").add_argument
    add("--definitions", nargs="+", action="extend", metavar="NAME", help="only these definitions")
    add("--solutions", nargs="+", action="extend", metavar="NAME", help="only these solutions")
    add("--resume", action="store_true", help="only what has no result yet, or has changed")
    add("--save-results", action=BooleanOptionalAction, default=True, help="append to the dataset")
    add(
        "--use-isolated-runner",
        action="store_true",
        default=None,
        help="a new process for each workload, not only for each solution",
    )
