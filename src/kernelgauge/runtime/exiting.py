"""Has what was traced written before SIGTERM takes its usual course."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Thread(threading.local):
    depth = 0
    is_signalled = False


_thread = _Thread()
_flushes: list[Callable[[], None]] = []
_previous: list[Any] = []


def watch(flush: Callable[[], None] | None = None) -> None:
    """Only the main thread can set a handler, and one that C code has set can't be chained."""
    _flushes.extend([flush] if flush else [])
    handler = signal.getsignal(signal.SIGTERM)
    may_call_ours = bool(_previous) and handler is not signal.SIG_DFL
    if _is_main() and not may_call_ours and handler not in (signal.SIG_IGN, None):
        _previous[:] = [signal.signal(signal.SIGTERM, _on_signal)]


def unwatch(flush: Callable[[], None]) -> None:
    _flushes.remove(flush)
    if not _flushes and _is_main() and signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _previous.pop())


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """The handler would wait for ever on a lock that the code it interrupted holds."""
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        if _thread.is_signalled and not _thread.depth:
            _thread.is_signalled = False
            _on_signal(signal.SIGTERM, None)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_signal(number: int, frame: FrameType | None) -> None:
    if _thread.depth:
        _thread.is_signalled = True
        return
    for flush in list(_flushes):
        flush()
    if _previous and callable(_previous[0]):
        _previous[0](number, frame)
    elif signal.getsignal(number) is _on_signal:  # else a later handler called this, and decides
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
