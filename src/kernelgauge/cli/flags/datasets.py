"""`validate` and `convert`."""

from kernelgauge.cli.flags.common import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
