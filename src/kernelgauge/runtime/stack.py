"""The routers that are on. A change sets the switch and the adapters for the active one."""

from typing import TypeVar

import torch

from kernelgauge.errors import UnavailableError
from kernelgauge.runtime.adapters.patching import set_adapters
from kernelgauge.runtime.router import Router
from kernelgauge.runtime.switch import switch, switching

_R = TypeVar("_R", bound=Router)
_stack: list[Router] = []


def start(router: Router) -> None:
    with switching:
        if router in _stack:
            return
        _stack.append(router)
        _connect()
    router.on_start()


def stop(router: Router) -> None:
    with switching:
        if router not in _stack:
            return
        if router is not started(type(router))[-1]:
            raise UnavailableError("a runtime enabled later is still on; stop that first")
        _stack.remove(router)
        _connect()
    router.on_stop()


def started(kind: type[_R]) -> list[_R]:
    return [router for router in _stack if isinstance(router, kind)]


def _connect() -> None:
    active = max(reversed(_stack), key=lambda router: router.rank, default=None)
    if active:
        switch.is_compiling = torch.compiler.is_dynamo_compiling
        switch.routes, switch.name = active.routes, active.name
        switch.in_compiled_code = active.in_compiled_code()
    switch.router, switch.off, switch.unread = active, active is None, False
    set_adapters(active.wants_adapters if active else lambda family: False)
