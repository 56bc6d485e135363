"""`report` and its views."""

from kernelgauge.cli.flags.common import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
