"""`serve`, `mcp`, `profile` and `sanitize`."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path

from kernelgauge.cli.flags.authoring import add_source
from kernelgauge.cli.flags.common import (
    NewCommand,
    add_checking,
    add_dataset,
    add_executor,
    add_generating,
    add_log_level,
    add_timing,
)


def add_commands(command: NewCommand) -> None:
    _add_profile(command("profile", "inspecting", "find what limits a kernel, with Nsight Compute"))
    _add_sanitize(command("sanitize", "inspecting", "find a kernel's bad accesses and races"))
    _add_serve(command("serve", "serving", "evaluate solutions that are sent over HTTP"))
    mcp = command("mcp", "serving", "give an agent tools, over MCP on standard input and output")
    mcp.add_argument(
        "--save-results",
        action=BooleanOptionalAction,
        default=True,
        help="add each solution that passes all workloads to the dataset",
    )
    for add_group in (add_dataset, _add_judging):
        add_group(mcp)


def _add_serve(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--local", type=Path, required=True, metavar="DATASET", help="a dataset's folder")
    add("--host", default="127.0.0.1", help="any but loopback needs $KERNELGAUGE_TOKEN")
    add("--port", type=_between(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    add("--store", type=Path, metavar="FILE", help="the tasks and their results (SQLite)")
    add("--max-queue", type=_between(1, 10**9), default=10000, metavar="N", help="unfinished tasks")
    add("--max-body-mb", type=_between(1, 200), default=8, metavar="N", help="of one request")
    for add_group in (add_executor, _add_judging):
        add_group(command)


def _add_judging(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--devices",
        "--device",
        type=lambda listed: [device.strip() for device in listed.split(",")],
        action="extend",
        help="cpu, cuda or a list such as cuda:0,cuda:2 (default: every GPU, else the CPU)",
    )
    add("--clock", choices=["auto", "cupti", "events", "host"], help="default: the best there is")
    for add_group in (add_checking, add_timing, add_log_level):
        add_group(command)


def _add_profile(command: ArgumentParser) -> None:
    _add_subject(command)
    add = command.add_argument
    add("--set", default="detailed", help="of Nsight Compute's sections: basic, detailed or full")
    add("--section", dest="sections", action="append", default=[], help="one more to collect")
    add("--kernel-name", metavar="REGEX", help="only these kernels")
    add("--page", choices=["details", "raw", "source"], help="print this page as it is")
    add("--ncu-path", default="ncu", metavar="PROGRAM")


def _add_sanitize(command: ArgumentParser) -> None:
    _add_subject(command)
    command.add_argument(
        "--tool",
        dest="tools",
        action="append",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        help="default: all four",
    )
    command.add_argument("--sanitizer-path", default="compute-sanitizer", metavar="PROGRAM")


def _add_subject(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", metavar="KERNEL", help="a source file, a folder, solution JSON or a stored name")
    add("--workload", metavar="UUID", help="default: the definition's first")
    add("--reference", type=Path, metavar="FILE", help="stands for the definition, as in check")
    add("--device", default="cuda:0", help="default: cuda:0")
    add(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each tool (default: 300)"
    )
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", dest="output", action="store_const", const="json", help="the summary as JSON")
    add("--raw", dest="output", action="store_const", const="raw", help="the tool's own text")
    for add_group in (add_source, add_dataset, add_generating):
        add_group(command)


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"should be from {least} to {most}")
        return int(text)

    return number
