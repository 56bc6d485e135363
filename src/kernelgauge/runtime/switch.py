"""The state that every call reads to find the active runtime. It imports no torch.

All of `runtime` may import this module, so it knows the layers above it only as callables:
`routers` sets them when a runtime starts.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Args = tuple[Any, ...]
Route = Callable[[Args], Any]
"""Takes a call's arguments in the definition's order, and returns the result or MISS."""
Offer = Callable[[str, Callable[..., Any], Args, dict[str, Any]], Any]
"""Takes a target's name, its function and a call's arguments, and returns the result or MISS."""
R = TypeVar("R")


class _Miss:
    """No kernel ran, and nothing was touched."""


MISS = _Miss()
UNCACHED = object()
"""From an adapter's fast path: no call like this one has passed its checks yet."""


class Routes(dict[Hashable, Route]):
    """By a definition's name, or by an adapter's operator. Each is made on first use."""

    def __init__(self, make: Callable[[Any], Route]) -> None:
        super().__init__()
        self._make = make

    def __missing__(self, key: Hashable) -> Route:
        return self.setdefault(key, self._make(key))


class Switch:
    """Every call reads this, so it holds the active runtime's parts ready for use."""

    def __init__(self) -> None:
        self.off = False
        self.unread = True
        """The environment has not been looked at yet."""
        self.stays_unread = False
        """It was read within torch.compile, which traces a function again after a graph break and
        fails if that takes another path. So `unread` and `off` are left as they were.
        """
        self.read_environment: Callable[[], None] = lambda: None
        """Set by `sitecustomize`, which installs the adapters before any runtime has started."""
        self.routes = Routes(lambda key: lambda args: MISS)
        self.adapter_cache = Routes(lambda key: lambda args: UNCACHED)
        """The adapters' fast paths, which take tensors as the library got them."""
        self.cache_call: Callable[..., None] = lambda *call: None
        self.name = ""
        """Differs between runtimes, so that torch.compile keeps their code apart."""
        self.is_compiling: Callable[[], bool] = lambda: True
        """Until a runtime starts, this keeps calls off the shortcut that skips `unread`."""
        self.in_compiled_code: Callable[[Hashable, Args], Any] = lambda key, args: MISS
        self.keywords_in_order: Callable[..., tuple[str, ...] | str | None] = lambda *call: None
        self.offer: Offer = lambda target, original, args, kwargs: MISS
        self.on_fallback: Callable[..., None] | None = None
        """Is told of each call of `apply` that falls back: its name, fallback and arguments."""


class _Thread(threading.local):
    busy = False
    """Within an adapter, a warm-up or the start-up, where a call is not the model's."""


switch = Switch()
thread = _Thread()
switching = threading.RLock()


def without_adapters(function: Callable[..., R], *args: Any) -> R:
    """Call it, and have the adapters leave its library calls alone."""
    was_busy, thread.busy = thread.busy, True
    try:
        return function(*args)
    finally:
        thread.busy = was_busy
