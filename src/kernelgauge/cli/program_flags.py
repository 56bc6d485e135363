"""The flags of the commands that run a user's program, or choose kernels for one."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kernelgauge.cli.declaring import (
    add_log_level,
    add_names,
    add_output,
    between,
    declare,
    not_negative,
)

FEWEST_ROUNDS = 3
"""The fewest pairs of runs from which `prove` gives an interval."""


def _add_dataset(command: ArgumentParser) -> None:
    add = command.add_argument
    add("dataset", type=Path, metavar="DATASET", help="a dataset's folder")
    add_names(add, "--definitions", "only these; a * stands for any text")
    add_log_level(command)


def _add_program(command: ArgumentParser, has_dataset: bool = True) -> None:
    if has_dataset:
        _add_dataset(command)
    command.usage = (
        f"%(prog)s {'DATASET ' if has_dataset else ''}[options] -- PROGRAM [ARGUMENT ...]"
    )
    command.add_argument("program", nargs="+", metavar="PROGRAM", help="such as: python app.py")
    parse, advice = command.parse_known_args, "name one dataset, and " if has_dataset else ""

    def parse_known_args(words: list[str], namespace: None) -> tuple[Namespace, list[str]]:
        """Some releases of argparse drop a `--` among the program's own arguments."""
        parsed, unknown = parse(words, namespace)
        if unknown and "--" not in words:
            command.error(f"{unknown[0]} is not known; if it is the program's, put -- before that")
        if "--" in words:
            program = words[words.index("--") + 1 :]
            if len(parsed.program) > len(program):
                command.error(f"{advice}put all of the program after --")
            parsed.program = program
        return parsed, unknown

    vars(command)["parse_known_args"] = parse_known_args


def _add_choice(command: ArgumentParser) -> None:
    add = command.add_argument_group("choosing").add_argument
    add("--max-atol", type=float, metavar="ERROR", help="the largest absolute error to accept")
    add("--max-rtol", type=float, metavar="ERROR", help="the largest relative error to accept")
    add("--other-hardware", action="store_true", help="use its results where this one has none")


@declare("hotspots", "hotspots", "say where a program's time goes, and what kernels could gain")
def _add_hotspots(command: ArgumentParser) -> None:
    _add_program(command, has_dataset=False)
    command.add_argument("--json", action="store_true", help="print one object")
    add_log_level(command)


@declare("applying", "trace", "run a program and record its calls as workloads")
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
    add(
        "--target",
        action="append",
        metavar="MODULE:NAME",
        help="capture this module class, function or custom operator; repeatable",
    )
    add(
        "--top",
        type=between(1, 1000),
        metavar="N",
        help="capture the N classes with the most to gain",
    )


@declare("applying", "apply", "run a program with the winning kernels in it")
def _add_apply(command: ArgumentParser) -> None:
    _add_program(command)
    _add_choice(command)
    add = command.add_argument
    add("--lock", type=Path, metavar="FILE", help="default: DATASET/apply.lock.json, if it exists")
    _add_miss_policy(command)


@declare("proving", "prove", "tell whether a program is faster with the kernels, and as right")
def _add_prove(command: ArgumentParser) -> None:
    _add_program(command)
    _add_choice(command)
    _add_miss_policy(command)
    add = command.add_argument
    add("--step", metavar="MODULE:NAME", help="what to time (default: the outermost module)")
    add(
        "--rounds",
        type=between(FEWEST_ROUNDS, 1000),
        default=5,
        metavar="N",
        help="pairs of runs (default: 5)",
    )
    add(
        "--tolerance",
        type=not_negative,
        metavar="SHARE",
        help="of an output's norm (default: by the model's precision and depth)",
    )
    add("--lock", type=Path, metavar="FILE", help="write a lock with only the kernels that help")
    add("--json", action="store_true", help="print one object")


def _add_miss_policy(command: ArgumentParser) -> None:
    command.add_argument(
        "--on-miss-policy",
        choices=["fallback_only", "use_nearest", "use_def_best"],
        help="for sizes that were not tested (default: fallback_only)",
    )


@declare("applying", "explain", "say which kernels apply would choose, and why")
def _add_explain(command: ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one choice per line")
    _add_stored_choice(command)


@declare("applying", "lock", "pin the choices in a file that can be reviewed")
def _add_lock(command: ArgumentParser) -> None:
    add_output(command, "FILE", "default: DATASET/apply.lock.json")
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
