"""What applying and tracing share: a stack of runtimes, of which the last is active."""

import logging
import secrets
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Definition
from kernelgauge.runtime.adapters import patching
from kernelgauge.runtime.calls import Args, Route, Routes, switch, switching

_log = logging.getLogger(__name__)
_Self = TypeVar("_Self", bound="Session")
_stack: list["Session"] = []


class Session:
    """A context manager that is started already."""

    rank = 0
    """The last runtime of the highest rank gets the calls."""

    def __init__(self, definitions: dict[str, Definition]) -> None:
        self.definitions = definitions
        self.routes = Routes(self.route_for)
        self.name = secrets.token_hex(8)
        self._warned: set[Hashable] = set()
        self._keywords: dict[Hashable, tuple[str, ...] | str | None] = {}

    def route_for(self, key: Any) -> Route:
        raise NotImplementedError

    def patches(self, family: str) -> bool:
        """Whether the adapters for definitions whose names begin like this are of any use."""
        raise NotImplementedError

    def in_compiled_code(self) -> Callable[[Hashable, Args], Any]:
        """What torch.compile traces in place of a route."""
        raise NotImplementedError

    def start(self) -> None:
        with switching:
            if self not in _stack:
                _stack.append(self)
                _connect()

    def stop(self) -> None:
        with switching:
            if self in _stack:
                if self is not latest(type(self)):
                    raise UnavailableError("a runtime enabled later is still on; stop that first")
                _stack.remove(self)
                _connect()

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def warn_once(self, subject: Hashable, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            _log.warning("%s", message)

    def keywords_in_order(self, name: str, *call: Any) -> tuple[str, ...] | str | None:
        key = (name, call)
        if key not in self._keywords:
            definition = self.definitions.get(name)
            self._keywords[key] = _keywords_in_order(definition, *call) if definition else ()
        return self._keywords[key]


def _keywords_in_order(
    definition: Definition,
    count: int,
    keys: tuple[str, ...],
    given: tuple[str, ...],
    parameters: tuple[str, ...],
    is_named: bool,
) -> tuple[str, ...] | str | None:
    """The keywords that continue `count` positional arguments, the one that repeats one of them,
    or None if one is left over. Only a resolver can have had a use for an unknown keyword.
    """
    own = [*definition.inputs, *definition.outputs]
    names = own if set(keys) <= set(own) or not parameters else list(parameters[: len(own)])
    if not is_named and sum(key in own for key in keys) > sum(key in names for key in keys):
        names = own
    for key in keys:
        if key in names[:count]:
            return key
    ordered: list[str] = []
    for name in names[count:]:
        if name not in given:
            break
        ordered.append(name)
    left = [key for key in given if key not in ordered and (is_named or key in names)]
    return None if left else tuple(ordered)


def latest(kind: type[_Self]) -> _Self | None:
    return next((session for session in reversed(_stack) if isinstance(session, kind)), None)


def all_of(kind: type[_Self]) -> list[_Self]:
    return [session for session in _stack if isinstance(session, kind)]


def _connect() -> None:
    active = max(reversed(_stack), key=lambda session: session.rank, default=None)
    if active:
        switch.is_compiling = torch.compiler.is_dynamo_compiling
        switch.routes, switch.name = active.routes, active.name
        switch.in_compiled_code = active.in_compiled_code()
    switch.session, switch.off, switch.unread = active, active is None, False
    patching.keep(active.patches if active else lambda family: False)
