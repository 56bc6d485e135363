"""`profile` and `sanitize`."""

from argparse import ArgumentParser

from kernelgauge.cli.flags.common import NewCommand, add_kernel_lookup
from kernelgauge.cli.flags.settings import add_generate_inputs


def add_commands(command: NewCommand) -> None:
    _add_profile(command("profile", "find what limits a kernel, with Nsight Compute"))
    _add_sanitize(command("sanitize", "find a kernel's bad accesses and races"))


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
    add("--device", default="cuda:0", help="default: cuda:0")
    add(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each tool (default: 300)"
    )
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", dest="output", action="store_const", const="json", help="the summary as JSON")
    add("--raw", dest="output", action="store_const", const="raw", help="the tool's own text")
    add_kernel_lookup(command)
    add_generate_inputs(command)
