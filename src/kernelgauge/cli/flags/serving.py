"""`serve`, `mcp`, `profile` and `sanitize`."""

from kernelgauge.cli.flags.common import NewCommand


def add_commands(command: NewCommand) -> None:
    pass
