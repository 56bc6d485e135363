"""Flags that several commands share. A setting's `dest` is its field in BenchmarkConfig."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable
from pathlib import Path

NewCommand = Callable[[str, str, str], ArgumentParser]
"""Takes a command's name, the module of `cli` with a function of that name, and a summary."""

FLAGS = {"devices": "--device", "constants": "--constant", "timeout_seconds": "--timeout"}
"""The settings whose flag is not simply their name."""


def add_dataset(command: ArgumentParser) -> None:
    command.add_argument(
        "--dataset",
        type=Path,
        metavar="FOLDER",
        help="default: $FIB_DATASET_PATH, else the current folder if it is one, else the starter",
    )


def add_selection(command: ArgumentParser) -> None:
    add = command.add_argument_group("what to run").add_argument
    add("--definitions", nargs="+", action="extend", metavar="NAME", help="only these definitions")
    add("--solutions", nargs="+", action="extend", metavar="NAME", help="only these solutions")
    add("--resume", action="store_true", help="only what has no result yet, or has changed")
    add("--save-results", action=BooleanOptionalAction, default=True, help="append to the dataset")
    add(
        "--use-isolated-runner",
        action="store_true",
        default=None,
        help="a new process for each workload, not only for each solution",
    )


def add_checking(command: ArgumentParser) -> None:
    add = command.add_argument_group("checking").add_argument
    add(
        "--rule",
        choices=["default", "flashinfer", "sol", "kernelbench"],
        help="how outputs are compared; a tolerance alone selects flashinfer",
    )
    add(
        "--precision",
        choices=["tf32", "fp16", "bf16", "fp8"],
        help="accept work done in this precision",
    )
    add("--atol", type=float, help="absolute tolerance")
    add("--rtol", type=float, help="relative tolerance")
    add("--required-matched-ratio", type=float, metavar="SHARE", help="of elements in tolerance")
    add("--max-error-cap", type=float, metavar="ERROR", help="the most that any element may be off")
    add_generating(command)
    add(
        "--constant",
        dest="constants",
        action="append",
        metavar="NAME",
        help="an input that keeps its values, for kernels that repack weights once",
    )
    add("--config", type=Path, metavar="FILE", help="a YAML file of settings; flags win over it")
    add(
        "--timeout",
        dest="timeout_seconds",
        type=float,
        metavar="SECONDS",
        help="for each build, and for each solution on each workload (default: 300)",
    )
    add("--seed", type=int, help="repeat the inputs of an earlier run")


def add_generating(command: ArgumentParser) -> None:
    command.add_argument(
        "--generate-inputs",
        action="store_true",
        default=None,
        help="make valid page tables and other inputs where a workload's blobs are missing",
    )


def add_timing(command: ArgumentParser) -> None:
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


def add_executor(command: ArgumentParser) -> None:
    add = command.add_argument_group("where to run").add_argument
    add("--executor", choices=["local", "ray"], help="this machine (default), or a Ray cluster")
    add("--ray-address", metavar="HOST:PORT", help="the cluster's head (default: a local Ray)")


def add_device(command: ArgumentParser) -> None:
    command.add_argument(
        "--device",
        dest="devices",
        type=lambda listed: [device.strip() for device in listed.split(",")],
        action="extend",
        metavar="DEVICES",
        help="cpu, cuda or a list such as cuda:0,cuda:2 (default: every GPU, else the CPU)",
    )


def add_common(command: ArgumentParser) -> None:
    add_device(command)
    add = command.add_argument
    add("--clock", choices=["auto", "cupti", "events", "host"], help="default: the best there is")
    add("--json", action="store_true", help="print one trace per line, and nothing else, on stdout")
    add_log_level(command)


def add_log_level(command: ArgumentParser) -> None:
    command.add_argument(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        default="INFO",
        help="WARNING hides progress; ERROR hides warnings too",
    )
