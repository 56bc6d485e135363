"""The entry point, which turns errors into one message and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from kernelgauge.cli.parser import parser
from kernelgauge.errors import KernelgaugeError, StorageError


def main(argv: Sequence[str] | None = None) -> int:
    """0 when done, 1 for a wrong kernel or a failure to write, 2 on bad input."""
    top = parser()
    arguments = top.parse_args(argv)
    if arguments.command is None:
        top.print_help(sys.stderr)
        return 2
    try:
        from kernelgauge.cli import console

        console.show_notices(getattr(arguments, "log_level", "INFO"))
        module = import_module(f"kernelgauge.cli.{arguments.group}")
        command = getattr(module, arguments.command.replace("-", "_"))
        try:
            return command(arguments) or 0
        except KernelgaugeError as error:
            console.tell(f"error: {error}", "red")
            return 1 if isinstance(error, StorageError) else 2
    except KeyboardInterrupt:
        if arguments.command == "run":
            print("interrupted; --resume goes on from the stored results", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as from `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
