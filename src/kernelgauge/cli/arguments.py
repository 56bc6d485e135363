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

    def command(name: str, module: str, summary: str) -> ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        made.set_defaults(module=module)
        return made

    _add_check(command("check", "checking", "check and time one kernel from its source files"))
    _add_run(command("run", "running", "check and time a dataset's solutions"))
    demo = command("demo", "running", "run the built-in starter dataset")
    demo.add_argument(
        "--output", type=Path, metavar="FOLDER", help="keep the dataset and its results here"
    )
    _add_common(demo)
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
    return top


def _add_run(command: ArgumentParser) -> None:
    add = command.add_argument
    add("datasets", nargs="*", type=Path, metavar="DATASET", help="a dataset's folder")
    add("--local", type=Path, action="append", default=[], metavar="DATASET", help="the same")
    for add_group in (_add_selection, _add_checking, _add_timing, _add_common):
        add_group(command)


def _add_check(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file, a folder or solution JSON")
    add("--reference", type=Path, metavar="FILE", help="a Python file with run and get_inputs")
    add("--watch", action="store_true", help="check again on every save")
    for add_group in (_add_source, _add_dataset, _add_checking, _add_timing, _add_common):
        add_group(command)


def _add_new(command: ArgumentParser) -> None:
    add = command.add_argument
    add("definition", metavar="DEFINITION")
    add(
        "--language", required=True, choices=["python", "triton", "cuda", "cpp", "tilelang", "cupy"]
    )
    add("--binding", choices=["tvm-ffi", "torch"], default="tvm-ffi", help="for cuda and cpp")
    add("--author", default="unknown")
    add("--output", type=Path, metavar="FOLDER", help="default: DEFINITION_LANGUAGE")
    _add_dataset(command)


def _add_pack(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file or a folder")
    add("--output", type=Path, metavar="FILE", help="default: solution.json, in or beside KERNEL")
    add("--name", help="default: that in config.toml, else KERNEL's")
    add("--author")
    _add_source(command)


def _add_export(command: ArgumentParser) -> None:
    add = command.add_argument
    add("solution", metavar="SOLUTION", help="its name, a source file, a folder or solution JSON")
    add("--output", type=Path, default=Path(), metavar="FOLDER", help="default: the current one")
    add("--reference", type=Path, metavar="FILE", help="stands for the definition, as in check")
    add("--arch", help="such as sm_80 (default: this machine's GPU, else sm_90a)")
    _add_source(command)
    _add_dataset(command)


def _add_source(command: ArgumentParser) -> None:
    command.add_argument("--definition", metavar="NAME", help="what the kernel implements")
    command.add_argument(
        "--entry", metavar="[FILE::]NAME", help="default: run, or the only function there is"
    )


def _add_dataset(command: ArgumentParser) -> None:
    command.add_argument(
        "--dataset",
        type=Path,
        metavar="FOLDER",
        help="default: $FIB_DATASET_PATH, else the current folder if it is one, else the starter",
    )


def _add_selection(command: ArgumentParser) -> None:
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
    add("--config", type=Path, metavar="FILE", help="a YAML file of settings; flags win over it")
    add(
        "--timeout",
        dest="timeout_seconds",
        type=float,
        metavar="SECONDS",
        help="for each build, and for each solution on each workload (default: 300)",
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
