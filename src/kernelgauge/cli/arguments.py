"""The commands and their flags. A setting's `dest` is its field in BenchmarkConfig."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from kernelgauge import __version__

FLAGS = {"devices": "--device", "constants": "--constant", "timeout_seconds": "--timeout"}
"""The settings whose flag is not simply their name."""


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="kernelgauge",
        description="Tells whether a GPU kernel is right, and how fast it really is.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"kernelgauge {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    summary = "check and time a dataset's solutions"
    run = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    run.add_argument("datasets", nargs="*", type=Path, metavar="DATASET", help="a dataset's folder")
    run.add_argument(
        "--local", type=Path, action="append", default=[], metavar="DATASET", help="the same"
    )
    _add_selection(run)
    _add_checking(run)
    _add_timing(run)
    _add_common(run)

    summary = "run the built-in starter dataset"
    demo = commands.add_parser("demo", help=summary, description=summary, allow_abbrev=False)
    demo.add_argument(
        "--output", type=Path, metavar="FOLDER", help="keep the dataset and its results here"
    )
    _add_common(demo)
    return top


def _add_selection(command: ArgumentParser) -> None:
    add = command.add_argument_group("what to run").add_argument
    add("--definitions", nargs="+", action="extend", metavar="NAME", help="only these definitions")
    add("--solutions", nargs="+", action="extend", metavar="NAME", help="only these solutions")
    add("--resume", action="store_true", help="only what has no result yet, or has changed")
    add("--save-results", action=BooleanOptionalAction, default=True, help="append to the dataset")
    add("--config", type=Path, metavar="FILE", help="a YAML file of settings; flags win over it")
    add(
        "--timeout",
        dest="timeout_seconds",
        type=float,
        metavar="SECONDS",
        help="for each solution on each workload (default: 300)",
    )
    add(
        "--use-isolated-runner",
        action="store_true",
        default=None,
        help="a new process for each workload, not only for each solution",
    )


def _add_checking(command: ArgumentParser) -> None:
    add = command.add_argument_group("checking").add_argument
    add(
        "--rule",
        choices=["default", "flashinfer", "sol", "kernelbench"],
        help="how outputs are compared; a tolerance alone selects flashinfer",
    )
    add("--precision", choices=["tf32", "fp16", "bf16"], help="accept this precision for float32")
    add("--atol", type=float, help="absolute tolerance")
    add("--rtol", type=float, help="relative tolerance")
    add("--required-matched-ratio", type=float, metavar="SHARE", help="of elements in tolerance")
    add(
        "--constant",
        dest="constants",
        action="append",
        metavar="NAME",
        help="an input that keeps its values, for kernels that repack weights once",
    )
    add("--seed", type=int, help="repeat the inputs of an earlier run")


def _add_timing(command: ArgumentParser) -> None:
    add = command.add_argument_group("timing").add_argument
    add("--cache", choices=["cold", "warm"], help="the GPU's L2 before each call (default: cold)")
    add("--warmup-runs", type=int, metavar="N", help="calls before timing (default: until stable)")
    add(
        "--iterations",
        type=int,
        metavar="N",
        help="timed calls (default: until the median is known)",
    )
    add("--num-trials", type=int, metavar="N", help="multiplies --iterations")
    add(
        "--no-profile-baseline",
        dest="profile_baseline",
        action="store_false",
        default=None,
        help="don't time the reference",
    )


def _add_common(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--device",
        dest="devices",
        type=lambda listed: [device.strip() for device in listed.split(",")],
        action="extend",
        metavar="DEVICES",
        help="cpu, cuda or a list such as cuda:0,cuda:2 (default: every GPU, else the CPU)",
    )
    add("--clock", choices=["auto", "cupti", "events", "host"], help="default: the best there is")
    add("--json", action="store_true", help="print one trace per line, and nothing else, on stdout")
    add(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        default="INFO",
        help="WARNING hides progress; ERROR hides warnings too",
    )
