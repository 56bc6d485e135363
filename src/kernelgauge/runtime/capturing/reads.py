"""Finds in a function's bytecode what each line reads from outside of the call."""

import dis
import enum
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kernelgauge.runtime.capturing.names import is_framework
from kernelgauge.runtime.capturing.objects import CONTAINERS, is_atom, members

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Step(NamedTuple):
    is_item: bool
    key: Any


class Read(NamedTuple):
    """Such as `CONFIG["model"].scale`. A variable that is set counts as read."""

    is_global: bool
    """Or else it is a variable of an enclosing function."""
    name: str
    steps: tuple[Step, ...]


class Line(NamedTuple):
    reads: list[Read]
    attributes: set[str]
    strings: set[str]
    imports: list[str]
    """A relative one begins with dots."""


@functools.lru_cache(maxsize=4096)
def lines_of(code: types.CodeType, first_line: int) -> dict[int, Line]:
    """By their numbers. Equal code objects can differ in those, so `first_line` is in the key."""
    starts, number = dict(dis.findlinestarts(code)), first_line
    numbers, instructions = list[int](), list[dis.Instruction]()
    for each in dis.get_instructions(code):
        number = starts.get(each.offset) or number
        if each.opname not in ("EXTENDED_ARG", "NOP"):
            numbers.append(number)
            instructions.append(each)
    found = {number: Line([], set(), set(), []) for number in numbers}
    for at, each in enumerate(instructions):
        line, name, operation = found[numbers[at]], each.argval, each.opname
        is_free = operation.endswith("_DEREF") and name in code.co_freevars and name != "__class__"
        if is_free or operation.endswith("_GLOBAL"):
            steps = _steps(instructions[at + 1 :]) if operation.startswith("LOAD") else ()
            line.reads.append(Read(not is_free, name, steps))
        elif operation in (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            line.attributes.add(name)
        elif operation == "IMPORT_NAME":
            line.imports.append("." * instructions[at - 2].argval + name)
        elif operation in _CONSTANTS and isinstance(name, str):
            line.strings.add(name)
    return found


def _steps(following: Sequence[dis.Instruction]) -> tuple[Step, ...]:
    first, second = following[0], following[:2][-1]
    if first.opname in _ATTRIBUTES:
        return (Step(False, first.argval), *_steps(following[1:]))
    is_subscript = second.opname == "BINARY_SUBSCR" or (
        second.opname == "BINARY_OP" and second.argrepr == "[]"
    )
    if is_subscript and first.opname in _CONSTANTS and is_atom(first.argval):
        return (Step(True, first.argval), *_steps(following[2:]))
    return ()


def follow(value: Any, steps: Sequence[Step]) -> tuple[Any, Sequence[Step]]:
    """Where the steps lead without running any of the model's code, and those that were taken."""
    for count, step in enumerate(steps):
        if (found := _take(value, step)) is ...:
            return value, steps[:count]
        value = found
    return value, steps


def _take(value: Any, step: Step) -> Any:
    if step.is_item:
        return item_of(value, step.key) if type(value) in CONTAINERS else ...
    if isinstance(value, types.ModuleType):
        return ... if value.__name__ == "torch.ops" else getattr(value, step.key, ...)
    if isinstance(value, enum.Enum):
        return ...
    if type(value).__module__.startswith("torch.backends"):  # its settings are computed
        return getattr(value, step.key, ...)
    if isinstance(value, torch.nn.Module) and step.key in (held := members(value) or {}):
        return held[step.key]
    if isinstance(value, type) and is_framework(value.__module__):
        return ...
    found = inspect.getattr_static(value, step.key, ...)
    return ... if hasattr(type(found), "__get__") else found


def item_of(container: Any, key: Any) -> Any:
    """Or `...` if it has none."""
    if isinstance(container, dict):
        return container.get(key, ...)
    is_place = isinstance(container, (tuple, list)) and isinstance(key, int)
    return container[key] if is_place and -len(container) <= key < len(container) else ...
