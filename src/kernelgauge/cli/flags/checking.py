"""`check`."""

from pathlib import Path

from kernelgauge.cli.flags import settings
from kernelgauge.cli.flags.common import NewCommand, add_kernel_lookup
from kernelgauge.cli.flags.running import add_device_and_output


def add_commands(command: NewCommand) -> None:
    check = command("check", "check and time one kernel from its source files")
    add = check.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file, a folder or solution JSON")
    add_kernel_lookup(check)
    add("--watch", action="store_true", help="check again on every save")
    add("--remote", metavar="URL", help="have the server at this address evaluate it")
    settings.add_checking(check)
    settings.add_timing(check)
    add_device_and_output(check)
