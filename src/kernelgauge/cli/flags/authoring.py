"""The commands for a kernel's source files, and for the machine."""

from argparse import ArgumentParser
from pathlib import Path

from kernelgauge.cli.flags.common import NewCommand, add_dataset


def add_commands(command: NewCommand) -> None:
    _add_new(command("new", "authoring", "write a stub for a definition"))
    _add_pack(command("pack", "authoring", "turn source files into solution JSON"))
    unpack = command("unpack", "authoring", "turn solution JSON into a folder")
    unpack.add_argument("solution", type=Path, metavar="FILE")
    unpack.add_argument(
        "--output", type=Path, metavar="FOLDER", help="default: the solution's name"
    )
    _add_export(command("export", "authoring", "write a solution's shared library and manifest"))
    cache = command("cache", "authoring", "show or clear the build cache")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    doctor = command("doctor", "authoring", "list what this machine can build and time")
    doctor.add_argument("--json", action="store_true", help="print it as JSON")


def _add_new(command: ArgumentParser) -> None:
    add = command.add_argument
    add("definition", metavar="DEFINITION")
    add(
        "--language", required=True, choices=["python", "triton", "cuda", "cpp", "tilelang", "cupy"]
    )
    add("--binding", choices=["tvm-ffi", "torch"], default="tvm-ffi", help="for cuda and cpp")
    add("--author", default="unknown")
    add("--output", type=Path, metavar="FOLDER", help="default: DEFINITION_LANGUAGE")
    add_dataset(command)


def _add_pack(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file or a folder")
    add("--output", type=Path, metavar="FILE", help="default: solution.json, in or beside KERNEL")
    add("--name", help="default: that in config.toml, else KERNEL's")
    add("--author")
    add_source(command)


def _add_export(command: ArgumentParser) -> None:
    add = command.add_argument
    add("solution", metavar="SOLUTION", help="its name, a source file, a folder or solution JSON")
    add("--output", type=Path, default=Path(), metavar="FOLDER", help="default: the current one")
    add("--reference", type=Path, metavar="FILE", help="stands for the definition, as in check")
    add("--arch", help="such as sm_80 (default: this machine's GPU, else sm_90a)")
    add_source(command)
    add_dataset(command)


def add_source(command: ArgumentParser) -> None:
    command.add_argument("--definition", metavar="NAME", help="what the kernel implements")
    command.add_argument(
        "--entry", metavar="[FILE::]NAME", help="default: run, or the only function there is"
    )
