"""The commands and their flags. It imports no more than argparse, so that --help is quick.

A flag that sets a field of BenchmarkConfig has that field as its `dest`.
"""

import contextlib
import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kernelgauge.supported import RULES, stub_languages

_AddFlags = Callable[[ArgumentParser], None]
COMMANDS: dict[str, tuple[str, str, _AddFlags]] = {}
"""By name: the module of `cli` that has the command's function, a summary, and its flags."""

_CONDITIONS = ("hardware", "clock", "cache")
_FAILURES = ("slower", "broken", "missing", "rejected")

_CHECKS = ("layout", "definition", "workload", "solution", "trace", "baseline", "benchmark")
_OUTPUTS = ("stdout", "json", "text")


def _command(module: str, name: str, summary: str) -> Callable[[_AddFlags], _AddFlags]:
    def register(add_flags: _AddFlags) -> _AddFlags:
        COMMANDS[name] = module, summary, add_flags
        return add_flags

    return register


def _add_names(add: Callable[..., object], flag: str, about: str, **more: Any) -> None:
    add(flag, nargs="+", action="extend", metavar="NAME", help=about, **more)


def _add_output(command: ArgumentParser, kind: str, about: str, **more: Any) -> None:
    command.add_argument("--output", type=Path, metavar=kind, help=about, **more)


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


def _add_log_level(command: ArgumentParser) -> None:
    command.add_argument(
        "--log-level",
        type=str.upper,
        choices=["DEBUG", "INFO", "WARNING", "ERROR"],
        default="INFO",
        help="WARNING hides progress; ERROR hides warnings too",
    )


def listed(read: Callable[[str], object]) -> Callable[[str], list[object]]:
    """Values with commas between them. One that is repeated counts once."""
    return lambda text: list(dict.fromkeys(read(part.strip()) for part in text.split(",")))


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def read(word: str) -> str:
        if word.lower() not in choices:
            raise ArgumentTypeError(f'"{word}" is none of {", ".join(choices)}')
        return word.lower()

    return read


def not_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f'"{text}" is not a number of zero or more')


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise ArgumentTypeError(f"should be from {least} to {most}")
        return int(text)

    return number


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


@_command("checking", "check", "check and time kernels from their source files")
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
    _add_log_level(command)


@_command("running", "run", "check and time a dataset's solutions")
def _add_run(command: ArgumentParser) -> None:
    _add_datasets(command)
    command.add_argument(
        "--stress", action="store_true", help="then try other scales, offsets and nearby sizes"
    )
    add = command.add_argument_group("what to run").add_argument
    _add_names(add, "--definitions", "only these definitions")
    _add_names(add, "--solutions", "only these solutions")
    add("--resume", action="store_true", help="only what has no result yet, or has changed")
    add("--save-results", action=BooleanOptionalAction, default=True, help="append to the dataset")
    add(
        "--use-isolated-runner",
        action="store_true",
        default=None,
        help="a new process for each workload, not only for each solution",
    )
    _add_checking(command)
    _add_timing(command)
    _add_executor(command)
    _add_device_and_output(command)


@_command("running", "demo", "run the built-in starter dataset")
def _add_demo(command: ArgumentParser) -> None:
    _add_output(command, "FOLDER", "keep the dataset and its results here")
    _add_device_and_output(command)


@_command("reporting", "report", "rank, compare, merge or draw stored results")
def _add_report(report: ArgumentParser) -> None:
    views = report.add_subparsers(dest="view", required=True, metavar="VIEW")

    def view(name: str, summary: str) -> ArgumentParser:
        made = views.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        forms = made.add_mutually_exclusive_group()
        forms.add_argument("--json", action="store_true", help="print one JSON object")
        forms.add_argument("--csv", action="store_true", help="print the rows as CSV")
        _add_log_level(made)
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
    _add_output(page, "FILE", "the page", required=True)
    _add_compare(view("compare", "two solutions or two runs, workload by workload"))
    merge = view("merge", "several datasets as a new one")
    _add_datasets(merge)
    _add_output(merge, "FOLDER", "a new folder", required=True)


def _add_selection(view: ArgumentParser) -> None:
    add = view.add_argument
    _add_names(add, "--definitions", "only these", default=[])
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


@_command("authoring", "new", "write a stub for a definition")
def _add_new(command: ArgumentParser) -> None:
    add = command.add_argument
    add("definition", metavar="DEFINITION", help="its name, such as rmsnorm_h4096")
    add("--language", required=True, choices=stub_languages())
    add("--binding", choices=["tvm-ffi", "torch"], default="tvm-ffi", help="for cuda and cpp")
    add("--author", default="unknown", help="default: unknown")
    _add_output(command, "FOLDER", "default: DEFINITION_LANGUAGE")
    _add_dataset_lookup(command)


@_command("authoring", "pack", "turn source files into solution JSON")
def _add_pack(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", type=Path, metavar="KERNEL", help="a source file or a folder")
    _add_output(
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


@_command("authoring", "unpack", "turn solution JSON into a folder")
def _add_unpack(command: ArgumentParser) -> None:
    command.add_argument("solution", type=Path, metavar="FILE", help="solution JSON")
    _add_output(command, "FOLDER", "default: the solution's name")


@_command("authoring", "export", "write a solution's shared library and manifest")
def _add_export(command: ArgumentParser) -> None:
    add = command.add_argument
    add("kernel", metavar="KERNEL", help="a source file, a folder, solution JSON or a stored name")
    _add_output(command, "FOLDER", "default: the current one", default=Path())
    add("--arch", help="such as sm_80 (default: this machine's GPU, else sm_90a)")
    _add_kernel_lookup(command)


@_command("datasets", "validate", "check a dataset's files, and test its tests")
def _add_validate(command: ArgumentParser) -> None:
    add = command.add_argument
    add("folder", nargs="?", type=Path, metavar="DATASET", help="default: $FIB_DATASET_PATH")
    add("--dataset", type=Path, metavar="DATASET", help="the same")
    _add_names(add, "--definitions", "only these")
    _add_names(add, "--op-types", "only these")
    for flag, choices in (("--checks", _CHECKS), ("--outputs", _OUTPUTS)):
        about = f"of {','.join(choices)} (default: all)"
        add(flag, type=listed(one_of(choices)), default=choices, metavar="LIST", help=about)
    add("--disable-gpu", action="store_true", help="leave out benchmark, which runs references")
    add("--output-folder", type=Path, metavar="FOLDER", help="default: reports, in the dataset")
    add("--json", action="store_true", help="print the report as JSON")
    _add_device(command)
    _add_checking(command)
    _add_log_level(command)


@_command("datasets", "validate-render", "turn a validation report's JSON into text")
def _add_validate_render(command: ArgumentParser) -> None:
    command.add_argument("report", type=Path, metavar="REPORT")
    _add_output(command, "FILE", "default: stdout")
    _add_log_level(command)


@_command("datasets", "convert", "write any dataset as today's FlashInfer-Trace")
def _add_convert(command: ArgumentParser) -> None:
    command.add_argument("source", type=Path, metavar="SOURCE", help="a dataset in any dialect")
    _add_output(command, "FOLDER", "a new one", required=True)
    _add_log_level(command)


def _add_dataset(command: ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", type=Path, metavar="DATASET", help="a dataset's folder")
    _add_names(add, "--definitions", "only these; a * stands for any text")
    _add_log_level(command)


def _add_program(command: ArgumentParser) -> None:
    _add_dataset(command)
    command.usage = "%(prog)s DATASET [options] -- PROGRAM [ARGUMENT ...]"
    command.add_argument("program", nargs="+", metavar="PROGRAM", help="such as: python app.py")
    parse = command.parse_known_args

    def parse_known_args(words: list[str], namespace: None) -> tuple[Namespace, list[str]]:
        """Some releases of argparse drop a `--` among the program's own arguments."""
        parsed, unknown = parse(words, namespace)
        if unknown and "--" not in words:
            command.error(f"{unknown[0]} is not known; if it is the program's, put -- before that")
        if "--" in words:
            program = words[words.index("--") + 1 :]
            if len(parsed.program) > len(program):
                command.error("name one dataset, and put all of the program after --")
            parsed.program = program
        return parsed, unknown

    vars(command)["parse_known_args"] = parse_known_args


def _add_choice(command: ArgumentParser) -> None:
    add = command.add_argument_group("choosing").add_argument
    add("--max-atol", type=float, metavar="ERROR", help="the largest absolute error to accept")
    add("--max-rtol", type=float, metavar="ERROR", help="the largest relative error to accept")
    add("--other-hardware", action="store_true", help="use its results where this one has none")


@_command("applying", "trace", "run a program and record its calls as workloads")
def _add_trace(command: ArgumentParser) -> None:
    _add_program(command)
    add = command.add_argument
    add(
        "--keep",
        choices=["keep_all", "keep_first", "keep_first_k_by_axes", "attention"],
        help="the filter policy (default: one call of each size)",
    )
    add(
        "--dump",
        choices=["dump_all", "dump_int", "dump_none"],
        help="which tensors are stored (default: dump_int)",
    )


@_command("applying", "apply", "run a program with the winning kernels in it")
def _add_apply(command: ArgumentParser) -> None:
    _add_program(command)
    _add_choice(command)
    add = command.add_argument
    add("--lock", type=Path, metavar="FILE", help="default: DATASET/apply.lock.json, if it exists")
    add(
        "--on-miss-policy",
        choices=["fallback_only", "use_nearest", "use_def_best"],
        help="for sizes that were not tested (default: fallback_only)",
    )


@_command("applying", "explain", "say which kernels apply would choose, and why")
def _add_explain(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one choice per line")
    _add_stored_choice(command)


@_command("applying", "lock", "pin the choices in a file that can be reviewed")
def _add_lock(command: ArgumentParser) -> None:
    _add_output(command, "FILE", "default: DATASET/apply.lock.json")
    _add_stored_choice(command)


def _add_stored_choice(command: ArgumentParser) -> None:
    _add_dataset(command)
    _add_choice(command)
    command.add_argument(
        "--hardware",
        action="append",
        metavar="NAME",
        help="a device's name, as in results; repeatable (default: all that have results)",
    )


@_command("profiling", "profile", "find what limits a kernel, with Nsight Compute")
def _add_profile(command: ArgumentParser) -> None:
    _add_subject(command)
    add = command.add_argument
    add("--set", default="detailed", help="of Nsight Compute's sections: basic, detailed or full")
    add("--section", dest="sections", action="append", default=[], help="one more to collect")
    add("--kernel-name", metavar="REGEX", help="only these kernels")
    add("--page", choices=["details", "raw", "source"], help="print this page as it is")
    add("--ncu-path", default="ncu", metavar="PROGRAM")


@_command("profiling", "sanitize", "find a kernel's bad accesses and races")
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


@_command("serving", "serve", "evaluate solutions that are sent over HTTP")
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


@_command("serving", "mcp", "give an agent tools, over MCP on standard input and output")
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
    _add_log_level(command)


@_command("machine", "doctor", "list what this machine can build and time")
def _add_doctor(command: ArgumentParser) -> None:
    """It has no flags."""


@_command("machine", "cache", "show, clear or prepare the build cache")
def _add_cache(command: ArgumentParser) -> None:
    command.add_argument(
        "action",
        nargs="?",
        choices=["clear", "prepare"],
        help="first empty it, or compile what fast builds share",
    )
