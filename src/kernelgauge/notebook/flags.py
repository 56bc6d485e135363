"""A magic's line: its flags, and the code after them, which is kept to the letter."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.timing.measuring import Method

_VALUED = {
    "-n": "--n-repeat",
    "-w": "--n-warmup",
    **{name: name for name in ("--n-repeat", "--n-warmup", "--max-duration", "--cache", "--clock")},
}
# Anything else that begins with one dash is code, as in `-x`, unless a number follows: `-r 3`.
_FLAG = re.compile(
    r"\s*(--[a-z][\w-]*|-[oq]*[nw](?=[\d\s=$]|$)|-[oq]+(?=\s|$)|--(?=\s|$)|-[a-z]+(?=\s+\d))"
)
_VALUE = re.compile(r"(?:=|\s*)(\S+)")
_USAGE = "-n/--n-repeat, -w/--n-warmup, --max-duration, --cache, --clock, -o and -q"
_WARM_UPS_OF_A_COUNT = 10


@dataclass(frozen=True)
class Request:
    method: Method
    returns: bool
    is_quiet: bool
    code: str


def parse_line(line: str, default_seconds: float, expand: Callable[[str], str] = str) -> Request:
    """`expand` fills in `$name` in a flag's value."""
    values: dict[str, str] = {}
    switches, at = "", 0
    while found := _FLAG.match(line, at):
        flag, at = found[1], found.end()
        if flag == "--":
            break
        if grouped := re.fullmatch("-([oq]*)([nw]?)", flag):  # as in `-qn 5`
            switches, flag = switches + grouped[1], f"-{grouped[2]}"
        if flag in _VALUED:
            if not (value := _VALUE.match(line, at)):
                raise InputError(f"{flag} needs a value")
            values[_VALUED[flag]], at = expand(value[1]), value.end()
        elif not grouped:
            raise InputError(f"{flag} is not a flag; the flags are {_USAGE}")
    method = _method(values, default_seconds)
    return Request(method, "o" in switches, "q" in switches, line[at:].strip())


def _method(values: dict[str, Any], default_seconds: float) -> Method:
    samples = _number(values, "--n-repeat", int, 1, "a whole number from 1")
    warm_ups = _number(values, "--n-warmup", int, 0, "a whole number from 0")
    seconds = _number(values, "--max-duration", float, math.ulp(0), "seconds above zero")
    if samples is not None:
        default_seconds = math.inf
        warm_ups = _WARM_UPS_OF_A_COUNT if warm_ups is None else warm_ups
    clock, cache = values.get("--clock", "auto"), values.get("--cache", "cold")
    return Method(clock, cache, seconds or default_seconds, samples, warm_ups)


def _number(
    values: dict[str, str], flag: str, kind: Callable[[str], Any], least: float, wanted: str
) -> Any:
    if flag not in values:
        return None
    try:
        number = kind(values[flag])
    except ValueError:
        number = math.nan
    if not number >= least:
        raise InputError(f"{flag} takes {wanted}, not {values[flag]}")
    return number
