"""Times a call that has been made, by making it again on its restored state.

The test has its result already, and must not notice: a repeat is stopped before a side effect, and
its output is dropped. Afterwards everything is put back as that first call left it.
"""

import atexit
import ctypes
import functools
import io
import logging
import numbers
import os
import signal
import sys
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from kernelgauge.pytest_plugin.behavior import FirstCall, observe, sameness
from kernelgauge.pytest_plugin.cells import Cell, global_generators
from kernelgauge.pytest_plugin.objects import is_a, is_atom
from kernelgauge.pytest_plugin.patching import unpatched
from kernelgauge.pytest_plugin.records import Timing
from kernelgauge.pytest_plugin.snapshots import Nonlocals, Snapshot
from kernelgauge.pytest_plugin.speed import Round, best_round
from kernelgauge.timing.frameworks import finish, gpu_of
from kernelgauge.timing.measuring import Method
from kernelgauge.timing.sampling import Call, Gating

REMEMBERED = "a repeat returns the remembered result"
_TIMEOUT_S, _TIMEOUT_FACTOR = 5, 20

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_EFFECTS = {
    event: effect
    for effect, events in {
        "changes files": "os.remove os.rename os.mkdir os.rmdir os.link os.symlink os.truncate "
        "os.chmod os.chown os.utime sqlite3.connect",
        "changes the working folder": "os.chdir",
        "changes the environment": "os.putenv os.unsetenv",
        "starts or signals a process": "subprocess.Popen os.system os.exec os.fork os.forkpty "
        "os.posix_spawn os.spawn os.kill os.killpg",
        "uses the network": "socket.connect socket.bind socket.sendto socket.sendmsg",
        "reads input": "builtins.input",
    }.items()
    for event in events.split()
}
_UNAUDITED = (
    (threading.Thread, "start", "starts a thread"),
    (atexit, "register", "leaves work for the exit"),
    *((os, name, "uses a file descriptor") for name in ("read", "write", "close")),
)
_guarded: set[int] = set()
_sparing_mocks: set[int] = set()
_C_LIBRARY = ctypes.CDLL(None)


class Unrepeatable(Exception):
    """Its text says why."""


def repeat(made: FirstCall, seconds: float, method: Method, baseline: Timing | None) -> Round:
    """`seconds` is how long the first call took."""
    nonlocals, changed = _restorable_state(made)

    def reset() -> None:
        for cell in (*changed, *made.drawn_from):
            cell.restore()
        refuse_effects()

    call = Call(made.again, Gating(), reset=reset, after=lambda _: allow_effects())
    tensors = [thing for thing in made.before.seen.values() if is_a(thing, "torch", "Tensor")]
    generators = Snapshot(dict(global_generators()))
    kept = [*made.after.cells, *made.returned.cells, *nonlocals.cells, *generators.cells]
    with (
        put_back(kept + nonlocals.statistics),
        muted(),
        no_backward_through(tensors),
        _failing_as_unrepeatable(),
        unpatched(),
        _spare_cupy_generators() as cupy_generators,
    ):
        is_remembered = _try_once(made, seconds, reset, nonlocals, cupy_generators)
        found = best_round(call, gpu_of(made.before.seen.values()), method, baseline)
    if is_remembered and found.measurement.device is None:
        raise Unrepeatable(REMEMBERED)
    return found


def _restorable_state(made: FirstCall) -> tuple[Nonlocals, list[Cell]]:
    """What the function reaches without its arguments, and what it changed in them."""
    if issubclass(type(made.result), Iterator | Awaitable):
        raise Unrepeatable("its result does the work later, untimed")
    if made.before.obstacle:
        raise Unrepeatable(made.before.obstacle)
    nonlocals = Nonlocals(made.function, made.target.package, made.after)
    if nonlocals.obstacle:
        raise Unrepeatable(nonlocals.obstacle)
    changed = made.before.changed_cells(made.after)
    if lasting := next((cell for cell in changed if not cell.can_be_restored()), None):
        raise Unrepeatable(f"it changes more of {lasting.name} than its values")
    if made.after.obstacle:
        raise Unrepeatable(made.after.obstacle)
    return nonlocals, changed


@contextmanager
def _failing_as_unrepeatable() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Unrepeatable(f"it {refusal}") from None
    except (Unrepeatable, KeyboardInterrupt):
        raise
    except BaseException as error:  # noqa: BLE001  # the user's code may skip or exit too
        raise Unrepeatable(f"a repeat raised {type(error).__name__}: {error}") from None
    finally:
        allow_effects()


def _try_once(
    made: FirstCall,
    seconds: float,
    reset: Callable[[], None],
    nonlocals: Snapshot,
    cupy_generators: Mapping[int, Any],
) -> bool:
    """Check that a repeat does what the call did. Returns whether it only looked that up."""
    with probing(_TIMEOUT_S + _TIMEOUT_FACTOR * seconds):
        reset()
        result = made.again()
    finish(result)
    if lasting := next((cell for cell in nonlocals.cells if cell.has_changed()), None):
        raise Unrepeatable(f"each call changes {lasting.name}")
    after = Snapshot(made.arguments, like=made.after)
    again = observe(made.before, after, Snapshot({"result": result}, like=made.returned), None)
    first = made.observed
    verdict, reason = sameness(first.behavior, first.load, again, None)
    if verdict == "changed" and not cupy_generators:
        first.behavior.erratic = True
        raise Unrepeatable(f"a repeat does something else ({reason})")
    return result is made.result and _is_remembered(result, made.after, nonlocals)


def _is_remembered(result: Any, arguments: Snapshot, nonlocals: Snapshot) -> bool:
    """For an object that two calls returned. It may also be a constant, or an argument."""
    if issubclass(type(result), numbers.Number):
        is_shared = isinstance(result, int) and abs(result) <= 256  # Python keeps one of each
        held = (part for cell in nonlocals.cells for part in cell.saved)
        return not is_shared and any(part is result for part in held)
    parts = result if type(result) is tuple else [result]
    return not all(map(is_atom, parts)) and id(result) not in arguments.seen


@contextmanager
def put_back(cells: list[Cell]) -> Iterator[None]:
    try:
        yield
    finally:
        finish()
        for cell in cells:
            if cell.can_be_restored() and cell.has_changed():
                cell.restore()
        finish()


@contextmanager
def _spare_cupy_generators() -> Iterator[Mapping[int, Any]]:
    """CuPy can't rewind its generators, so repeats get others. Yields those that they made."""
    module: Any = sys.modules.get("cupy.random._generator")
    if module is None:
        yield {}
        return
    kept, module._random_states = module._random_states, {}
    try:
        yield module._random_states
    finally:
        module._random_states = kept


class Refused(BaseException):
    """Stops a repeat before a side effect. Not an Exception, which the function might catch."""


def refuse_effects() -> None:
    """Refuse this thread's side effects until `allow_effects`."""
    _install()
    _guarded.add(threading.get_ident())


def allow_effects() -> None:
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


def _refusing(function: Callable[..., Any], effect: str, threads: set[int]) -> Callable[..., Any]:
    def refuse_or_call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads:
            raise Refused(effect)
        return function(*args, **kwargs)

    return refuse_or_call


@contextmanager
def probing(seconds: float) -> Iterator[None]:
    """For a first repeat: refuse side effects that have no audit event, and time out a hang."""

    def give_up(*_: object) -> None:
        raise Refused("waits for something that the first call used up")

    with ExitStack() as stack:
        for holder, name, effect in _UNAUDITED:
            stack.callback(setattr, holder, name, plain := getattr(holder, name))
            setattr(holder, name, _refusing(plain, effect, _guarded))
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGALRM) is not None:
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, give_up))
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, seconds)
        stack.callback(allow_effects)
        yield


@contextmanager
def sparing_mocks() -> Iterator[None]:
    """Refuse this thread's calls to mocks, wherever they were put: a test may count them."""
    if (kind := getattr(sys.modules.get("unittest.mock"), "CallableMixin", None)) is not None:
        _intercept_mocks(kind)
    _sparing_mocks.add(thread := threading.get_ident())
    try:
        yield
    finally:
        _sparing_mocks.discard(thread)


@functools.cache
def _intercept_mocks(kind: Any) -> None:
    kind._increment_mock_call = _refusing(kind._increment_mock_call, "calls a mock", _sparing_mocks)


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
