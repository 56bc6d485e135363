"""The commands and their flags. It imports no more than argparse, so that --help is quick.

A flag that sets a field of BenchmarkConfig has that field as its `dest`.
"""

import contextlib
import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from pathlib import Path

from kernelgauge.cli.declaring import (
    add_log_level,
    add_names,
    add_output,
    between,
    declare,
    listed,
    not_negative,
    one_of,
)
from kernelgauge.supported import RULES, stub_languages

_CONDITIONS = ("hardware", "clock", "cache")
_FAILURES = ("slower", "broken", "missing", "rejected")

_CHECKS = ("layout", "definition", "workload", "solution", "trace", "baseline", "benchmark")
_OUTPUTS = ("stdout", "json", "text")


def _add_datasets(command: ArgumentParser) -> None:
    """Any number, by position or with FlashInfer-Bench's flag."""
    add = command.add_argument
    add("datasets", nargs="*", type=Path, metavar="DATASET", help="a dataset's folder")
    add("--local", type=Path, action="append", default=[], metavar="DATASET", help="the same")


def _add_dataset_lookup(command: ArgumentParser) -> None:
    command.add_argument(
        "--dataset",
        type=Path,
        metavar="FOLDER",
        help="default: $FIB_DATASET_PATH, else the current folder if it is one, else the starter",
    )


def _add_definition_and_entry(command: ArgumentParser) -> None:
    add = command.add_argument
    add("--definition", metavar="NAME", help="what the kernel implements")
    add("--entry", metavar="[FILE::]NAME", help="default: run, or the only function there is")


def _add_kernel_lookup(command: ArgumentParser) -> None:
    """What says which function is meant, and what it implements."""
    command.add_argument(
        "--reference",
        type=Path,
        metavar="FILE",
        help="a Python file with run and get_inputs, or a task.yml, in place of a definition",
    )
    _add_definition_and_entry(command)
    _add_dataset_lookup(command)


def _add_size(command: ArgumentParser) -> None:
    about = "override a keyword of get_inputs, a constant or an axis; commas list several values"
    command.add_argument(
        "--size", dest="sizes", action="append", default=[], metavar="NAME=VALUE", help=about
    )


def _add_checking(command: ArgumentParser) -> None:
    add = command.add_argument_group("checking").add_argument
    add(
        "--rule",
        choices=[*RULES],
        help="how outputs are compared; a tolerance alone selects flashinfer",
    )
    add(
        "--precision",
        choices=["tf32", "fp16", "bf16", "fp8"],
        help="accept work done in this precision",
    )
    add("--cast", choices=["fp16", "bf16"], help="a KernelBench problem's models and inputs")
    add("--atol", type=float, help="absolute tolerance")
    add("--rtol", type=float, help="relative tolerance")
    add("--required-matched-ratio", type=float, metavar="SHARE", help="of elements in tolerance")
    add("--max-error-cap", type=float, metavar="ERROR", help="the most that any element may be off")
    add(
        "--constant",
        dest="constants",
        action="append",
        metavar="NAME",
        help="an input that keeps its values, for kernels that repack weights once",
    )
    add(
        "--hard-inputs",
        action=BooleanOptionalAction,
        help="also judge other scales, offsets and signs (default: under the default rule)",
    )
    add(
        "--build",
        choices=["fast", "ordinary"],
        help="ordinary compiles CUDA and C++ without the fast path (default: fast)",
    )
    add(
        "--backward",
        action=BooleanOptionalAction,
        help="require right gradients (default: check them where inputs require gradients)",
    )
    add(
        "--require-own-kernels",
        type=float,
        metavar="SHARE",
        help="reject a solution with less of its device time in its own kernels, from 0 to 1",
    )
    add(
        "--sandbox",
        action="store_true",
        default=None,
        help="keep solutions and their builds from your files, the network and other processes",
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
    _add_generate_inputs(command)


def _add_generate_inputs(command: ArgumentParser) -> None:
    command.add_argument(
        "--generate-inputs",
        action="store_true",
        default=None,
        help="make valid page tables and other inputs where a workload's blobs are missing",
    )


def _add_timing(command: ArgumentParser) -> None:
    add = command.add_argument_group("timing").add_argument
    add("--cache", choices=["cold", "warm"], help="the GPU's L2 before each call (default: cold)")
    add("--warmup-runs", type=int, metavar="N", help="calls before timing (default: 3)")
    add(
        "--iterations",
        type=int,
        metavar="N",
        help="timed calls (default: until the median is known)",
    )
    add("--num-trials", type=int, metavar="N", help="multiplies --iterations")
    add("--baseline", choices=["compile"], help="also time torch.compile of the reference")
    add(
        "--no-profile-baseline",
        dest="profile_baseline",
        action="store_false",
        default=None,
        help="don't time the reference",
    )


def _add_executor(command: ArgumentParser) -> None:
    add = command.add_argument_group("where to run").add_argument
    add("--executor", choices=["local", "ray"], help="this machine (default), or a Ray cluster")
    add("--ray-address", metavar="HOST:PORT", help="the cluster's head (default: a local Ray)")


def _add_device(command: ArgumentParser, *other_spellings: str) -> None:
    command.add_argument(
        "--device",
        *other_spellings,
        dest="devices",
        type=listed(str),
        action="extend",
        metavar="LIST",
        help="cpu, cuda or a list such as cuda:0,cuda:2 (default: every GPU, else the CPU)",
    )


def _add_clock(command: ArgumentParser) -> None:
    command.add_argument(
        "--clock", choices=["auto", "cupti", "events", "host"], help="default: the best there is"
    )


@declare("checking", "check", "check and time kernels from their source files")
def _add_check(command: ArgumentParser) -> None:
    add = command.add_argument
    about = "a source file, a folder or solution JSON; several are shown side by side"
    add("kernels", nargs="+", type=Path, metavar="KERNEL", help=about)
    _add_kernel_lookup(command)
    _add_size(command)
    add("--watch", action="store_true", help="check again on every save")
    add("--remote", metavar="URL", help="have the server at this address evaluate it")
    _add_checking(command)
    _add_timing(command)
    _add_device_and_output(command)


def _add_device_and_output(command: ArgumentParser) -> None:
    """For every command that prints results as it makes them."""
    _add_device(command)
    _add_clock(command)
    command.add_argument(
        "--json", action="store_true", help="print one trace per line, and nothing else, on stdout"
    )
    add_log_level(command)


@declare("running", "run", "check and time a dataset's solutions")
def _add_run(command: ArgumentParser) -> None:
    _add_datasets(command)
    command.add_argument(
        "--stress", action="store_true", help="then try other scales, offsets and nearby sizes"
    )
    about = "then check and time sizes all over this range, so that apply serves them all"
    command.add_argument(
        "--range", dest="ranges", action="append", default=[], metavar="AXIS=LOW:HIGH", help=about
    )
    add = command.add_argument_group("what to run").add_argument
    add_names(add, "--definitions", "only these definitions")
    add_names(add, "--solutions", "only these solutions")
    add("--resume", action="store_true", help="only what has no result yet, or has changed")
    add("--save-results", action=BooleanOptionalAction, default=True, help="append to the dataset")
    add(
        "--use-isolated-runner",
        action="store_true",
        default=None,
        help="a new process for each evaluation",
    )
    _add_checking(command)
    _add_timing(command)
    _add_executor(command)
    _add_device_and_output(command)


@declare("running", "demo", "run the built-in starter dataset")
def _add_demo(command: ArgumentParser) -> None:
    add_output(command, "FOLDER", "keep the dataset and its results here")
    _add_device_and_output(command)


@declare("reporting", "report", "rank, compare, merge or draw stored results")
def _add_report(report: ArgumentParser) -> None:
    views = report.add_subparsers(dest="view", required=True, metavar="VIEW")

    def view(name: str, summary: str) -> ArgumentParser:
        made = views.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        forms = made.add_mutually_exclusive_group()
        forms.add_argument("--json", action="store_true", help="print one JSON object")
        forms.add_argument("--csv", action="store_true", help="print the rows as CSV")
        add_log_level(made)
        return made

    summary = _add_ranking(view("summary", "authors and solutions, ranked by their scores"))
    summary.add_argument(
        "--by",
        choices=["author", "solution"],
        default="author",
        help="whose rows --json and --csv print (default: author)",
    )
    summary.add_argument(
        "--p",
        type=listed(not_negative),
        metavar="LIST",
        help="for fast_p and win@p (default: 0,0.5,0.8,1,1.5,2)",
    )
    _add_ranking(view("best", "the fastest solution for each workload"))
    _add_ranking(view("visualize", "every solution's result on every workload"))
    page = _add_ranking(view("html", "one page with charts, which works offline"))
    add_output(page, "FILE", "the page", required=True)
    _add_compare(view("compare", "two solutions or two runs, workload by workload"))
    merge = view("merge", "several datasets as a new one")
    _add_datasets(merge)
    add_output(merge, "FOLDER", "a new folder", required=True)


def _add_selection(view: ArgumentParser) -> None:
    add = view.add_argument
    add_names(add, "--definitions", "only these", default=[])
    add(
        "--mix",
        type=listed(one_of(_CONDITIONS)),
        action="extend",
        default=[],
        metavar="LIST",
        help=f"compare times even if they differ in these: {', '.join(_CONDITIONS)}",
    )


def _add_ranking(view: ArgumentParser) -> ArgumentParser:
    _add_datasets(view)
    _add_selection(view)
    view.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="NAME",
        help='a solution, an author or "reference"; repeatable (default: the author "baseline")',
    )
    return view


def _add_compare(view: ArgumentParser) -> None:
    add = view.add_argument
    add("a", metavar="A", help="a dataset, a file of results, or with --local a solution's name")
    add("b", metavar="B", help="likewise")
    add("--local", type=Path, metavar="DATASET", help="where the solutions are")
    _add_selection(view)
    add("--threshold", type=not_negative, metavar="SHARE", help="least difference (default: 0.02)")
    add(
        "--fail-on",
        type=listed(one_of(_FAILURES)),
        default=["slower", "broken"],
        metavar="LIST",
        help=f"verdicts that exit with 1, among {', '.join(_FAILURES)} (default: the first two)",
    )


@declare("authoring", "new", "write a stub for a definition")
def _add_new(command: ArgumentParser) -> None:
    add = command.add_argument
    add("definition", metavar="DEFINITION", help="its name, such as rmsnorm_h4096")
    add("--language", required=True, choices=stub_languages())
    add("--binding", choices=["tvm-ffi", "torch"], default="tvm-ffi", help="for cuda and cpp")
    add("--author", default="unknown", help="default: unknown")
    add_output(command, "FOLDER", "default: DEFINITION_LANGUAGE")
    _add_dataset_lookup(command)


@declare("authoring", "pack", "turn source files into solution JSON")
def _add_pack(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file or a folder")
    add_output(
        command,
        "PATH",
        "a file, or a dataset to add it to (default: solution.json, in or beside KERNEL)",
    )
    add("--name", help="default: that in config.toml, else KERNEL's")
    add("--author", help="default: that in config.toml, else unknown")
    _add_definition_and_entry(command)
    about = "a Python file with run and get_inputs, whose cases are added to the dataset too"
    add("--reference", type=Path, metavar="FILE", help=about)
    _add_size(command)
    _add_device(command)


@declare("authoring", "unpack", "turn solution JSON into a folder")
def _add_unpack(command: ArgumentParser) -> None:
    command.add_argument("solution", type=Path, metavar="FILE", help="solution JSON")
    add_output(command, "FOLDER", "default: the solution's name")


@declare("authoring", "export", "write a solution's shared library and manifest")
def _add_export(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", metavar="KERNEL", help="a source file, a folder, solution JSON or a stored name")
    add_output(command, "FOLDER", "default: the current one", default=Path())
    add("--arch", help="such as sm_80 (default: this machine's GPU, else sm_90a)")
    _add_kernel_lookup(command)


@declare("datasets", "validate", "check a dataset's files, and test its tests")
def _add_validate(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", nargs="?", type=Path, metavar="DATASET", help="default: $FIB_DATASET_PATH")
    add("--dataset", type=Path, metavar="DATASET", help="the same")
    add_names(add, "--definitions", "only these")
    add_names(add, "--op-types", "only these")
    for flag, choices in (("--checks", _CHECKS), ("--outputs", _OUTPUTS)):
        about = f"of {','.join(choices)} (default: all)"
        add(flag, type=listed(one_of(choices)), default=choices, metavar="LIST", help=about)
    add("--disable-gpu", action="store_true", help="leave out benchmark, which runs references")
    add("--output-folder", type=Path, metavar="FOLDER", help="default: reports, in the dataset")
    add("--json", action="store_true", help="print the report as JSON")
    _add_device(command)
    _add_checking(command)
    add_log_level(command)


@declare("datasets", "validate-render", "turn a validation report's JSON into text")
def _add_validate_render(command: ArgumentParser) -> None:
    command.add_argument("report", type=Path, metavar="REPORT")
    add_output(command, "FILE", "default: stdout")
    add_log_level(command)


@declare("datasets", "convert", "write any dataset as today's FlashInfer-Trace")
def _add_convert(command: ArgumentParser) -> None:
    command.add_argument("source", type=Path, metavar="SOURCE", help="a dataset in any dialect")
    add_output(command, "FOLDER", "a new one", required=True)
    add_log_level(command)


@declare("datasets", "retire", "set aside stored rejections that were not a solution's fault")
def _add_retire(command: ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", type=Path, metavar="DATASET", help="a dataset's folder")
    add("solutions", nargs="+", metavar="SOLUTION", help="whose rejections")
    add("--status", type=str.upper, metavar="NAME", help="only those with it, such as TIMEOUT")
    add("--workload", metavar="UUID", help="only those on this workload")
    add_log_level(command)


@declare("profiling", "profile", "find what limits a kernel, with Nsight Compute")
def _add_profile(command: ArgumentParser) -> None:
    _add_subject(command)
    add = command.add_argument
    add("--set", default="detailed", help="of Nsight Compute's sections: basic, detailed or full")
    add("--section", dest="sections", action="append", default=[], help="one more to collect")
    add("--kernel-name", metavar="REGEX", help="only these kernels")
    add("--page", choices=["details", "raw", "source"], help="print this page as it is")
    add("--ncu-path", default="ncu", metavar="PROGRAM")


@declare("profiling", "sanitize", "find a kernel's bad accesses and races")
def _add_sanitize(command: ArgumentParser) -> None:
    _add_subject(command)
    command.add_argument(
        "--tool",
        dest="tools",
        action="append",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        help="default: all four",
    )
    command.add_argument("--sanitizer-path", default="compute-sanitizer", metavar="PROGRAM")


def _add_subject(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", metavar="KERNEL", help="a source file, a folder, solution JSON or a stored name")
    add("--workload", metavar="UUID", help="default: the definition's first")
    add("--device", default="cuda:0", help="default: cuda:0")
    add(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each tool (default: 300)"
    )
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", dest="output", action="store_const", const="json", help="the summary as JSON")
    add("--raw", dest="output", action="store_const", const="raw", help="the tool's own text")
    _add_kernel_lookup(command)
    _add_generate_inputs(command)


@declare("serving", "serve", "evaluate solutions that are sent over HTTP")
def _add_serve(command: ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group().add_argument
    add("dataset", nargs="?", type=Path, metavar="DATASET", help="a dataset's folder, if any")
    add("--local", type=Path, metavar="DATASET", help="the same")
    add = command.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs $KERNELGAUGE_TOKEN")
    add("--port", type=between(0, 65535), default=8000, help="default: 8000; 0 takes a free one")
    add("--store", type=Path, metavar="FILE", help="the tasks and their results (SQLite)")
    add("--max-queue", type=between(1, 10**9), default=10000, metavar="N", help="unfinished tasks")
    add("--max-body-mb", type=between(1, 200), default=8, metavar="N", help="of one request")
    add("--keep-hours", type=_positive, metavar="H", help="remove finished tasks after this long")
    add("--keep-mb", type=between(1, 10**9), metavar="N", help="remove the oldest beyond this size")
    _add_executor(command)
    _add_judging(command)


@declare("serving", "mcp", "give an agent tools, over MCP on standard input and output")
def _add_mcp(command: ArgumentParser) -> None:
    _add_dataset_lookup(command)
    command.add_argument(
        "--save-results",
        action=BooleanOptionalAction,
        default=True,
        help="add each solution that passes all workloads to the dataset",
    )
    _add_judging(command)


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f'"{text}" is no number above 0')


def _add_judging(command: ArgumentParser) -> None:
    _add_device(command, "--devices")
    _add_clock(command)
    _add_checking(command)
    _add_timing(command)
    add_log_level(command)


@declare("machine", "doctor", "list what this machine can build and time")
def _add_doctor(command: ArgumentParser) -> None:
    """It has no flags."""


@declare("machine", "cache", "show, clear or prepare the build cache")
def _add_cache(command: ArgumentParser) -> None:
    command.add_argument(
        "action",
        nargs="?",
        choices=["clear", "prepare"],
        help="first empty it, or compile what fast builds share",
    )
