"""Copies a call's arguments with other tensors in them, and sees what a call does to the copy.

A module is its `forward`'s first argument. Modules, containers and objects with a `__dict__` are
all walked alike, so a model's cache needs no registration.
"""

import collections
import contextlib
import copy
import enum
import functools
import math
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernelgauge.errors import KernelgaugeError
from kernelgauge.torch_internals import forget_compiled_call, module_tables

Path = tuple[Any, ...]
"""The keys from a call's arguments to a value. The first is a position or a keyword."""

CONTAINERS = (tuple, list, dict)
CALLABLES = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)
_ATOMS = (type(None), bool, int, float, str, torch.dtype)
_WHOLE = (torch.Tensor, torch.Size, enum.Enum, types.ModuleType, types.MethodType, *CALLABLES)
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_OBJECTS = 100_000
MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"training"}


class Uncapturable(KernelgaugeError):
    """Its message says why, and follows "it"."""


def is_atom(value: object) -> bool:
    return type(value) in _ATOMS


def literal(value: Any) -> str:
    """An atom as Python source."""
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if is_special else repr(value)


def members(value: Any) -> dict[Any, Any] | None:
    """A container's items, or an object's attributes. None for what is not looked into."""
    if is_atom(value) or isinstance(value, (*_WHOLE, *SYMBOLS)):
        return None
    if isinstance(value, CONTAINERS):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if isinstance(value, torch.nn.Module):
        found = {name: item for name, item in vars(value).items() if name not in MODULE_STATE}
        return found | {name: v for table in module_tables(value) for name, v in table.items()}
    kind: Any = type(value)
    is_python = all(base.__flags__ & (1 << 9) for base in kind.__mro__[:-1])  # heap types
    can_copy = kind is types.SimpleNamespace or (is_python and kind.__new__ is object.__new__)
    if can_copy and hasattr(value, "__dict__") and not hasattr(kind, "__del__"):
        return dict(vars(value))
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    found = (
        dict(vars(value))
        if type(value).__dictoffset__ or isinstance(value, threading.local)
        else {}
    )
    for base in (base for base in type(value).__mro__ if "__slots__" in vars(base)):
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


def at(root: Any, path: Path) -> Any:
    for key in path:
        root = root[key] if isinstance(root, CONTAINERS) else getattr(root, key)
    return root


def tensors_in(root: Any, skipped: Any = ()) -> Iterator[tuple[Path, torch.Tensor]]:
    """Each tensor once, by its shortest path. Objects whose ids are `skipped` are not entered."""
    queue, seen = collections.deque([((), root)]), {*skipped}
    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                yield path, value
            queue += (((*path, key), item) for key, item in (members(value) or {}).items())  # type: ignore[misc]


def arguments_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    return {**dict(enumerate(args)), **kwargs}


def call_with(function: Callable[..., Any], arguments: dict[Any, Any]) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*(v for key, v in arguments.items() if key not in keywords), **keywords)


class Change(NamedTuple):
    """A member that a call has set. Where there was or is none, the value is `...`."""

    owner: int
    """The id of the original."""
    key: Any
    old: Any
    new: Any

    @property
    def is_count(self) -> bool:
        return {type(self.old), type(self.new)} <= {int, float, *SYMBOLS}


class Shadow:
    """A copy of a call's arguments. Running the call on it leaves the program's objects alone."""

    def __init__(
        self, arguments: dict[Any, Any], convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self._convert = convert
        self.copies: dict[int, Any] = {}
        """By the id of the original."""
        self._before: dict[int, dict[Any, Any]] = {}
        self._reads: dict[int, set[str]] = {}
        self.arguments: dict[Any, Any] = self._copy(arguments)

    def _copy(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, torch.Tensor):
            return self.copies.setdefault(id(value), self._convert(value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if type(value) is weakref.ref and value() is not None:  # as nn.LSTM has of its weights
            return weakref.ref(self._copy(value()))
        if (parts := members(value)) is None:
            return copy.copy(value) if type(value) in (set, collections.deque) else value
        if len(self.copies) > _MOST_OBJECTS:
            raise Uncapturable(f"holds more than {_MOST_OBJECTS:,} objects")
        if isinstance(value, tuple):
            items = [*map(self._copy, value)]
            made = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            return self.copies.setdefault(id(value), made)
        made = self.copies[id(value)] = _empty_like(value)
        before = self._before[id(value)] = {key: self._copy(v) for key, v in parts.items()}
        tables = module_tables(made) if isinstance(made, torch.nn.Module) else []
        for key, item in before.items():
            home = made if isinstance(made, CONTAINERS) else vars(made)
            next((table for table in tables if key in table), home)[key] = item  # type: ignore[index]
        return made

    def replace(self, owner: int, key: Any, value: Any) -> None:
        """Give a copy another plain member, as if its original had that."""
        made = self.copies[owner]
        (made if isinstance(made, CONTAINERS) else vars(made))[key] = value  # type: ignore[index]
        self._before[owner][key] = value

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[None]:
        """Only attributes that a call has read can decide what it computes."""
        made = [self.copies[key] for key in self._before]
        reads = {id(v): set[str]() for v in made if not isinstance(v, CONTAINERS)}
        self._reads = reads

        def noting(access: Any) -> Any:
            def noted(self: object, name: str, *value: Any) -> Any:
                if (names := reads.get(id(self))) is not None:
                    names.add(name)
                return access(self, name, *value)

            return noted

        kinds: set[Any] = {type(v) for v in made if id(v) in reads} - {types.SimpleNamespace}
        # A write counts too: one that changes nothing now might in another call.
        methods = ("__getattribute__", "__setattr__")
        with replacing({(k, m): noting(getattr(k, m)) for k in kinds for m in methods}):
            yield

    def reads(self, original: Any) -> set[str]:
        if type(original) is types.SimpleNamespace:  # a built-in type can't be watched
            return {*vars(original)}
        return self._reads.get(id(self.copies[id(original)]), set())

    def changes(self) -> Iterator[Change]:
        for owner, before in self._before.items():
            after = members(self.copies[owner]) or {}
            for key in before | after:
                old, new = before.get(key, ...), after.get(key, ...)
                is_same = is_atom(old) and type(old) is type(new) and old == new
                if not (old is new or is_same):
                    yield Change(owner, key, old, new)


@contextlib.contextmanager
def replacing(methods: Mapping[tuple[type, str], Any]) -> Iterator[None]:
    """Within it, classes have these methods."""
    saved = {(kind, name): vars(kind).get(name) for kind, name in methods}
    for (kind, name), method in methods.items():
        setattr(kind, name, method)
    try:
        yield
    finally:
        for (kind, name), method in saved.items():
            if method is None:
                delattr(kind, name)
            else:
                setattr(kind, name, method)


def _empty_like(value: Any) -> Any:
    """With the original's members, which are yet to be replaced."""
    if isinstance(value, CONTAINERS):
        return copy.copy(value)
    kind: Any = type(value)
    made = kind.__new__(kind)
    vars(made).update(vars(value))
    if isinstance(value, torch.nn.Module):
        vars(made).update({name: copy.copy(vars(value).get(name)) for name in MODULE_STATE})
        forget_compiled_call(made)
    return made
