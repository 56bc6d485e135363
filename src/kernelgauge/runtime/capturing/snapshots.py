"""Puts back what a call on a copy has changed outside of that copy, such as a global list."""

import collections
import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelgauge.runtime.capturing.code_guards import functions_behind, unwrapped
from kernelgauge.runtime.capturing.names import is_framework, is_own
from kernelgauge.runtime.capturing.objects import (
    SYMBOLS,
    Uncapturable,
    attributes_of,
    is_atom,
    members,
)
from kernelgauge.runtime.capturing.outside import (
    CACHED,
    COLLECTIONS,
    is_inert,
    is_record,
    only_result,
)

_MOST_OBJECTS = 1_000_000


class _Saved(NamedTuple):
    label: str
    is_own: bool
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]
    before: dict[Any, Any]


class Snapshot:
    def __init__(self) -> None:
        self._seen: dict[Any, Any] = {}
        self._saved: list[_Saved] = []
        self.cached: set[types.CodeType] = set()
        """The code of each function under `functools.cache`, which can't be put back."""

    def add_variable(self, scope: dict[str, Any], name: str, own: bool) -> None:
        def write(state: dict[Any, Any]) -> None:
            scope.update(state) if state else scope.pop(name)

        def read() -> dict[Any, Any]:
            return {name: scope[name]} if name in scope else {}

        if (id(scope), name) not in self._seen:
            self._seen[id(scope), name] = scope
            self._saved.append(_Saved(f"the global {name}", own, read, write, read()))

    def add(self, root: Any, label: str, own: bool) -> None:
        """With all that it holds. `own` says that it is the program's, and not a library's."""
        pending = [(root, label, own)]
        while pending:
            value, label, own = pending.pop()
            if is_atom(value) or id(value) in self._seen or is_inert(value):
                continue
            if len(self._seen) > _MOST_OBJECTS:
                raise Uncapturable(f"reaches more than {_MOST_OBJECTS:,} objects")
            self._seen[id(value)] = value
            for read, write in _states(value):
                self._saved.append(_Saved(label, own, read, write, before := read()))
                pending += ((item, label, own) for item in before.values())
            pending += self._behind(value, label, own)

    def _behind(self, value: Any, label: str, own: bool) -> Iterator[tuple[Any, str, bool]]:
        """What it leads to, besides the items and attributes that can change."""
        parts: list[Any] = []
        if isinstance(value, types.FunctionType) and unwrapped(value) is value:
            own, name = is_own(value.__globals__.get("__name__")), value.__code__.co_name
            for variable, cell in zip(
                value.__code__.co_freevars, value.__closure__ or (), strict=True
            ):
                yield cell, f"{variable}, which {name} has from an enclosing function", own
            label, parts = f"a default of {name}", [value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, types.FunctionType | CACHED):
            parts = [vars(value)["__wrapped__"]]
            if isinstance(value, CACHED) and (code := getattr(parts[0], "__code__", None)):
                self.cached.add(code)
                yield only_result(value), f"the result of {code.co_name}", own
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType):
            is_bound = not isinstance(value.__self__, types.ModuleType)
            parts = [value.__self__, *functions_behind(value)] if is_bound else []
        elif isinstance(value, functools.partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, property | staticmethod | classmethod):
            parts = functions_behind(value)
        elif isinstance(value, tuple):
            parts = [*value]
        for kind in value.__bases__ if isinstance(value, type) else [type(value)]:
            if not is_framework(kind.__module__):
                yield kind, f"the class {kind.__name__}", is_own(kind.__module__)
        yield from ((part, label, own) for part in parts)

    def undo_changes(self) -> list[str]:
        """Name what was put back. A library keeps what it has noted, unless that has tensors."""
        changed = []
        for saved in self._saved:
            before, now = saved.before, saved.read()
            new = [item for key, item in now.items() if not _is_same(item, before.get(key, ...))]
            if (new or len(now) != len(before)) and (saved.is_own or holds_tensors(new)):
                saved.write(before)
                changed.append(saved.label)
        return [*dict.fromkeys(changed)]


def holds_tensors(root: Any) -> bool:
    """Or symbolic sizes."""
    pending, seen = [root], set[int]()
    while pending:
        if isinstance(value := pending.pop(), (torch.Tensor, *SYMBOLS)):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            pending += value if isinstance(value, torch.Size) else (members(value) or {}).values()
    return False


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (is_atom(one) and type(one) is type(other) and one == other)


def _states(value: Any) -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """For each of its parts that can change, how to read that as a dict and to write it back."""
    if isinstance(value, COLLECTIONS) and hasattr(value, "clear"):
        yield functools.partial(_items, value), functools.partial(_refill, value)
    if isinstance(value, types.CellType):
        read: Callable[[Any], dict[str, Any]] = _cell
    elif isinstance(value, type | types.ModuleType | types.FunctionType):
        is_module = isinstance(value, types.ModuleType)
        home = value.__name__ if is_module else value.__module__
        if is_framework(home) or (is_module and not is_own(home)):
            return
        read = _namespace
    elif is_record(value) and not isinstance(value, torch.Tensor | enum.Enum):
        read = attributes_of
    else:
        return
    yield functools.partial(read, value), functools.partial(_reset, value, read)


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, set):
        return {id(item): item for item in container}
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _refill(container: Any, items: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, list | collections.deque):
        container.extend(items.values())
    else:
        container.update(items.values())


def _cell(cell: types.CellType) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # it is empty
        return {"cell_contents": cell.cell_contents}
    return {}


def _namespace(owner: Any) -> dict[str, Any]:
    """Without what Python keeps there by itself: its own names, and a package's modules."""
    return {
        name: item
        for name, item in vars(owner).items()
        if not (name.startswith("__") and (not callable(item) or isinstance(item, type)))
        and name not in ("__getattribute__", "__setattr__")
        and not isinstance(item, types.ModuleType)
    }


def _reset(owner: Any, read: Callable[[Any], dict[str, Any]], before: dict[str, Any]) -> None:
    now = read(owner)
    base: Any = next(b for b in type(owner).__mro__ if is_framework(b.__module__))
    base = object if base is torch.nn.Module else base
    for name in now.keys() - before.keys():
        base.__delattr__(owner, name)
    for name, item in before.items():
        if now.get(name, ...) is not item:
            base.__setattr__(owner, name, item)
