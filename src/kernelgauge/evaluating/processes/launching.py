"""Starts the fork server. This module is quick to import, so that can begin before all else."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.processes.variables import for_solutions

EXIT_WAIT_S = 30
_FAMILY = "KERNELGAUGE_FORK_SERVER"
_SERVER = "kernelgauge.evaluating.processes.forkserver"
_started_ahead: list["ForkServer"] = []


def launch(
    module: str, function: str, channel: socket.socket, family: str = "", **options: Any
) -> "subprocess.Popen[bytes]":
    """Call `function(descriptor)` in a new Python, and close this end of the channel.

    Multiprocessing's launcher would import the caller's main module again. Collecting garbage
    would add a quarter to the time of torch's import.
    """
    code = (
        "import gc, sys; fd, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; gc.disable(); "
        "from kernelgauge.building.bytecode import keep_bytecode; keep_bytecode(); "
        f"from {module} import {function}; gc.freeze(); gc.enable(); {function}(int(fd))"
    )
    with channel:
        return subprocess.Popen(
            [sys.executable, "-u", "-c", code, str(channel.fileno()), *map(str, sys.path)],
            stdout=subprocess.DEVNULL,
            pass_fds=[channel.fileno()],
            env=for_solutions() | {_FAMILY: family},
            **options,
        )


class ForkServer:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise UnavailableError("evaluating needs Linux; use a Linux machine, or WSL")
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._family = secrets.token_hex(8)
        self._process = launch(
            _SERVER,
            "serve",
            theirs,
            self._family,
            stdin=subprocess.PIPE,  # never written to: its end tells the server of ours
            start_new_session=True,
        )
        self._closing, self._preloaded = threading.Lock(), set[str]()

    def preload(self, package: str) -> None:
        """Import a package once, for all children to come."""
        if package not in self._preloaded:
            self._preloaded.add(package)
            with contextlib.suppress(OSError):  # its children tell that it has gone
                self.requests.send(json.dumps({"preload": package}).encode())

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        """Returns when the server and all that it started are gone."""
        with self._closing:
            self._process.terminate()
            try:
                self._process.wait(EXIT_WAIT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
            if self._process.returncode and self._family:
                _kill_family(self._family)
            self._family = ""
            if self._process.stdin:
                self._process.stdin.close()
            self.requests.close()


def _kill_family(family: str) -> None:
    """A server that was killed has left its children's children to the system."""
    import psutil  # few commands come this far

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(_FAMILY) == family:
                process.kill()


@contextlib.contextmanager
def keeping_usual_bytecode() -> Iterator[None]:
    """In the background. Leaving waits for it."""
    ours, theirs = socket.socketpair()
    with ours, launch(_SERVER, "import_usual", theirs, stdin=subprocess.DEVNULL):
        yield


def fork_server() -> ForkServer:
    """The one that was started ahead, or else a new one."""
    return _started_ahead.pop() if _started_ahead else ForkServer()


@contextlib.contextmanager
def starting_ahead() -> Iterator[None]:
    """Have torch imported while a command imports its own modules and reads its files."""
    with contextlib.suppress(UnavailableError):  # `fork_server` raises it again
        _started_ahead.append(ForkServer())
    try:
        yield
    finally:
        while _started_ahead:
            _started_ahead.pop().close()
