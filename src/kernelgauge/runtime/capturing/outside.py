"""Sorts the values that a call reaches outside of its arguments, by what can be known of them."""

import argparse
import collections
import contextlib
import enum
import functools
import inspect
import io
import logging
import numbers
import os
import threading
import types
from typing import Any

import torch

from kernelgauge.runtime.capturing.names import is_framework, is_own
from kernelgauge.runtime.capturing.objects import CALLABLES, CONTAINERS, is_atom
from kernelgauge.torch_internals import operator_kernels, operator_path

COLLECTIONS = (*CONTAINERS, set, frozenset, collections.deque)
CACHED: Any = type(functools.cache(len))
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local)
_INERT = (
    *(logging.Logger, logging.LoggerAdapter, io.IOBase, contextlib.nullcontext),
    *(type(threading.Lock()), type(threading.RLock()), torch.device),
)
_SPELLED = (torch.finfo, torch.iinfo, torch.layout, torch.memory_format, range, slice, bytes)
_CODE = (*CALLABLES, CACHED, types.MethodType, types.MethodDescriptorType, types.ModuleType)


def is_inert(value: Any) -> bool:
    """Whether it decides nothing that a call computes, as a logger, a lock or a type hint."""
    is_hint = type(value).__module__ in ("typing", "typing_extensions")
    return is_hint or isinstance(value, (*_INERT, types.UnionType, types.GenericAlias))


def is_record(value: Any) -> bool:
    """Whether its attributes are all of its state."""
    kind = type(value)
    is_python = all(base.__flags__ & (1 << 9) for base in kind.__mro__[:-1])  # heap types
    is_models = is_python and not is_framework(kind.__module__)
    return is_models or kind is object or isinstance(value, _RECORDS)


def is_spelled(value: Any) -> bool:
    """Whether its text says all of it."""
    return isinstance(value, (*_SPELLED, numbers.Number, os.PathLike))


def is_operator(value: Any) -> bool:
    return bool(operator_path(value) or operator_kernels(value))


def is_opaque(value: Any) -> bool:
    """Whether it has a state that can neither be compared nor put back, as a queue has."""
    if isinstance(value, types.MethodType | types.BuiltinFunctionType):
        return is_opaque(value.__self__)
    if is_atom(value) or isinstance(value, (*COLLECTIONS, *_CODE, torch.Tensor, enum.Enum)):
        return False
    if value is ... or value is os.environ or type(value).__name__ == "PyCapsule":
        return False
    if callable(value) and hasattr(value, "__name__") and is_framework(type(value).__module__):
        return False  # a function of another kind, as numpy's are
    return not (is_inert(value) or is_spelled(value) or is_operator(value) or is_record(value))


def only_result(cached: Any) -> Any:
    """What a function of the program without parameters has in its cache, or else `...`."""
    function = cached.__wrapped__
    if not (isinstance(function, types.FunctionType) and is_own(function.__module__)):
        return ...
    is_known = cached.cache_info().currsize and not inspect.signature(function).parameters
    return cached() if is_known else ...
