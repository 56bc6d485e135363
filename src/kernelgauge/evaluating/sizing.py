"""Finds the tensors of KernelBench problems and GPU MODE's tasks, which takes running them, and
remembers the answer."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kernelgauge.building import cache
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.messages import Derive, Derived
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.launching import launch
from kernelgauge.formats import Definition, Workload
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import conventions, definition_hash
from kernelgauge.formats.record import VERSION

_LEAST_LIMIT_S = 120  # sizing may have to import torch, and run a GPU-sized model on the CPU
_LOCKS = 16

Deriver = Callable[[Derive, float], Derived]
"""Runs a reference on a worker's device, within a time limit."""


def sized(
    definitions: Iterable[Definition],
    limit_s: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> dict[str, Definition | InputError]:
    """Each definition with its tensors, or why they can't be found. Others come back as given.

    If that takes a process, `meanwhile` is called as it starts.
    """
    found: dict[str, Definition | InputError] = {}
    with contextlib.ExitStack() as running:
        ask = None
        for definition in definitions:
            if not conventions(definition).has_models or definition.inputs:
                found[definition.name] = definition
                continue
            if known := _remembered(definition):
                found[definition.name] = known
                continue
            if ask is None:
                ask = running.enter_context(_sizer(limit_s))
                meanwhile()
            try:
                found[definition.name] = ask(definition)
            except InputError as error:
                found[definition.name] = InputError(f"reference: {error}; fix the problem's file")
            except (EOFError, TimeoutError, ConnectionError) as error:
                words = "took too long" if isinstance(error, TimeoutError) else "ended its process"
                found[definition.name] = InputError(f"reference: {words}; fix the problem's file")
                running.close()
                ask = None
    return found


def size_ahead(definition: Definition, derive: Deriver, limit_s: float) -> None:
    """As `sized`, in a process that is forked from a warm one. Raises InputError."""
    if conventions(definition).has_models and not (definition.inputs or _remembered(definition)):
        order = _order_for(definition).model_copy(update={"is_model": True})
        try:
            _remember(definition, derive(order, max(limit_s, _LEAST_LIMIT_S)).definitions[0])
        except InputError as error:
            raise InputError(f"reference: {error}; fix the problem's file") from None


class SharedSizing:
    """`size_ahead` for many threads: those that wait for one problem share its answer or fault."""

    def __init__(self, derive: Deriver) -> None:
        self._derive, self._locks = derive, [threading.Lock() for _ in range(_LOCKS)]
        self._faults: dict[int, tuple[str, float, str]] = {}
        """By lock, the last problem that failed, when, and why."""

    def size(self, definition: Definition, limit_s: float) -> None:
        key, asked_s = definition_hash(definition), time.monotonic()
        with self._locks[slot := hash(key) % _LOCKS]:
            failed, failed_s, fault = self._faults.get(slot, ("", 0, ""))
            if failed == key and failed_s > asked_s:
                raise InputError(fault)
            try:
                size_ahead(definition, self._derive, limit_s)
            except InputError as error:
                self._faults[slot] = key, time.monotonic(), str(error)
                raise


def by_tensors(
    definition: Definition | InputError,
    workloads: Sequence[Workload],
    derive: Deriver | None,
    limit_s: float,
) -> list[tuple[Definition | InputError, Sequence[Workload]]]:
    """The workloads with the definition that has their tensors. Each of a task's has its own."""
    if isinstance(definition, InputError) or not conventions(definition).has_tasks:
        return [(definition, workloads)]
    found: dict[str, Definition | InputError | None] = {
        workload.uuid: _remembered(definition, workload) for workload in workloads
    }
    if new := [workload for workload in workloads if found[workload.uuid] is None]:
        assert derive is not None, "a task is planned by a coordinator"
        order = _order_for(definition).model_copy(update={"workloads": new})
        try:
            derived = derive(order, max(limit_s, _LEAST_LIMIT_S))
        except InputError as error:
            derived = Derived(faults={workload.uuid: str(error) for workload in new})
        sizes = iter(derived.definitions)
        for workload in new:
            fault = derived.faults.get(workload.uuid)
            found[workload.uuid] = (
                InputError(f"reference: {fault}; run the task on a GPU that it is for, or fix it")
                if fault
                else _remember(definition, next(sizes), workload)
            )
    return [(found[workload.uuid] or definition, [workload]) for workload in workloads]


def _order_for(definition: Definition) -> Derive:
    files = definition.reference_files
    return Derive(name=definition.name, source=definition.reference, files=files)


def _key(definition: Definition, workload: Workload | None) -> str:
    """With the results' version, since version 1 kept no strides."""
    return digest([definition_hash(definition), VERSION, *([workload.axes] if workload else [])])[
        :32
    ]


def _remembered(definition: Definition, workload: Workload | None = None) -> Definition | None:
    path = cache.cache_root() / "sizes" / _key(definition, workload) / "tensors.json"
    try:
        return _with_tensors(definition, json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None


def _remember(
    definition: Definition, found: Definition, workload: Workload | None = None
) -> Definition:
    keys = {"axes", "inputs", "outputs", "result", *(["arguments"] if workload else [])}
    text = found.model_dump_json(include=keys)

    def write(folder: Path) -> None:
        (folder / "tensors.json").write_text(text, encoding="utf-8")

    with contextlib.suppress(UnavailableError):  # a read-only cache only costs time
        cache.entry("sizes", _key(definition, workload), write, is_fresh=lambda folder: False)
    return _with_tensors(definition, json.loads(text))


def _with_tensors(definition: Definition, tensors: dict[str, Any]) -> Definition:
    fields = definition.model_dump()
    axes = fields["axes"] | tensors.get("axes", {})
    return Definition.model_validate(fields | tensors | {"axes": axes})


@contextlib.contextmanager
def _sizer(limit_s: float) -> Iterator[Callable[[Definition], Definition]]:
    ours, theirs = socket.socketpair()
    channel, limit_s = Channel(ours), max(limit_s, _LEAST_LIMIT_S)

    def receive(timeout_s: float) -> Derived:
        ours.settimeout(timeout_s)
        return channel.receive(Derived)

    def ask(definition: Definition) -> Definition:
        ours.settimeout(limit_s)
        channel.send(_order_for(definition))
        answer = TimeLimit(limit_s).wait(process.pid, receive)
        if not answer.definitions:
            raise InputError(answer.problem)
        return _remember(definition, answer.definitions[0])

    with ours:
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = launch("kernelgauge.evaluating.deriving", "serve_sizes", theirs, **quiet)
        try:
            yield ask
        finally:
            process.kill()
            process.wait()
