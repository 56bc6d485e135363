"""The base class of the applier and the tracer, and the stack of those that are enabled.

Each change to the stack points the switch and the adapters at the active router.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar

import torch

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Definition
from kernelgauge.runtime.adapters.operators import Operator
from kernelgauge.runtime.adapters.patching import set_adapters
from kernelgauge.runtime.arguments import CallForm, KeywordOrder, order_keywords
from kernelgauge.runtime.capturing.targets import set_targets
from kernelgauge.runtime.switch import UNCACHED, Args, Offer, Route, Routes, switch, switching
from kernelgauge.warn_once import WarnOnce

_R = TypeVar("_R", bound="Router")
_stack: list["Router"] = []


class Router(ABC):
    """What `enable_apply` and `enable_tracing` return: a context manager, started already."""

    rank = 0
    """Of those that are on, the last one of the highest rank is active."""
    targets: Collection[str] = ()
    """The modules and functions, as `MODULE:NAME`, whose calls go to `offer`."""
    offer: Offer
    on_fallback: Callable[..., None] | None = None

    def __init__(self, definitions: dict[str, Definition]) -> None:
        self.definitions = definitions
        self.routes = Routes(self.route_for)
        self.adapter_cache = Routes(lambda key: lambda args: UNCACHED)
        self.name = secrets.token_hex(8)
        self.warn_once = WarnOnce()
        self._orders: dict[Hashable, KeywordOrder] = {}

    @abstractmethod
    def route_for(self, key: str | Operator) -> Route:
        """Asked once for each definition's name, and for each operator of an adapter."""

    def cache_call(self, cache_key: Hashable, operator: Operator, args: Args, flat: Args) -> None:  # noqa: B027
        """An adapter has checked `args`, and routed their rows, `flat`. Later calls like this one
        may be answered by `adapter_cache[cache_key]`.
        """

    def wants_adapters(self, family: str) -> bool:
        """Whether those for definitions whose names begin like this are of any use."""
        return True

    @abstractmethod
    def in_compiled_code(self) -> Callable[[Hashable, Args], Any]:
        """What torch.compile traces in place of a route."""

    def misses_on_unknown_keyword(self, name: str) -> bool:
        """Asked for each call that has one."""
        return False

    def start(self) -> None:
        with switching:
            if self in _stack:
                return
            _stack.append(self)
            _connect()
        self.on_start()

    def stop(self) -> None:
        with switching:
            if self not in _stack:
                return
            if self is not started(type(self))[-1]:
                raise UnavailableError("a runtime enabled later is still on; stop that first")
            _stack.remove(self)
            _connect()
        self.on_stop()

    def __enter__(self: _R) -> _R:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def on_start(self) -> None:  # noqa: B027 - optional
        pass

    def on_stop(self) -> None:  # noqa: B027 - optional
        pass

    def keywords_in_order(self, name: str, *form: Any) -> tuple[str, ...] | str | None:
        """The keywords to pass on, or the one that is given twice, or None to fall back."""
        if (order := self._orders.get((name, form))) is None:
            if name not in self.definitions:
                return ()
            order = order_keywords(self.definitions[name], CallForm(*form))
            self._orders[name, form] = order
        if order.repeated:
            return order.repeated
        return None if order.has_unknown and self.misses_on_unknown_keyword(name) else order.keys


def started(kind: type[_R]) -> list[_R]:
    return [router for router in _stack if isinstance(router, kind)]


def active() -> Router | None:
    return max(_stack[::-1], key=lambda router: router.rank, default=None)


def _connect() -> None:
    router = active()
    if router:
        switch.is_compiling = torch.compiler.is_dynamo_compiling
        switch.routes, switch.name = router.routes, router.name
        switch.adapter_cache, switch.cache_call = router.adapter_cache, router.cache_call
        switch.in_compiled_code = router.in_compiled_code()
        switch.keywords_in_order = router.keywords_in_order
        switch.offer = router.offer
    switch.on_fallback = router.on_fallback if router else None
    switch.off, switch.unread, switch.stays_unread = router is None, False, False
    targets = router.targets if router else ()
    set_targets(targets)  # an adapter can't be removed from under a target's wrapper
    set_adapters(router.wants_adapters if router else lambda family: False)
    set_targets(targets)  # nor may it lie on top
