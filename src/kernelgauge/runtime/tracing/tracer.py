"""Records calls, and has them written in the background. It never changes or fails one."""

import atexit
import contextlib
import functools
import itertools
import multiprocessing.util
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelgauge.building.tracebacks import describe
from kernelgauge.dataset.loading import open_dataset
from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Definition, RandomInput
from kernelgauge.formats.expressions import value_of
from kernelgauge.runtime import routers
from kernelgauge.runtime.adapters.left_alone import LeftAlone
from kernelgauge.runtime.adapters.operators import Operator, caller_of, name_among
from kernelgauge.runtime.arguments import arg_specs_of, is_plain, normalized, read_call
from kernelgauge.runtime.capturing import uncompiled
from kernelgauge.runtime.capturing.capture import TAG, parameter_names
from kernelgauge.runtime.capturing.session import Calls, Target
from kernelgauge.runtime.capturing.targets import is_wrapped, normal_name
from kernelgauge.runtime.config import TracingConfig, TracingConfigRegistry, one_call_per_size
from kernelgauge.runtime.policies import WorkloadEntry, dump_policy
from kernelgauge.runtime.routers import Router
from kernelgauge.runtime.switch import MISS, Args, Route, switch, thread
from kernelgauge.runtime.tracing import captured, sigterm
from kernelgauge.runtime.tracing.folder import DIRECT_CALLER, make_folder, store_operator
from kernelgauge.runtime.tracing.workload_writer import WorkloadWriter
from kernelgauge.torch_internals import constant_when_compiled, is_capturing, is_transformed

_MOST_HELD_BYTES = 128 << 20
_ENTRY_BYTES = 4096  # besides its tensors, generously
_WRITE_EVERY_S = 1.0


class Tracer(Router):
    def __init__(
        self, root: Path, configs: TracingConfigRegistry, targets: Sequence[str] = ()
    ) -> None:
        root, self._contents = open_dataset(make_folder(root), results=False)
        super().__init__(self._contents.definitions)
        for problem in self._contents.problems:
            self.warn_once(problem, problem)
        self._root, self._configs = root, configs
        self.targets = [*map(normal_name, targets)]
        self.offer, self.on_fallback = self._on_target, self._on_fallback
        self._thread = threading.local()
        self._is_on = False
        self._reset_for_process()

    def _reset_for_process(self) -> None:
        """Also run after a fork, or the child would write the parent's buffered calls again."""
        self.calls = self.workloads = self._held_bytes = 0
        self._order = itertools.count()
        self._left_alone = Counter[LeftAlone]()
        self._writers: dict[str, WorkloadWriter] = {}
        self._captured: dict[str, Target] = {}
        self._recording, self._writing = threading.RLock(), threading.RLock()
        self._stopping: threading.Event | None = None

    def on_start(self) -> None:
        self._is_on = True
        sigterm.register(self.flush)

    def on_stop(self) -> None:
        self._is_on = False
        if self._stopping:
            self._stopping.set()
        self._stopping = None
        self.flush()
        sigterm.unregister(self.flush)

    def in_compiled_code(self) -> Callable[[Hashable, Args], Any]:
        return _in_compiled_code

    def wants_adapters(self, family: str) -> bool:
        return not self.targets

    def route_for(self, key: str | Operator) -> Route:
        if isinstance(key, LeftAlone):
            is_wanted = self._configs.get(key.name) is not None
            return functools.partial(self._count_left_alone, key) if is_wanted else lambda _: MISS
        subject = key[0] if isinstance(key, tuple) else key
        caller = caller_of(key) or DIRECT_CALLER
        with sigterm.uninterrupted(), self._warning_on_error(str(subject)), self._recording:
            name = name_among(self.definitions, key)
            if config := self._configs.get(name):
                if isinstance(key, tuple):
                    name = store_operator(self._root, self._contents, key)
                if name in self.definitions:  # else its fallback is captured
                    return functools.partial(self._route, name, caller, config)
        return lambda args: MISS

    def _count_left_alone(self, key: LeftAlone, args: Args) -> Any:
        self._left_alone[key] += 1
        return MISS

    def _on_target(self, target: str, original: Callable[..., Any], args: Args, kwargs: Any) -> Any:
        if switch.is_compiling():
            _warn_of_compiling()
        elif not thread.busy:
            self._capture(target, original, args, kwargs, is_named=False)
        return MISS

    def _on_fallback(self, resolver: Any, fallback: Any, args: Args, kwargs: Any) -> None:
        """A function that `apply` names gets a definition if the dataset has none of that name."""
        if switch.is_compiling() or thread.busy:
            return
        name = resolver if isinstance(resolver, str) else resolver(*args, **kwargs)
        if name in self.definitions or not self._configs.get(name):
            return
        given = {key: value for key, value in kwargs.items() if value is not None}
        following = [
            *itertools.takewhile(given.__contains__, parameter_names(fallback)[len(args) :])
        ]
        rest = {key: value for key, value in kwargs.items() if key not in following}
        args = normalized((*args, *map(given.get, following)))
        reason = fallback and self._capture(name, fallback, args, rest, is_named=True)
        if reason or not fallback:
            why = f"its fallback {reason}" if reason else "the call has no fallback to capture"
            words = f"the dataset has no such definition, and {why}; add one to definitions/"
            self.warn_once((name, "undefined"), f'"{name}" is not fully traced: {words}')

    def _capture(
        self, name: str, function: Callable[..., Any], args: Args, kwargs: Any, is_named: bool
    ) -> str | None:
        """Returns why the call can't be captured, if so."""
        with sigterm.uninterrupted(), self._warning_on_error(name), self._recording:
            if name not in self._captured:
                config = self._configs.get(name) or self._configs.get("*") or one_call_per_size()
                dump = dump_policy(config.input_dump_policy, config.input_dump_policy_kwargs)
                self._captured[name] = Target(name, dump.dump, is_named)
                sigterm.set_handler()
            self._start_writing()
            outcome = self._captured[name].observe(function, args, kwargs)
            return outcome if isinstance(outcome, str) else None
        return None

    def _record_captured(self, definition: Definition, axes: dict[str, int], calls: Calls) -> None:
        count, name = calls.take(), definition.name
        if config := self._configs.get(name):
            draws = {key: v for key, v in calls.values.items() if isinstance(v, RandomInput)}
            values = {key: v for key, v in calls.values.items() if key not in draws}
            scalars = {key: v for key, v in values.items() if not torch.is_tensor(v)}
            writer = self._writer(definition, config)
            writer.draws.setdefault(frozenset(axes.items()), draws)
            self.calls += count
            if writer.count(DIRECT_CALLER, axes, scalars, count):
                writer.policy.submit(WorkloadEntry(name, axes, values, next(self._order)))

    def summary(self) -> Iterator[str]:
        """What became of each target's calls, once they have been written."""
        for target in self._captured.values():
            yield from captured.summary(target)
        for name in (name for name in self.targets if name not in self._captured):
            unknown = "no module class, function or custom operator of this name was loaded"
            yield f"{name}: {'was not called' if is_wrapped(name) else unknown}"
        for key, count in sorted(self._left_alone.items()):
            yield f"{key.name}: {count} calls were left to {key.caller}: {key.reason}"
        if uncompiled.backends and self._captured:
            yield 'the program compiles, so time kernels with "kernelgauge run --baseline compile"'

    def _writer(self, definition: Definition, config: TracingConfig) -> WorkloadWriter:
        if (name := definition.name) not in self._writers:
            known = self._contents.workloads.get(name, ())
            self._writers[name] = WorkloadWriter(self._root, definition, config, known)
        return self._writers[name]

    def _route(self, name: str, caller: str, config: TracingConfig, args: Args) -> Any:
        with sigterm.uninterrupted(), self._warning_on_error(name):
            self._record(name, caller, config, normalized(args))
            if self._held_bytes > _MOST_HELD_BYTES:
                self.flush()
        return MISS

    @contextlib.contextmanager
    def _warning_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - a policy or a write failed; the model goes on
            words = str(error) if isinstance(error, KernelgaugeError) else describe(error)
            self.warn_once((name, type(error).__name__), f'"{name}" is not fully traced: {words}')
            error.__traceback__ = None  # from Python 3.12 a cycle, which holds the model's frames

    def _record(self, name: str, caller: str, config: TracingConfig, args: Args) -> None:
        if is_transformed() or any(getattr(value, "is_meta", False) for value in args):
            return
        if not all(map(is_plain, args)):
            raise InputError("an argument is neither a plain tensor nor a number")
        definition = self.definitions[name]
        call = read_call(definition, arg_specs_of(args))
        if isinstance(call, str):
            raise InputError(f"a call has {call} than its definition")
        inputs = dict(zip(definition.inputs, args, strict=False))
        if self._is_duplicate(name, caller, inputs):
            return
        scalars = {key: value for key, value in inputs.items() if not torch.is_tensor(value)}
        for constraint in definition.constraints if TAG in definition.tags else ():
            if not value_of(constraint, call.axes | scalars):
                raise InputError(f"its reference holds only where {constraint}; use another name")
        with self._recording:
            writer = self._writer(definition, config)
            self.calls += 1
            self._start_writing()
            if writer.count(caller, call.axes, scalars):
                sigterm.set_handler()  # the program may have replaced the handler since
                values = writer.to_dump(inputs) | scalars
                writer.policy.submit(self._entry(name, call.axes, values))

    def _is_duplicate(self, name: str, caller: str, inputs: dict[str, Any]) -> bool:
        """Whether an adapter got this call from the fallback of the `apply` just before it."""
        call = (name, [value.data_ptr() for value in inputs.values() if torch.is_tensor(value)])
        before = vars(self._thread).pop("direct_call", None)
        if caller == DIRECT_CALLER:
            self._thread.direct_call = call
        return caller != DIRECT_CALLER and call == before

    def _entry(self, name: str, axes: dict[str, int], values: dict[str, Any]) -> WorkloadEntry:
        tensors = {key: value for key, value in values.items() if torch.is_tensor(value)}
        if any(tensor.is_cuda for tensor in tensors.values()) and is_capturing():
            raise InputError("tensors have no values under graph capture; trace an eager run")
        form = torch.contiguous_format
        copies = {
            n: t.detach().to("cpu", copy=True, memory_format=form) for n, t in tensors.items()
        }
        entry = WorkloadEntry(name, axes, values | copies, next(self._order))
        size = _ENTRY_BYTES + sum(tensor.nbytes for tensor in copies.values())
        self._held_bytes += size
        weakref.finalize(entry, self._release, size, os.getpid()).atexit = False
        return entry

    def _release(self, size: int, process: int) -> None:
        self._held_bytes -= size if process == os.getpid() else 0

    def _start_writing(self) -> None:
        if self._stopping is None and self._is_on:
            self._stopping = threading.Event()
            threading.Thread(target=self._keep_writing, args=[self._stopping], daemon=True).start()
            # A child of multiprocessing ends without running `atexit`.
            multiprocessing.util.Finalize(None, sigterm.flush_all, exitpriority=100)

    def _keep_writing(self, stopping: threading.Event) -> None:
        while not stopping.wait(_WRITE_EVERY_S):
            self._write(everything=False)

    def flush(self) -> None:
        """Write all that has been kept so far."""
        with sigterm.uninterrupted():
            self._write(everything=True)

    def _write(self, everything: bool) -> None:
        with self._writing:
            # Only at the end is it known which captured definition is the most general.
            for name, target in list(self._captured.items()) if everything else ():
                with self._warning_on_error(name), self._recording:
                    captured.store(self._root, target, self._record_captured)
            for name, writer in list(self._writers.items()):
                with self._warning_on_error(name):
                    with self._recording:
                        writer.take(everything)
                    self.workloads += writer.write()
                if everything and self._held_bytes > _MOST_HELD_BYTES:  # the write failed again
                    writer.drop()


def _in_compiled_code(key: Hashable, args: Args) -> Any:
    _warn_of_compiling()
    return MISS


@constant_when_compiled
def _warn_of_compiling() -> None:
    if router := routers.active():
        remedy = "trace with TORCH_COMPILE_DISABLE=1"
        router.warn_once("compile", f"calls within torch.compile are not traced; {remedy}")


def _after_fork() -> None:
    for tracer in routers.started(Tracer):
        tracer._reset_for_process()


atexit.register(sigterm.flush_all)
os.register_at_fork(after_in_child=_after_fork)
