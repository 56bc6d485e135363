"""The parser and the entry point, which turns errors into one message and an exit status."""

import atexit
import errno
import gc
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from kernelgauge import __version__
from kernelgauge.cli import flags, program_flags  # noqa: F401 - they declare the commands
from kernelgauge.cli.declaring import COMMANDS
from kernelgauge.errors import KernelgaugeError, StorageError


def main(argv: Sequence[str] | None = None) -> int:
    """0 when done, 1 for a wrong kernel or a failure to write, 2 on bad input."""
    top = parser()
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: PTH123, SIM115 - None if it is closed
    arguments = top.parse_args(argv)
    if arguments.command is None:
        top.print_help(sys.stderr)
        return 2
    try:
        from kernelgauge.cli import console

        console.show_notices(getattr(arguments, "log_level", "INFO"))
        try:
            with _starting_ahead(arguments):
                module = import_module(f"kernelgauge.cli.{arguments.group}")
                status = getattr(module, arguments.command.replace("-", "_"))(arguments) or 0
            sys.stdout.flush()  # here, and not on exit, where its failure would be a traceback
            return status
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
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        print(f"error: the output can't be written ({error.strerror}); free space", file=sys.stderr)
        return 1


def _starting_ahead(arguments: Namespace) -> AbstractContextManager[None]:
    is_elsewhere = getattr(arguments, "executor", "") == "ray" or getattr(arguments, "remote", "")
    if arguments.command not in ("run", "check", "demo") or is_elsewhere:
        return nullcontext()
    from kernelgauge.evaluating.processes.launching import starting_ahead

    atexit.register(gc.freeze)  # skips the garbage collection at exit, which takes 60 ms
    return starting_ahead()


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="kernelgauge",
        description="Tells whether a GPU kernel is right, and how fast it really is.",
        epilog='Start with "kernelgauge demo". For its flags, put --help after a command.',
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"kernelgauge {__version__}")
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    for name, (group, summary, add_flags) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(group=group)
        add_flags(command)
    return top
