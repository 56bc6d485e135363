"""`trace`, `apply`, `explain` and `lock`."""

from kernelgauge.cli.flags.common import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
