"""What applying and tracing share: a stack of runtimes, of which the last is active."""

import logging
import secrets
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Definition
from kernelgauge.runtime import keywords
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
        self._keywords: dict[Hashable, tuple[tuple[str, ...] | str, bool]] = {}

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

    def keywords_in_order(self, name: str, *spelling: Any) -> tuple[str, ...] | str | None:
        """The keywords to pass on, or the one that is given twice, or None to fall back."""
        key = (name, spelling)
        if key not in self._keywords:
            if not (definition := self.definitions.get(name)):
                return ()
            call = keywords.Spelling(*spelling)
            twice = keywords.repeated(definition, call)
            self._keywords[key] = (twice, False) if twice else keywords.in_order(definition, call)
        keys, has_unknown = self._keywords[key]
        return None if has_unknown and self.refuses_unknown_keyword(name) else keys

    def refuses_unknown_keyword(self, name: str) -> bool:
        return False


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
