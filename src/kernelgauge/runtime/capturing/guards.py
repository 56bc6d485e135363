"""Writes the checks that tell whether a call is like a captured one, as Python expressions.

They cover what the captured call has read and no more, so that one layer's checks pass for the
next layer too. Each value that they reach gets a variable.
"""

import collections
import enum
import inspect
import types
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from kernelgauge.runtime.capturing.names import name_of
from kernelgauge.runtime.capturing.objects import (
    CALLABLES,
    CONTAINERS,
    MODULE_STATE,
    Path,
    Shadow,
    is_atom,
    literal,
    members,
)
from kernelgauge.torch_internals import child_count


class Reached(NamedTuple):
    variable: str
    path: Path
    value: Any


class Guards:
    def __init__(self, arguments: dict[Any, Any], shadow: Shadow, unread: Collection[Any]) -> None:
        """`unread` has the members that are left out, as their owner's id and their key."""
        self._shadow, self._unread = shadow, unread
        self.skipped: dict[tuple[int, Any], str] = {}
        """For each of those, an expression that reads it."""
        keywords = tuple(key for key in arguments if isinstance(key, str))
        self.checks = [f"len(args) == {len(arguments) - len(keywords)}"]
        self.checks += [f"len(kwargs) == {len(keywords)}", *(f"{k!r} in kwargs" for k in keywords)]
        self.reached: dict[int, Reached] = {}
        """Tensors and the objects that hold them, by id."""
        self.obstacles: list[str] = []
        self._count = 0
        self._queue = collections.deque[tuple[str, Path, Any]](
            (f"{'kwargs' if key in keywords else 'args'}[{key!r}]", (key,), value)
            for key, value in arguments.items()
        )
        while self._queue:
            self._check(*self._queue.popleft())

    def _check(self, source: str, path: Path, value: Any) -> None:
        if known := self.reached.get(id(value)):
            if not isinstance(value, tuple):  # equal tuples may be one object by chance
                self.checks.append(f"{source} is {known.variable}")
                return
        elif value is None or value is ... or isinstance(value, bool | torch.dtype):
            self.checks.append(f"{source} is {value}".replace("Ellipsis", "..."))
            return
        elif isinstance(value, CALLABLES):
            self.checks.append(f"name_of({source}) == {name_of(value)!r}")
            return
        variable, self._count = f"v{self._count}", self._count + 1
        kind = f"type({variable} := {source})"
        if is_atom(value):
            self.checks.append(
                f"{kind} is {type(value).__name__} and {variable} == {literal(value)}"
            )
            return
        is_tensor = isinstance(value, torch.Tensor)
        self.checks.append(
            f"is_plain({variable} := {source})"
            if is_tensor
            else f"name_of({kind}) == {name_of(type(value))!r}"
        )
        if is_tensor or members(value) is not None:
            self.reached.setdefault(id(value), Reached(variable, path, value))
        if isinstance(value, CONTAINERS):
            self._check_items(variable, path, value)
        elif members(value) is not None:
            self._check_attributes(variable, path, value)
        elif isinstance(value, enum.Enum):
            self.checks.append(f"{variable}.name == {value.name!r}")
        elif isinstance(value, types.MethodType):
            self._queue.append((f"{variable}.__func__", path, value.__func__))
            self._queue.append((f"{variable}.__self__", (*path, "__self__"), value.__self__))
        elif type(value) is weakref.ref:
            self._queue.append((f"{variable}()", path, value()))
        elif isinstance(value, int | float):  # such as numpy's
            self.checks.append(f"{variable} == {literal(float(value))}")
        elif not (is_tensor or isinstance(value, torch.device | types.ModuleType)):
            self.obstacles.append(f"reads a {type(value).__name__}, which no check can compare")

    def _check_items(self, variable: str, path: Path, value: Any) -> None:
        self.checks.append(f"len({variable}) == {len(value)}")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_object = members(item) is not None and not isinstance(item, CONTAINERS)
            if not is_atom(key):
                self.obstacles.append(f"reads a dict with a key of the type {type(key).__name__}")
            elif not is_object or self._shadow.reads(item):
                if isinstance(value, dict):
                    self.checks.append(f"{key!r} in {variable}")
                self._add(value, f"{variable}[{key!r}]", (*path, key), item)

    def _check_attributes(self, variable: str, path: Path, value: Any) -> None:
        held, names = members(value) or {}, self._shadow.reads(value)
        if isinstance(value, torch.nn.Module):
            if path != (0,):  # its own hooks run outside of its `forward`
                self.checks.append(f"not is_intercepted({variable})")
            self.checks.append(f"child_count({variable}) == {child_count(value)}")
            # A container reaches its children and parameters without naming them.
            names = names - MODULE_STATE | {
                name
                for name, item in held.items()
                if isinstance(item, torch.Tensor)
                or (isinstance(item, torch.nn.Module) and self._shadow.reads(item))
            }
        for name in [*(name for name in held if name in names), *sorted(names - held.keys())]:
            if name not in held and _is_code(value, name):
                continue
            item = held[name] if name in held else getattr(value, name, ...)
            if name in held or is_atom(item) or item is ...:
                is_registered = name in held and name not in vars(value)
                read = "module_member({}, {!r})" if is_registered else "getattr({}, {!r}, ...)"
                self._add(value, read.format(variable, name), (*path, name), item)

    def _add(self, owner: Any, source: str, path: Path, item: Any) -> None:
        if (id(owner), path[-1]) in self._unread:
            self.skipped[id(owner), path[-1]] = source
        else:
            self._queue.append((source, path, item))


def _is_code(value: Any, name: str) -> bool:
    """A method or a property: what it reads is checked by itself."""
    found = inspect.getattr_static(type(value), name, None)
    return name.startswith(("__", "_compiled")) or hasattr(type(found), "__get__")
