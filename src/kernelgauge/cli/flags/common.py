"""Flags that commands of several kinds share."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

NewCommand = Callable[[str, str], ArgumentParser]
"""Takes a command's name and a summary."""


def add_datasets(command: ArgumentParser) -> None:
    """Any number, by position or with FlashInfer-Bench's flag."""
    add = command.add_argument
    add("datasets", nargs="*", type=Path, metavar="DATASET", help="a dataset's folder")
    add("--local", type=Path, action="append", default=[], metavar="DATASET", help="the same")


def add_dataset_lookup(command: ArgumentParser) -> None:
    command.add_argument(
        "--dataset",
        type=Path,
        metavar="FOLDER",
        help="default: $FIB_DATASET_PATH, else the current folder if it is one, else the starter",
    )


def add_definition_and_entry(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--definition", metavar="NAME", help="what the kernel implements")
    add("--entry", metavar="[FILE::]NAME", help="default: run, or the only function there is")


def add_kernel_lookup(command: ArgumentParser) -> None:
    """What says which function is meant, and what it implements."""
    command.add_argument(
        "--reference",
        type=Path,
        metavar="FILE",
        help="a Python file with run and get_inputs, in place of a definition",
    )
    add_definition_and_entry(command)
    add_dataset_lookup(command)


def add_log_level(command: ArgumentParser) -> None:
    command.add_argument(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        default="INFO",
        help="WARNING hides progress; ERROR hides warnings too",
    )
