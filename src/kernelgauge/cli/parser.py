"""The parser of the whole command line."""

from argparse import ArgumentParser
from functools import partial
from importlib import import_module

from kernelgauge import __version__

_GROUPS = (
    *("checking", "running", "reporting", "authoring", "datasets"),
    *("applying", "profiling", "serving", "machine"),
)
"""For each name, `cli.flags.NAME` declares commands, and `cli.NAME` has a function for each."""


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="kernelgauge",
        description="Tells whether a GPU kernel is right, and how fast it really is.",
        epilog='Start with "kernelgauge demo". For its flags, put --help after a command.',
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"kernelgauge {__version__}")
    commands = top.add_subparsers(title="commands", dest="command", metavar="COMMAND")

    def new_command(group: str, name: str, summary: str) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(group=group)
        return command

    for group in _GROUPS:
        import_module(f"kernelgauge.cli.flags.{group}").add_commands(partial(new_command, group))
    return top
