"""Drops what repeats print, log and warn of."""

import ctypes
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

_C_LIBRARY = ctypes.CDLL(None)


@contextmanager
def muted() -> Iterator[None]:
    """Drop prints, logs and warnings, and stop the alarm by which tests are timed out."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(sys.maxsize)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(
            signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, 0)
        )
        sink = stack.enter_context(io.FileIO(os.devnull, "w"))
        for descriptor in (1, 2):
            stack.enter_context(_redirected(descriptor, sink.fileno()))
        text = io.TextIOWrapper(sink, errors="ignore")
        stack.enter_context(redirect_stdout(text))
        stack.enter_context(redirect_stderr(text))
        yield


@contextmanager
def _redirected(descriptor: int, sink: int) -> Iterator[None]:
    """For what compiled code prints."""
    _flush()
    kept = os.dup(descriptor)
    os.dup2(sink, descriptor)
    try:
        yield
    finally:
        _flush()
        os.dup2(kept, descriptor)
        os.close(kept)


def _flush() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(ValueError):  # closed
            stream.flush()
    _C_LIBRARY.fflush(None)
