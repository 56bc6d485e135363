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

from kernelgauge.runtime.capturing.names import is_own
from kernelgauge.runtime.capturing.objects import (
    CALLABLES,
    CONTAINERS,
    MODULE_STATE,
    Path,
    Shadow,
    attributes_of,
    is_atom,
    literal,
    members,
)
from kernelgauge.runtime.capturing.outside import CACHED
from kernelgauge.runtime.capturing.outside_guards import OutsideGuards
from kernelgauge.runtime.capturing.values import class_check, keys_check, plain_check
from kernelgauge.torch_internals import child_count, module_tables

_CALLING = {name for name in vars(torch.nn.Module) if "call_impl" in name}


class Reached(NamedTuple):
    variable: str
    path: Path
    value: Any


class Guards:
    def __init__(
        self,
        arguments: dict[Any, Any],
        shadow: Shadow,
        unread: Collection[Any],
        outside: OutsideGuards,
    ) -> None:
        """`unread` has the members that are left out, as their owner's id and their key.

        `outside` is given what the arguments lead to and no copy has: classes and functions.
        """
        self._shadow, self._unread, self._outside = shadow, unread, outside
        self.skipped: dict[tuple[int, Any], str] = {}
        """For each of those, an expression that reads it."""
        keywords = tuple(key for key in arguments if isinstance(key, str))
        self.checks = [f"len(args) == {len(arguments) - len(keywords)}"]
        self.checks.append(keys_check("kwargs", dict.fromkeys(keywords)))
        self.reached: dict[int, Reached] = {}
        """Tensors and the objects that hold them, by id."""
        self.obstacles: list[str] = []
        self.calls_modules = False
        self._count = 0
        self._queue = collections.deque[tuple[str, Path, Any]](
            (f"{'kwargs' if key in keywords else 'args'}[{key!r}]", (key,), value)
            for key, value in arguments.items()
        )
        while self._queue:
            self._check(*self._queue.popleft())
        if self.calls_modules:
            self.checks.append("not has_global_hooks()")

    def _check(self, source: str, path: Path, value: Any) -> None:
        if known := self.reached.get(id(value)):
            if not isinstance(value, tuple):  # equal tuples may be one object by chance
                self.checks.append(f"{source} is {known.variable}")
                return
        elif isinstance(value, (*CALLABLES, CACHED, types.ModuleType)):
            self._outside.add(source, value)
            return
        variable, self._count = f"v{self._count}", self._count + 1
        kind = f"type({variable} := {source})"
        if check := plain_check(source, value, variable):
            self.checks.append(check)
            return
        is_tensor = isinstance(value, torch.Tensor)
        self.checks.append(
            f"is_plain({variable} := {source})" if is_tensor else class_check(kind, type(value))
        )
        if is_tensor or members(value) is not None:
            self.reached.setdefault(id(value), Reached(variable, path, value))
        if members(value) is not None and type(value) not in CONTAINERS:
            self._outside.check_class(f"type({variable})", type(value))
        if isinstance(value, CONTAINERS):
            self._check_items(variable, path, value)
            for name, item in attributes_of(value).items():  # a subclass may have some
                self._outside.add(f"getattr({variable}, {name!r}, ...)", item, own=False)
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
        elif not (is_tensor or isinstance(value, torch.device)):
            self.obstacles.append(f"reads a {type(value).__name__}, which no check can compare")

    def _check_items(self, variable: str, path: Path, value: Any) -> None:
        self.checks.append(keys_check(variable, value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_object = members(item) is not None and not isinstance(item, CONTAINERS)
            if not is_atom(key):
                self.obstacles.append(f"reads a dict with a key of the type {type(key).__name__}")
            elif not is_object or self._shadow.reads(item):
                self._add(value, f"{variable}[{key!r}]", (*path, key), item)

    def _check_attributes(self, variable: str, path: Path, value: Any) -> None:
        held, names = members(value) or {}, self._shadow.reads(value)
        if is_module := isinstance(value, torch.nn.Module):
            if path != (0,):  # its own hooks run outside of its `forward`
                self.checks.append(f"not is_intercepted({variable})")
                self.calls_modules = True
            self.checks.append(f"child_count({variable}) == {child_count(value)}")
            # A container reaches its children and parameters without naming them, and in order.
            tables = {id(table) for table in module_tables(value)}
            for name, table in vars(value).items():
                if name in names and id(table) in tables:
                    self.checks.append(keys_check(f"{variable}.{name}", table))
                    names = names | {key for key, item in table.items() if item is None}
            names = names - MODULE_STATE | {
                name
                for name, item in held.items()
                if isinstance(item, torch.Tensor)
                or (isinstance(item, torch.nn.Module) and self._shadow.reads(item))
            }
        for name in [*(name for name in held if name in names), *sorted(names - held.keys())]:
            if name not in held and _is_code(value, name):
                # `is_intercepted` covers a module's `forward`.
                if (name != "forward" or not is_module) and _can_be_overridden(value, name):
                    self.checks.append(f"{name!r} not in {variable}.__dict__")
                continue
            item = held[name] if name in held else getattr(value, name, ...)
            is_registered = name in held and name not in vars(value)
            read = "module_member({}, {!r})" if is_registered else "getattr({}, {!r}, ...)"
            if name in held or is_atom(item) or item is ...:
                self._add(value, read.format(variable, name), (*path, name), item)
            else:  # it is the class's
                self._outside.add(read.format(variable, name), item, is_own(type(value).__module__))

    def _add(self, owner: Any, source: str, path: Path, item: Any) -> None:
        if (id(owner), path[-1]) in self._unread:
            self.skipped[id(owner), path[-1]] = source
        else:
            self._queue.append((source, path, item))


def _is_code(value: Any, name: str) -> bool:
    """A method or a property: what it reads is checked by itself."""
    found = inspect.getattr_static(type(value), name, None)
    return name.startswith(("__", "_compiled")) or hasattr(type(found), "__get__")


def _can_be_overridden(value: Any, name: str) -> bool:
    """By an attribute of the instance. How torch calls a module is left out."""
    if name.startswith("__") or (isinstance(value, torch.nn.Module) and name in _CALLING):
        return False
    return not inspect.isdatadescriptor(inspect.getattr_static(type(value), name, None))
