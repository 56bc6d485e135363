"""Keeps repeats from showing outside the process: output is dropped and side effects refused."""

import ctypes
import functools
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_EFFECTS = {
    event: effect
    for effect, events in {
        "changes files": "os.remove os.rename os.mkdir os.rmdir os.link os.symlink os.truncate "
        "os.chmod os.chown os.utime sqlite3.connect",
        "changes the working folder": "os.chdir",
        "starts or signals a process": "subprocess.Popen os.system os.exec os.fork os.forkpty "
        "os.posix_spawn os.spawn os.kill os.killpg",
        "uses the network": "socket.connect socket.bind socket.sendto socket.sendmsg",
        "reads input": "builtins.input",
    }.items()
    for event in events.split()
}
_C_LIBRARY = ctypes.CDLL(None)
_guarded: set[int] = set()


class Refused(BaseException):
    """Stops a repeat ahead of a side effect. No Exception, which the function might catch."""


def guard() -> None:
    """Refuse this thread's side effects until `release`."""
    _install()
    _guarded.add(threading.get_ident())


def release() -> None:
    _guarded.discard(threading.get_ident())


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _guarded or (event != "open" and event not in _EFFECTS):
        return
    if threading.get_ident() not in _guarded:
        return
    if event != "open":
        raise Refused(_EFFECTS[event])
    if args[2] & _WRITING and args[0] != os.devnull:
        raise Refused("writes a file")


@contextmanager
def no_backward_through(tensors: Iterable[Any]) -> Iterator[None]:
    """Gradients would add up in tensors that only the graph knows of."""

    def refuse(gradients: object) -> None:
        raise Refused("sends gradients beyond its arguments")

    with ExitStack() as stack:
        for tensor in tensors:
            if tensor.grad_fn is not None:
                stack.callback(tensor.grad_fn.register_prehook(refuse).remove)
        yield


@contextmanager
def unnoticed() -> Iterator[None]:
    """Drop prints, logs and warnings, and stop the alarm by which tests are timed out."""
    with ExitStack() as stack:
        stack.callback(release)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(sys.maxsize)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(
            signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, 0)
        )
        sink = stack.enter_context(io.FileIO(os.devnull, "w"))
        for descriptor in (1, 2):
            stack.enter_context(_diverted(descriptor, sink.fileno()))
        text = io.TextIOWrapper(sink, errors="ignore")
        stack.enter_context(redirect_stdout(text))
        stack.enter_context(redirect_stderr(text))
        yield


@contextmanager
def _diverted(descriptor: int, sink: int) -> Iterator[None]:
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
