"""The entry point, which turns errors into one message and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence

from kernelgauge.cli.arguments import parser
from kernelgauge.errors import KernelgaugeError, StorageError


def main(argv: Sequence[str] | None = None) -> int:
    """0 when the command completed, 1 if results could not be stored, 2 on bad input."""
    arguments = parser().parse_args(argv)
    try:
        from kernelgauge.cli import running

        try:
            {"run": running.run, "demo": running.demo}[arguments.command](arguments)
        except KernelgaugeError as error:
            running.complain(f"error: {error}")
            return 1 if isinstance(error, StorageError) else 2
    except KeyboardInterrupt:
        print("interrupted; --resume goes on from the results that were stored", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as from `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
