"""Writes the checks on what a captured call reaches outside of its arguments.

That is its classes and functions, what those have from enclosing functions, and the globals on
the lines that ran. A line such as `CONFIG.scale` needs one check. Any other use of an object could
read all of it, so all of it is checked. A library's large tables and opaque objects are not.
"""

import collections
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelgauge.runtime.capturing.closures import enclosed
from kernelgauge.runtime.capturing.code_guards import (
    computes_defaults,
    digests,
    functions_behind,
    name_of,
    name_of_member,
    unwrapped,
)
from kernelgauge.runtime.capturing.code_log import CodeLog, Ran
from kernelgauge.runtime.capturing.modes import mode_checks
from kernelgauge.runtime.capturing.names import (
    is_framework,
    is_own,
    loaded_module,
    module_name,
)
from kernelgauge.runtime.capturing.objects import (
    MODULE_STATE,
    attributes_of,
    is_atom,
    literal,
    members,
)
from kernelgauge.runtime.capturing.outside import (
    CACHED,
    COLLECTIONS,
    is_inert,
    is_opaque,
    is_operator,
    is_record,
    is_spelled,
    only_result,
)
from kernelgauge.runtime.capturing.reads import Line, Read, follow, item_of
from kernelgauge.runtime.capturing.values import class_check, keys_check, plain_check
from kernelgauge.torch_internals import module_tables

_MOST_CHECKS = 2000
_SMALL_TABLE = 8
_PROBES = ("getattr", "hasattr")


class OutsideGuards:
    def __init__(self, log: CodeLog) -> None:
        self._log = log
        self._checks: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self._done: set[tuple[str, bool]] = set()
        self._entered: dict[tuple[int, bool], tuple[str, Any]] = {}
        """The first expression for each object. Holding the object keeps its id its own."""
        self._identified: set[int] = set()
        self._classes: dict[int, str] = {}
        self._queue = collections.deque[tuple[str, Any, bool]]()
        lines = [line for ran in log for line in ran.lines.values()]
        self._words = {word for line in lines for word in line.attributes | line.strings}
        probing = (line for line in lines if any(r.name in _PROBES for r in line.reads))
        self._probed = sorted({word for line in probing for word in line.strings})
        """Names of attributes whose absence may count."""
        mine = [line for ran in log if is_own(ran.module) for line in ran.lines.values()]
        named = {
            name for line in mine for name in (*line.attributes, *(r.name for r in line.reads))
        }
        self._lists_attributes = bool(named & {"vars", "__dict__"})
        self.obstacles: list[str] = []

    def add(self, source: str, value: Any, own: bool = True) -> None:
        """Unless it is `own`, it is a library's."""
        self._queue.append((source, value, own))

    def checks(self) -> list[str]:
        """On all that was added, and on the globals. They follow those on the arguments."""
        followed = set[int]()
        while self._queue or (rest := [r for r in self._log if id(r.code) not in followed]):
            if len(self._checks) > _MOST_CHECKS:
                self.obstacles.append(f"reads more than {_MOST_CHECKS:,} values outside of it")
                return []
            if self._queue:
                self._check(*self._queue.popleft())
            else:
                followed.add(id(rest[0].code))
                self._add_globals(rest[0])
        unreached = [ran for ran in self._log if id(ran.code) not in self._identified]
        self.obstacles += self._unchecked_closures(unreached)
        models = (ran for ran in unreached if not is_framework(ran.module))
        sources = digests((module_name(ran.module), ran.code.co_firstlineno) for ran in models)
        return [*self._checks, *(f"has_functions{(m, *each)!r}" for m, each in sources.items())]

    def _unchecked_closures(self, unreached: Sequence[Ran]) -> Iterator[str]:
        """One that the call has made itself holds nothing from outside that its maker does not."""
        made = {id(constant) for ran in self._log for constant in ran.code.co_consts}
        for ran in (ran for ran in unreached if is_own(ran.module) and id(ran.code) not in made):
            reads = (read for line in ran.lines.values() for read in line.reads)
            if name := next((read.name for read in reads if not read.is_global), None):
                yield f"runs {ran.code.co_name}, whose variable {name} no check can reach"

    def _require(self, check: str) -> None:
        self._checks[check] = None

    def _named(self, source: str) -> str:
        if source.isidentifier():
            return source
        if source not in self._variables:
            self._variables[source] = f"g{len(self._variables)}"
            self._require(f"({self._variables[source]} := {source}) is not None")
        return self._variables[source]

    def _module(self, name: str) -> str:
        return self._named(f"loaded_module({module_name(name)!r})")

    def _add_globals(self, ran: Ran, function: str = "") -> None:
        """Those of a module that was never imported are reached through a `function` of it."""
        if not (function or _is_imported(ran.scope)):
            return
        for line in ran.lines.values():
            for read in (r for r in line.reads if r.is_global and r.name in ran.scope):
                if function:
                    source = f"item_of({function}.__globals__, {read.name!r})"
                else:
                    source = f"getattr({self._module(ran.module)}, {read.name!r}, ...)"
                self._add_read(source, ran.scope[read.name], read, line, is_own(ran.module))
            for name in (name for name in ran.imports(line) if is_own(name)):
                if module := sys.modules.get(name):
                    self.add(self._module(name), module)

    def _add_read(self, source: str, start: Any, read: Read, line: Line, own: bool) -> None:
        value, steps = follow(start, read.steps)
        for step in steps:
            access = "item_of({}, {})" if step.is_item else "getattr({}, {}, ...)"
            source = access.format(source, literal(step.key))
        if value is os.environ or value is os.getenv:
            self._check_environment(sorted(line.strings), own)
        elif steps and isinstance(start, types.ModuleType) and _is_fixed(start, value):
            self._check_mode(value, own)
        elif own or not isinstance(start, enum.EnumMeta):
            self.add(source, value, own)

    def _check_environment(self, names: Sequence[str], own: bool) -> None:
        if own and not names:
            self.obstacles.append("reads an environment variable whose name it computes")
        for name in filter(str.isidentifier, names):
            self._require(f"environ.get({name!r}) == {os.environ.get(name)!r}")

    def _check_mode(self, function: Any, own: bool) -> None:
        for check in mode_checks(function, own):
            self._require(check)

    def _check(self, source: str, value: Any, own: bool) -> None:
        is_idle = isinstance(value, types.FunctionType) and not (own or self._may_have_run(value))
        if is_idle or is_inert(value) or (source, own) in self._done:
            return
        self._done.add((source, own))
        if check := plain_check(source, value, "held"):
            self._require(check)
        elif isinstance(value, torch.Tensor):  # a call that computes with it is not captured
            self._require(f"isinstance({source}, torch.Tensor)")
        elif is_opaque(value):
            self._refuse(value, own)
        elif isinstance(value, CACHED):
            self._check_cached(source, value)
        elif isinstance(value, types.MethodType | functools.partial) or _is_bound(value):
            self._check_bound(source, value, own)
        elif isinstance(value, types.ModuleType):
            self._check_namespace(source, value)
        elif is_operator(value):
            self._require(f"name_of({source}) == {name_of(value)!r}")
        elif isinstance(value, type) or (callable(value) and not is_record(value)):
            self._check_code(source, value, own)
        else:
            self._check_object(source, value, own)

    def _refuse(self, value: Any, own: bool) -> None:
        if own:
            self.obstacles.append(f"reads a {type(value).__name__}, which no check can compare")

    def _check_namespace(self, source: str, module: types.ModuleType) -> None:
        self._require(f"getattr({source}, '__name__', ...) == {module.__name__!r}")
        if is_own(module.__name__) and self._is_first(source, module):
            self._check_absent(source, module)
            for name in sorted(self._words & vars(module).keys()):
                if not name.startswith("__"):
                    self.add(f"getattr({source}, {name!r}, ...)", vars(module)[name])

    def _is_first(self, source: str, value: Any, own: bool = True) -> bool:
        """Or else it is enough that it is the object that has been checked."""
        first, _ = self._entered.setdefault((id(value), own), (source, value))
        if first != source:
            self._require(f"{source} is {first}")
        return first == source

    def _check_absent(self, source: str, owner: Any) -> None:
        for name in (name for name in self._probed if not hasattr(owner, name)):
            self._require(f"not hasattr({source}, {name!r})")

    def _check_cached(self, source: str, value: Any) -> None:
        """Its result may be from before the call, so all of its lines count as run."""
        function = value.__wrapped__
        if not (isinstance(function, types.FunctionType) and is_own(function.__module__)):
            return
        self._log.assume_run(function)
        self._check_code(f"uncached({source})", function, True)
        if (result := only_result(value)) is not ...:
            self.add(f"{source}()", result)

    def _check_bound(self, source: str, value: Any, own: bool) -> None:
        if isinstance(value, functools.partial):
            self._require(f"isinstance({source}, partial)")
            reads = {part: f"{source}.{part}" for part in ("func", "keywords")}
            reads["args"] = f"tuple({source}.args)"  # the dynamo of torch 2.8 gives a list
        else:
            parts = ["__func__" if isinstance(value, types.MethodType) else "__name__", "__self__"]
            reads = {part: f"getattr({source}, {part!r}, ...)" for part in parts}
        for part, read in reads.items():
            self.add(read, getattr(value, part), own)

    def _check_code(self, source: str, value: Any, own: bool) -> None:
        self._require(f"name_of({source}) == {name_of(value)!r}")
        self._check_mode(value, own)
        if isinstance(value, type):
            self.check_class(source, value)
            if is_own(value.__module__):
                self._check_absent(source, value)
        elif isinstance(function := unwrapped(value), types.FunctionType):
            self._identified.add(id(function.__code__))
            self._check_held(f"unwrapped({source})", function)

    def _check_held(self, source: str, function: types.FunctionType) -> None:
        """What a function holds can only matter if it ran."""
        home, code = function.__globals__.get("__name__") or "", function.__code__
        cells = {name: enclosed(function, name) for name in code.co_freevars}
        ran = [*self._runs_within(code)]
        if not (ran or self._has_run(function)):
            return
        holds = cells or computes_defaults(function) or not _is_imported(function.__globals__)
        if not (holds and self._is_first(source, function)):
            return
        source = self._named(source)
        if is_framework(home):  # a decorator such as `torch.no_grad()`
            for name, held in cells.items():
                if held is getattr(function, "__wrapped__", ...):
                    self.add(f"enclosed({source}, {name!r})", held)
            return
        if hasattr(function, "__wrapped__") and not is_own(home):  # as a library's decorator does
            cells = {name: held for name, held in cells.items() if callable(held)}
        for each in ran:
            if not _is_imported(each.scope) and is_own(home) and not home.startswith("namedtuple_"):
                self._add_globals(each, source)
            for line in each.lines.values():
                for read in (r for r in line.reads if not r.is_global and r.name in cells):
                    held = f"enclosed({source}, {read.name!r})"
                    self._add_read(held, cells[read.name], read, line, is_own(home))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and computes_defaults(function):
                self.add(f"{source}.{name}", getattr(function, name), is_own(home))

    def _may_have_run(self, function: types.FunctionType) -> bool:
        """Most of torch's are not followed."""
        return is_framework(function.__globals__.get("__name__")) or self._has_run(function)

    def _runs_within(self, code: types.CodeType) -> Iterator[Ran]:
        if ran := self._log.of(code):
            yield ran
            for inner in code.co_consts:
                if isinstance(inner, types.CodeType):
                    yield from self._runs_within(inner)

    def _has_run(self, member: Any) -> bool:
        for function in functions_behind(member):
            if isinstance(function, CACHED):
                return function.__name__ in self._words
            while isinstance(function, types.FunctionType):
                if self._log.of(function.__code__):
                    return True
                function = getattr(function, "__wrapped__", None)
        return False

    def check_class(self, source: str, kind: type) -> None:
        """Its methods that ran, and if it is the program's, the values that some line names."""
        first = self._classes.setdefault(id(kind), source)
        if first != source:
            self._require(f"{source} is {first}")
        if issubclass(kind, torch.nn.Module):
            self._require(f"name_of({first}.__call__) == {name_of(kind.__call__)!r}")
        found: set[str] = set()
        for depth, base in enumerate(kind.__mro__):
            if is_framework(base.__module__) and not base.__module__.startswith("torch.nn."):
                continue
            is_plain = is_own(base.__module__) and not issubclass(base, enum.Enum)
            for name, member in vars(base).items():
                is_code = hasattr(type(member), "__get__")
                is_used = name in self._words and not name.startswith("__")
                if is_code and self._is_its_own_run(member, name, is_used):
                    owner = first if name not in found else f"base_of({first}, {depth})"
                    self._check_method(owner, base if name in found else kind, name, member)
                elif is_used and not is_code and name not in found and is_plain:
                    self.add(f"getattr({first}, {name!r}, ...)", member)
                found.add(name)

    def _is_its_own_run(self, member: Any, name: str, is_named: bool) -> bool:
        """Methods under one decorator share its code, so the innermost function decides."""
        if not self._has_run(member):
            return False
        inner = [inspect.unwrap(function) for function in functions_behind(member)]
        return is_named or name == "forward" or any(map(self._has_run, inner))

    def _check_method(self, source: str, kind: type, name: str, member: Any) -> None:
        if isinstance(member, types.FunctionType | staticmethod | classmethod | CACHED):
            access = f"getattr({source}, {name!r}, ...)"
            if isinstance(member, classmethod):
                access = f"getattr({access}, '__func__', ...)"
            self.add(access, functions_behind(member)[0], is_own(kind.__module__))
        else:
            self._require(f"name_of_member({source}, {name!r}) == {name_of_member(kind, name)!r}")

    def _check_object(self, source: str, value: Any, own: bool) -> None:
        kind = type(value)
        has_identity = not (isinstance(value, tuple | enum.Enum) or is_spelled(value))
        if has_identity and not self._is_first(source, value, own):
            return
        variable = self._named(source)
        self._require(class_check(f"type({variable})", kind))
        if is_spelled(value):
            self._require(f"str({variable}) == {str(value)!r}")
        elif isinstance(value, enum.Enum):
            self._require(f"{variable}.name == {value.name!r}")
            self.add(f"{variable}.value", value.value, own)
        elif isinstance(value, set | frozenset):
            if all(map(is_atom, value)):
                items = ", ".join(sorted(map(literal, value)))
                self._require(f"{variable} == set([{items}])")
            else:
                self._refuse(value, own)
        elif isinstance(value, tuple | list | dict | collections.deque):
            self._check_items(variable, value, own)
        if is_record(value) or not is_framework(kind.__module__):
            self.check_class(f"type({variable})", kind)
            if not isinstance(value, enum.Enum):
                self._check_attributes(variable, value, own)

    def _check_items(self, variable: str, value: Any, own: bool) -> None:
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        if not own and len(items) > _SMALL_TABLE:
            for key, item in items.items():
                if is_atom(key) and isinstance(item, types.FunctionType) and self._has_run(item):
                    self.add(f"item_of({variable}, {literal(key)})", item, own)
            return
        if all(map(is_atom, items)):
            self._require(keys_check(variable, value))
            for key, item in items.items():
                self.add(f"{variable}[{literal(key)}]", item, own)
        elif own:  # such as a table by enum or by class
            self.add(f"[*{variable}.items()]", [*items.items()])

    def _check_attributes(self, variable: str, value: Any, own: bool) -> None:
        held = attributes_of(value)
        if isinstance(value, torch.nn.Module):
            held = members(value) or {}
            self._require(f"not (is_intercepted({variable}) or has_global_hooks())")
            self._require(f"member_names({variable}) == {member_names(value)!r}")
        if own:
            self._check_absent(variable, value)
        if own and self._lists_attributes and hasattr(value, "__dict__"):
            self._require(f"len(vars({variable})) == {len(vars(value))}")
        for name in [*held, *sorted(self._words - held.keys())]:
            item = held[name] if name in held else inspect.getattr_static(value, name, ...)
            is_method = name not in held and inspect.isfunction(item) and self._has_run(item)
            if is_method and own and hasattr(value, "__dict__"):
                self._require(f"{name!r} not in {variable}.__dict__")
            is_value = item is not ... and not hasattr(type(item), "__get__")
            if (name in held and (own or name in self._words)) or (
                is_value and not name.startswith(("__", "_compiled")) and name not in MODULE_STATE
            ):
                self.add(f"getattr({variable}, {name!r}, ...)", item, own)


def member_names(module: torch.nn.Module) -> list[str]:
    """Of its parameters, buffers and children, in their order."""
    return [name for table in module_tables(module) for name in table]


def base_of(kind: type, depth: int) -> Any:
    return item_of(kind.__mro__, depth)


def _is_imported(scope: dict[str, Any]) -> bool:
    return getattr(loaded_module(module_name(scope["__name__"])), "__dict__", None) is scope


def _is_fixed(module: types.ModuleType, value: Any) -> bool:
    """Such as `math.sqrt` or `torch.float32`. Programs do replace torch's functions."""
    if not is_framework(module.__name__):
        return False
    if module.__name__.partition(".")[0] != "torch":
        return callable(value) and not _is_bound(value)
    is_query = getattr(value, "__name__", "").startswith(("is_", "get_", "are_"))
    return is_query or isinstance(value, type | torch.dtype | types.ModuleType)


def _is_bound(value: Any) -> bool:
    """Such as a list's `append`."""
    owner = value.__self__ if isinstance(value, types.BuiltinFunctionType) else None
    return isinstance(owner, COLLECTIONS)
