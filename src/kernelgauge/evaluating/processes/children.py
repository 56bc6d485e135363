"""The client's side of the fork server: have it fork, talk to the child, end it.

Each child has a lifeline, a socket between the server and whoever asked for the child. Closing
it, as dying does, kills the child; the server answers on it with the exit status.
"""

import contextlib
import os
import re
import select
import signal
import socket
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import Fork, Message, Sandbox
from kernelgauge.evaluating.processes.channel import READ_BYTES, Channel, M, Output, pack
from kernelgauge.evaluating.processes.launching import EXIT_WAIT_S

STOPPED = "the fork server has stopped; look above for its error"
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")
_LAST_WORDS_S = 2


class Ended(Exception):
    """The child is gone. `status` is its exit code, or minus the signal that killed it."""

    def __init__(self, status: int) -> None:
        self.status = status
        if status >= 0:
            super().__init__(f"exited with status {status}")
            return
        name = next((known.name for known in signal.Signals if known == -status), -status)
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        super().__init__(f"was killed by {name} ({signal.strsignal(-status)}){hint}")


class Lost(UnavailableError):
    """A fork server is gone with all of its children, and perhaps with its machine."""


def die_first_without_memory(eagerness: int) -> None:
    """If the host's memory runs out, Linux ends this process before less eager ones. Up to 1000."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(eagerness))


def last_error(printed: str) -> str:
    """The last exception's line, which CUDA follows with advice; without one, the last line."""
    lines = printed.strip().split("\n")
    return next(filter(_EXCEPTION.match, reversed(lines)), lines[-1])


class Child:
    def __init__(
        self,
        requests: socket.socket,
        role: str,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        sandbox: Sandbox | None = None,
    ) -> None:
        connection, their_connection = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        reading, writing = os.pipe()
        self._printed = os.fdopen(reading, "rb", buffering=0)
        handles = contextlib.ExitStack()
        for handle in (self._printed, self._lifeline, connection):
            handles.enter_context(handle)
        # A judge's handle is only dropped: a thread may still read it when its server is closed.
        self._release = weakref.finalize(self, handles.close)
        self._release.atexit = False
        os.set_blocking(reading, False)
        connection.setblocking(False)
        self._channel, self._output = Channel(connection), Output()
        self._unsent = b""
        self._status: int | None = None
        request = Fork(role=role, environment=environment or {}, sandbox=sandbox).model_dump_json()
        # If the server has gone, the lifeline closes unanswered, and `receive` says so.
        with their_connection, their_lifeline, contextlib.suppress(OSError):
            theirs = [their_lifeline.fileno(), their_connection.fileno(), writing, *descriptors]
            socket.send_fds(requests, [request.encode()], theirs)
        os.close(writing)

    def send(self, message: Message) -> None:
        """Never blocks: `receive` sends what is left, within its time limit."""
        self._unsent += pack(message)
        self._flush()

    def receive(self, kind: type[M], timeout_s: float | None) -> M:
        """Raises TimeoutError, Ended, or ValueError for a malformed message."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        connection, poll = self._channel.connection, select.poll()
        poll.register(self._lifeline, select.POLLIN)
        poll.register(self._printed, select.POLLIN)
        while (message := self._channel.take(kind)) is None:
            poll.register(connection, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            left_s = None if deadline is None else deadline - time.monotonic()
            ready = dict(poll.poll(None if left_s is None else max(0, left_s) * 1000))
            if self._printed.fileno() in ready and not self._drain():
                poll.unregister(self._printed)
            self._flush()
            if ready.get(connection.fileno(), 0) & ~select.POLLOUT:
                try:
                    self._channel.read()
                except EOFError:
                    raise self._ended() from None
            elif self._lifeline.fileno() in ready:
                raise self._ended()
            if left_s is not None and left_s <= 0:
                if (message := self._channel.take(kind)) is None:
                    raise TimeoutError
                break
        return message

    def take_output(self) -> str:
        """What it has printed since the last time."""
        self._drain()
        return self._output.take()

    def last_words(self) -> str:
        return last_error(self.take_output())

    def has_ended(self) -> bool:
        if self._printed.closed:
            return True
        poll = select.poll()  # select takes no descriptor over 1023, which a server can reach
        poll.register(self._lifeline, select.POLLIN)
        return bool(poll.poll(0))

    def kill(self) -> None:
        """Kill the child and all that it started, without waiting."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Kill the child, and wait until it has let go of its device."""
        if not self._printed.closed:
            self.kill()
            self._wait(EXIT_WAIT_S)
            self._drain()
            self._release()

    def _ended(self) -> Exception:
        self._wait(_LAST_WORDS_S)
        self.close()
        if self._status is None:
            return Lost(STOPPED)
        return Ended(self._status)

    def _wait(self, timeout_s: float) -> None:
        if self._status is None:
            self._lifeline.settimeout(timeout_s)
            with contextlib.suppress(OSError, ValueError):
                self._status = int(self._lifeline.recv(16))

    def _flush(self) -> None:
        if self._unsent:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                self._unsent = self._unsent[self._channel.connection.send(self._unsent) :]

    def _drain(self) -> bool:
        """Read what the pipe holds now; False once it has no writer."""
        data = b"" if self._printed.closed else self._printed.read(READ_BYTES)
        self._output.add(data or b"")
        return data != b""
