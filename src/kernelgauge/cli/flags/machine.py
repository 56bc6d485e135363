"""`doctor` and `cache`."""

from kernelgauge.cli.flags.common import NewCommand


def add_commands(command: NewCommand) -> None:
    command("doctor", "list what this machine can build and time")
    cache = command("cache", "show or clear the build cache")
    cache.add_argument("action", nargs="?", choices=["clear"], help="empty it first")
