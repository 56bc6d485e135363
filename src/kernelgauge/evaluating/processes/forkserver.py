"""The fork server: has imported torch, and has run no tensor operation and not touched CUDA."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import psutil
import torch

from kernelgauge.backends import KINDS, backend_class
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating import candidate, deriving, judge
from kernelgauge.evaluating.messages import Devices, FindDevices, Fork
from kernelgauge.evaluating.precompiling import compiler
from kernelgauge.evaluating.processes import own_folder, state
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.preloading import preload
from kernelgauge.evaluating.sandbox import entering
from kernelgauge.timing.driver import cuda

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def _census(channel: Channel, descriptors: list[int]) -> None:
    names, devices = channel.receive(FindDevices).names, Devices()
    for name in names or KINDS:
        try:
            devices.visible |= backend_class(name.partition(":")[0]).find(name)
        except UnavailableError as error:
            if names:
                devices.problem = devices.problem or str(error)
        if devices.visible and not names:
            break
    other = "ROCm" if torch.version.hip else "XPU" if getattr(torch.version, "xpu", None) else None
    if other and not names:
        devices.problem = (
            f"this torch is for {other}, and only NVIDIA GPUs can be used; choose the device cpu"
        )
    channel.send(devices)


_ROLES: dict[str, Callable[[Channel, list[int]], None]] = {
    "census": _census,
    "compiler": compiler.serve,
    "preparer": compiler.prepare_headers,
    "deriver": deriving.serve,
    "judge": judge.serve,
    "candidate": candidate.serve,
    "reusable candidate": functools.partial(candidate.serve, may_be_reused=True),
}
_WITH_OWN_FOLDER = ("compiler", "candidate", "reusable candidate")
_MOST_BUILDS = 2048
_USUAL_IMPORTS = (
    "kernelgauge.building.unpickling",
    "triton",
    "torch.utils.cpp_extension",
    "torch.utils.hipify.hipify_python",  # by every `load_inline`
    "torch._dynamo",  # by operators on the meta device, with sympy
)


def serve(descriptor: int) -> NoReturn:
    """Fork on request until SIGTERM, or until standard input ends with the coordinator."""
    if torch.version.cuda:
        with contextlib.suppress(UnavailableError):  # the judge reports it
            cuda()
    for kind in KINDS:
        backend_class(kind)
    preload("kernelgauge.building.unpickling")
    gc.freeze()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the thread that started it may block some
    server = _Server(socket.socket(fileno=descriptor))
    try:
        server.run()
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        server.kill_all()
        os._exit(0)


def import_usual(descriptor: int) -> None:
    """What evaluations often import, so that its bytecode is kept."""
    for package in _USUAL_IMPORTS:
        preload(package)


class _Server:
    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._lifelines: dict[int, socket.socket] = {}
        self._doomed: set[int] = set()
        self._statuses: dict[int, int] = {}
        """Of those that have ended, while others of their group have not."""
        self._folders: dict[int, TemporaryDirectory[str]] = {}
        self._builds: dict[str, TemporaryDirectory[str]] = {}
        self._signals, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda number, frame: None)
        # What a candidate leaves behind becomes our child, however it detached itself.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def run(self) -> None:
        while True:
            watched = {
                line: pid for pid, line in self._lifelines.items() if pid not in self._doomed
            }
            sources: list[Any] = [sys.stdin, self._signals, self._requests, *watched]
            ready = select.select(sources, [], [])[0]
            signals = self._signals.recv(256) if self._signals in ready else b""
            if sys.stdin in ready or signal.SIGTERM in signals:
                return
            for line in watched.keys() & ready:
                self._doomed.add(watched[line])
                _kill(watched[line])
            if self._requests in ready:
                data, descriptors, _, _ = socket.recv_fds(self._requests, 1 << 16, 8)
                if not data:
                    return
                self._answer(json.loads(data), descriptors)
            if signal.SIGCHLD in signals:
                self._reap()

    def kill_all(self) -> None:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                _kill(process.pid)
            os.wait()
        for folder in (*self._folders.values(), *self._builds.values()):
            folder.cleanup()

    def _answer(self, request: dict[str, Any], descriptors: list[int]) -> None:
        if "preload" in request:
            preload(request["preload"])
            state.note_new_modules()  # while the judges start, and not when one waits for a child
            gc.freeze()
            return
        order, (lifeline, *theirs) = Fork.model_validate(request), descriptors
        if order.role == "reusable candidate" and state.note_new_modules():
            gc.freeze()
        folder = builds = None
        with contextlib.suppress(OSError):  # the child says so
            builds = self._builds_of(order.sandbox.solution_hash) if order.sandbox else None
            folder = _temporary_folder() if order.role in _WITH_OWN_FOLDER else None
        pid = os.fork()
        if pid == 0:
            os.close(lifeline)
            self._become(order, theirs, folder.name if folder else None, builds)
        if folder:
            self._folders[pid] = folder
        self._lifelines[pid] = socket.socket(fileno=lifeline)
        for descriptor in theirs:
            os.close(descriptor)

    def _builds_of(self, solution_hash: str) -> Path:
        """What its compilers leave for its candidates. The folder used longest ago goes first."""
        folder = self._builds.pop(solution_hash, None) or _temporary_folder()
        self._builds[solution_hash] = folder
        if len(self._builds) > _MOST_BUILDS:
            self._builds.pop(next(iter(self._builds))).cleanup()
        return Path(folder.name)

    def _become(
        self, order: Fork, descriptors: list[int], folder: str | None, builds: Path | None
    ) -> NoReturn:
        status = 1
        try:
            os.setsid()
            _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
            _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # its helpers stay its own while it lives
            signal.set_wakeup_fd(-1)
            # A KeyboardInterrupt would look like the solution's own exception.
            for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_DFL)
            for inherited in (
                self._requests,
                self._signals,
                self._waker,
                *self._lifelines.values(),
            ):
                inherited.close()
            connection, output, *others = descriptors
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            faulthandler.enable()
            os.environ.update(order.environment)
            if folder and builds and order.sandbox:
                is_compiler, given = order.role == "compiler", [connection, *others]
                entering.enter(order.sandbox, Path(folder), builds, is_compiler, given)
            elif folder:
                own_folder.enter(folder)
                own_folder.share_inductor_headers()
            elif order.role in _WITH_OWN_FOLDER:
                raise OSError("no temporary folder can be made; free space, or set TMPDIR")
            torch.set_grad_enabled(False)
            with contextlib.suppress(EOFError, ConnectionError):
                _ROLES[order.role](Channel(socket.socket(fileno=connection)), others)
            status = 0
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
        finally:
            os._exit(status)

    def _reap(self) -> None:
        ended: dict[int, int] = {}
        with contextlib.suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                ended[waited[0]] = waited[1]
        # Pausing a child sends SIGCHLD too. Scanning /proc then would overlap the judge's timing.
        if not (ended or self._statuses):
            return
        for pid in ended.keys() & self._lifelines.keys():
            self._doomed.add(pid)
            self._statuses[pid] = os.waitstatus_to_exitcode(ended[pid])
        # A warden ends before the confined process has let go of the device, so its group counts.
        for pid in [pid for pid in self._statuses if not _kill_group(pid)]:
            self._doomed.discard(pid)
            if folder := self._folders.pop(pid, None):
                folder.cleanup()
            with self._lifelines.pop(pid) as line, contextlib.suppress(OSError):
                line.send(b"%d" % self._statuses.pop(pid))
        for orphan in psutil.Process().children():
            if orphan.pid not in self._lifelines:
                _kill(orphan.pid)


def _temporary_folder() -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix="kg-", ignore_cleanup_errors=True)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _kill_group(leader: int) -> bool:
    """Returns whether it had a member."""
    try:
        os.killpg(leader, signal.SIGKILL)
    except ProcessLookupError:
        return False
    return True
