"""The table of commands, and what their flags share. It imports no more than argparse."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

_AddFlags = Callable[[ArgumentParser], None]
COMMANDS: dict[str, tuple[str, str, _AddFlags]] = {}
"""By name: the module of `cli` that has the command's function, a summary, and its flags."""


def declare(module: str, name: str, summary: str) -> Callable[[_AddFlags], _AddFlags]:
    def register(add_flags: _AddFlags) -> _AddFlags:
        COMMANDS[name] = module, summary, add_flags
        return add_flags

    return register


def add_names(add: Callable[..., object], flag: str, about: str, **more: Any) -> None:
    add(flag, nargs="+", action="extend", metavar="NAME", help=about, **more)


def add_output(command: ArgumentParser, kind: str, about: str, **more: Any) -> None:
    command.add_argument("--output", type=Path, metavar=kind, help=about, **more)


def add_log_level(command: ArgumentParser) -> None:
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
