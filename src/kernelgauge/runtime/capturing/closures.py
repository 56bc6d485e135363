"""Reads what a function has from an enclosing one, in a way that `torch.compile` traces."""

import types
from typing import Any

import torch

from kernelgauge.torch_internals import constant_when_compiled


def enclosed(function: Any, name: str) -> Any:
    """Or `...` if it has no such variable, or that has no value yet."""
    if torch.compiler.is_dynamo_compiling():
        reader = getattr(function, _attach_reader(function, name), None)
        return ... if reader is None else reader()
    try:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    except ValueError:
        return ...


@constant_when_compiled
def _attach_reader(function: types.FunctionType, name: str) -> str:
    """Dynamo fails to call a function whose `__closure__` it has seen. It does trace and guard a
    second function with the same cell, so that becomes an attribute, whose name is returned.
    """
    attribute, names = f"_kernelgauge_reads_{name}", function.__code__.co_freevars
    if name in names and function.__closure__:
        cell = function.__closure__[names.index(name)]
        vars(function)[attribute] = types.FunctionType(
            _reader(None).__code__, globals(), closure=(cell,)
        )
    return attribute


def _reader(value: Any) -> Any:
    return lambda: value
