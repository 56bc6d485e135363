"""A call's arguments and result where they are more than its inputs and outputs: None, text, and
containers of those.

Each is written as a Python expression, in which a name stands for an input or an output. No code of
it runs.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from kernelgauge.errors import InputError
from kernelgauge.formats.expressions import syntax_of

Arrange = Callable[[Sequence[Any]], Any]
"""Takes the inputs in order, and gives one argument."""

_NUMBERS = {"inf": math.inf, "nan": math.nan}


def arranger(expression: str, inputs: Sequence[str]) -> Arrange:
    def read(node: ast.expr | None) -> Arrange:
        match node:
            case ast.Constant(value=value):
                return lambda values: value
            case ast.Name(id=name) if name in inputs:
                place = inputs.index(name)
                return lambda values: values[place]
            case ast.Name(id=name) if name in _NUMBERS:
                return lambda values: _NUMBERS[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                number = read(operand)
                return lambda values: -number(values)
            case ast.Attribute(value=ast.Name(id="torch"), attr=dtype) if dtype[0] != "_":
                return lambda values: getattr(import_module("torch"), dtype)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                kind, parts = tuple if isinstance(node, ast.Tuple) else list, [*map(read, items)]
                return lambda values: kind(part(values) for part in parts)
            case ast.Dict(keys=keys, values=items):
                pairs = [(read(key), read(item)) for key, item in zip(keys, items, strict=True)]
                return lambda values: {key(values): item(values) for key, item in pairs}
        raise InputError(
            f'"{expression}" is no argument or result; use the names of its tensors, constants, '
            "tuples, lists and dicts"
        )

    return read(syntax_of(expression))


def flatten(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The inputs among these arguments by name, and each argument's expression.

    Every tensor is an input, and so is a number that is an argument by itself.
    """
    inputs, expressions = dict[str, Any](), dict[str, str]()
    for name, value in arguments.items():
        if isinstance(value, int | float):
            inputs[name], expressions[name] = value, name
        else:
            expressions[name] = _spell(name, value, inputs, is_result=False)
    return inputs, expressions


def flatten_result(result: Any, stem: str) -> tuple[dict[str, Any], str | None]:
    """The outputs in a result by name, and its expression unless it is just those in a row.

    Every tensor and every number is an output.
    """
    values = [] if result is None else [*result] if isinstance(result, tuple | list) else [result]
    names = [stem] if len(values) == 1 else [f"{stem}{at}" for at in range(len(values))]
    outputs: dict[str, Any] = {}
    parts = [_spell(name, value, outputs, True) for name, value in zip(names, values, strict=True)]
    if parts == [*outputs]:
        return outputs, None
    return outputs, _listed(parts, result) if isinstance(result, tuple | list) else parts[0]


def _spell(name: str, value: Any, found: dict[str, Any], is_result: bool) -> str:
    """Adds to `found`. As a recursive closure it would keep them alive until the next GC."""
    is_number = isinstance(value, int | float)
    if hasattr(value, "dtype") or (is_number and is_result):
        while is_result and name in found:
            name += "_"
        found[name] = value
        return name
    if is_number or value is None or isinstance(value, str):
        return repr(value)
    if type(value).__name__ == "dtype" and str(value).startswith("torch."):
        return str(value)
    if not isinstance(value, tuple | list | dict):
        raise InputError(
            f'"{name}" is a {type(value).__name__}; use tensors, numbers, None, strings, dtypes, '
            "and tuples, lists or dicts of those"
        )
    if not isinstance(value, dict):
        parts = [_spell(f"{name}_{at}", item, found, is_result) for at, item in enumerate(value)]
        return _listed(parts, value)
    entries = []
    for at, (key, item) in enumerate(value.items()):
        # Stored definitions number their inputs, and those names are in their hashes.
        word = key if is_result and isinstance(key, str) and key.isidentifier() else at
        entries.append(f"{key!r}: {_spell(f'{name}_{word}', item, found, is_result)}")
    return f"{{{', '.join(entries)}}}"


def _listed(parts: Sequence[str], like: Sequence[Any]) -> str:
    listed = "".join(f"{part}, " for part in parts)
    return f"({listed})" if isinstance(like, tuple) else f"[{listed}]"
