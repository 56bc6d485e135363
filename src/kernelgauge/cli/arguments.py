"""The parser of the whole command line."""

from argparse import ArgumentParser

from kernelgauge import __version__
from kernelgauge.cli.flags import applying, authoring, datasets, evaluating, reporting, serving


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="kernelgauge",
        description="Tells whether a GPU kernel is right, and how fast it really is.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"kernelgauge {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        made.set_defaults(module=module)
        return made

    for group in (evaluating, authoring, datasets, reporting, applying, serving):
        group.add_commands(command)
    return top
