"""Follows the Python code of a call line by line, and sees what it reaches outside of the call."""

import contextlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelgauge.runtime.capturing.hooks import global_hooks
from kernelgauge.runtime.capturing.names import is_framework, is_own
from kernelgauge.runtime.capturing.objects import Uncapturable
from kernelgauge.runtime.capturing.outside import is_opaque
from kernelgauge.runtime.capturing.reads import Line, follow, lines_of
from kernelgauge.runtime.capturing.snapshots import Snapshot, holds_tensors


@dataclass
class Ran:
    code: types.CodeType
    scope: dict[str, Any]
    lines: dict[int, Line] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return str(self.scope["__name__"])

    def imports(self, line: Line) -> list[str]:
        package = self.scope.get("__package__")
        names = (name for name in line.imports if package or not name.startswith("."))
        return [importlib.util.resolve_name(name, package) for name in names]


class CodeLog:
    def __init__(self, has_values: bool) -> None:
        """Without `has_values`, the call's tensors have no memory, and no cache may keep one."""
        self._ran: dict[int, Ran] = {}
        self._has_values, self._snapshot = has_values, Snapshot()
        self._is_importing, self._refusal = False, ""
        self.changed: list[str] = []
        """What the call has changed outside of its arguments, and has been put back."""

    @contextlib.contextmanager
    def watching(self, function: Callable[..., Any], originals: dict[Any, Any]) -> Iterator[None]:
        """Around a call of `function` on a copy of these arguments."""
        self._snapshot.add([function, originals, global_hooks()], "an object outside of it", True)
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            self.changed = self._snapshot.undo_changes()
            if self._refusal:  # the model may have caught it
                raise Uncapturable(self._refusal)

    def __iter__(self) -> Iterator[Ran]:
        return iter([*self._ran.values()])

    def of(self, code: types.CodeType) -> Ran | None:
        return self._ran.get(id(code))

    def names(self, attribute: str) -> bool:
        """Whether a line of the model's that ran reads an attribute of this name."""
        models = (ran for ran in self if not is_framework(ran.module))
        return any(attribute in line.attributes for ran in models for line in ran.lines.values())

    def assume_run(self, function: types.FunctionType) -> None:
        """For one whose result came from a cache."""
        code = function.__code__
        self._ran[id(code)] = Ran(code, function.__globals__, lines_of(code, code.co_firstlineno))

    def _on_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if self._is_importing:
            return None
        if code.co_name == "<module>" and _is_import(frame):
            self._is_importing = True
            return self._on_import
        if not (_is_followed(module) and code.co_flags & inspect.CO_OPTIMIZED):
            return None
        if id(code) not in self._ran:
            self._ran[id(code)] = Ran(code, frame.f_globals)
        return self._on_line

    def _on_import(self, frame: types.FrameType, event: str, argument: object) -> Any:
        self._is_importing = event != "return"
        return self._on_import

    def _on_line(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code, number = frame.f_code, frame.f_lineno
        ran = self._ran[id(code)]
        if event == "line" and number not in ran.lines:
            if line := lines_of(code, code.co_firstlineno).get(number):
                ran.lines[number] = line
                self._before(ran, line)
        elif event == "return" and code in self._snapshot.cached:
            if not self._has_values and holds_tensors(argument):
                self._refuse(f"keeps a tensor in the cache of {code.co_name}")
            self._snapshot.add(argument, f"the result of {code.co_name}", is_own(ran.module))
        return self._on_line

    def _before(self, ran: Ran, line: Line) -> None:
        own = is_own(ran.module)
        for read in (read for read in line.reads if read.is_global):
            self._snapshot.add_variable(ran.scope, read.name, own)
            value, _ = follow(ran.scope.get(read.name), read.steps)
            if own and is_opaque(value):
                kind = type(getattr(value, "__self__", value)).__name__
                self._refuse(
                    f"uses a {kind} from the global {read.name}, which no check can compare"
                )
            self._snapshot.add(value, f"the global {read.name}", own)
        for name in ran.imports(line):
            self._snapshot.add(sys.modules.get(name), f"the module {name}", own)

    def _refuse(self, reason: str) -> None:
        """An error from here is raised in the model's code, before that goes on."""
        self._refusal = reason
        raise Uncapturable(reason)


def _is_import(frame: types.FrameType) -> bool:
    return bool(frame.f_back and "importlib" in frame.f_back.f_code.co_filename)


def _is_followed(module: str | None) -> bool:
    """torch's layers are, since a program may replace the functions that they call."""
    is_layer = (module or "").startswith(
        "torch.nn.modules."
    ) and module != "torch.nn.modules.module"
    return is_layer or not is_framework(module)
