"""Readers of flags' values, for argparse's `type`."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence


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
