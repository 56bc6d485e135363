"""Finds the tensors of KernelBench problems, which takes running them, and remembers the answer."""

import contextlib
import json
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelgauge.building import cache
from kernelgauge.errors import InputError, UnavailableError
from kernelgauge.evaluating.messages import Derive, Derived
from kernelgauge.evaluating.processes.channel import Channel
from kernelgauge.evaluating.processes.launching import launch
from kernelgauge.formats import Definition
from kernelgauge.formats.base import digest
from kernelgauge.formats.definition import conventions, definition_hash
from kernelgauge.formats.record import VERSION

_LEAST_LIMIT_S = 120  # the first answer waits for torch's import


def sized(definitions: Iterable[Definition], limit_s: float) -> dict[str, Definition | InputError]:
    """Each definition with its tensors, or why they can't be found. Others come back as given."""
    found: dict[str, Definition | InputError] = {}
    with contextlib.ExitStack() as running:
        channel = None
        for definition in definitions:
            if not conventions(definition).has_models or definition.inputs:
                found[definition.name] = definition
                continue
            try:
                found[definition.name] = _remembered(definition) or _remember(
                    definition, channel := channel or running.enter_context(_sizer(limit_s))
                )
            except InputError as error:
                found[definition.name] = InputError(f"reference: {error}; fix the problem's file")
            except (EOFError, TimeoutError, ConnectionError) as error:
                words = "took too long" if isinstance(error, TimeoutError) else "ended its process"
                found[definition.name] = InputError(f"reference: {words}; fix the problem's file")
                running.close()
                channel = None
    return found


def _key(definition: Definition) -> str:
    """With the results' version, since version 1 kept no strides."""
    return digest([definition_hash(definition), VERSION])[:32]


def _remembered(definition: Definition) -> Definition | None:
    path = cache.cache_root() / "sizes" / _key(definition) / "tensors.json"
    try:
        return Definition.model_validate(definition.model_dump() | json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None


def _remember(definition: Definition, channel: Channel) -> Definition:
    files = definition.reference_files
    channel.send(Derive(name=definition.name, source=definition.reference, files=files))
    answer = channel.receive(Derived)
    if not answer.definitions:
        raise InputError(answer.problem)
    text = answer.definitions[0].model_dump_json(include={"axes", "inputs", "outputs"})

    def write(folder: Path) -> None:
        (folder / "tensors.json").write_text(text, encoding="utf-8")

    with contextlib.suppress(UnavailableError):  # a read-only cache only costs time
        cache.entry("sizes", _key(definition), write, is_fresh=lambda folder: False)
    return Definition.model_validate(definition.model_dump() | json.loads(text))


@contextlib.contextmanager
def _sizer(limit_s: float) -> Iterator[Channel]:
    ours, theirs = socket.socketpair()
    with ours:
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = launch("kernelgauge.evaluating.deriving", "serve_sizes", theirs, **quiet)
        ours.settimeout(max(limit_s, _LEAST_LIMIT_S))
        try:
            yield Channel(ours)
        finally:
            process.kill()
            process.wait()
