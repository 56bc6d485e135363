"""Buffers one definition's traced calls, and appends them to a dataset shared with others."""

import uuid
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelgauge.dataset.layout import workloads_file
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, RandomInput, Trace, Workload
from kernelgauge.formats.reading import parse
from kernelgauge.runtime.config import TracingConfig
from kernelgauge.runtime.policies import (
    BySizeAndScalars,
    Quota,
    WorkloadEntry,
    dump_policy,
    filter_policy,
)
from kernelgauge.runtime.sizes_and_scalars import scalars_of, var_axes_of
from kernelgauge.runtime.tracing.folder import add_counts, tracers_lock

_MOST_UNCOUNTED = 4096
"""Counts that wait for a workload of their size, which a custom policy may never keep."""


@dataclass
class _Stored:
    first_uuid: str
    count: int = 0


@dataclass
class _Unwritten:
    entry: WorkloadEntry
    trace: Trace | None = None
    """Once its blob is on the disk."""


class WorkloadWriter:
    """`write` and `drop` need the tracer's lock for writing; all else, that for recording."""

    def __init__(
        self, root: Path, definition: Definition, config: TracingConfig, known: Sequence[Trace]
    ) -> None:
        self._definition = definition
        self.policy = filter_policy(config.filter_policy, config.filter_policy_kwargs)
        self._dump_policy = dump_policy(config.input_dump_policy, config.input_dump_policy_kwargs)
        self._counts = Counter[tuple[str, Hashable]]()
        self._is_shared = isinstance(self.policy, Quota) and self.policy.across_processes
        self._bucket = (self.policy if self._is_shared else BySizeAndScalars()).bucket
        """Calls of one bucket count as calls of its first workload."""
        self._dataset, self._root = TraceSet(root, {definition.name: definition}), root
        self._stored: dict[Hashable, _Stored] = {}
        self._elsewhere = {trace.workload.uuid: trace.workload for trace in known}
        self._offset = 0
        self._unwritten: list[_Unwritten] = []
        self._uncounted = Counter[tuple[str, Hashable]]()
        self._is_due = False
        self.draws: dict[frozenset[tuple[str, int]], dict[str, RandomInput]] = {}
        """By size: how to draw the inputs that are not stored, if not as usual."""

    def count(
        self, caller: str, axes: dict[str, int], scalars: dict[str, Any], calls: int = 1
    ) -> bool:
        """Count calls. Returns whether the filter may keep one, so that its tensors are needed."""
        self._counts[caller, self._bucket(axes, scalars)] += calls
        return not isinstance(self.policy, Quota) or self.policy.admits(axes, scalars)

    def to_dump(self, inputs: dict[str, Any]) -> dict[str, Any]:
        names = list(self._dump_policy.dump(dict(inputs)))
        if unknown := [name for name in names if name not in inputs]:
            raise InputError(f"input_dump_policy: {unknown[0]!r} is none of {', '.join(inputs)}")
        return {name: inputs[name] for name in names}

    def take(self, everything: bool) -> None:
        """A custom policy may yet replace a call that it holds, so only `everything` drains it."""
        counts, self._counts = self._counts, Counter()
        self._uncounted.update(counts)
        if everything or isinstance(self.policy, Quota):
            self._unwritten += map(_Unwritten, self.policy.drain())
        self._is_due |= bool(counts or self._unwritten)

    def write(self) -> int:
        """Returns how many workloads were new. After an OSError, the next call tries again."""
        if not self._is_due:
            return 0
        try:
            with tracers_lock(self._root):
                count = self._write_workloads()
            self._write_counts()
        except Exception as error:
            if not isinstance(error, OSError):  # it would only happen again
                self.drop()
            raise
        finally:
            self._uncounted = Counter(dict(self._uncounted.most_common(_MOST_UNCOUNTED)))
        self._is_due = False
        return count

    def drop(self) -> None:
        self._unwritten.clear()

    def _write_workloads(self) -> int:
        self._read_new_lines()
        traces, added = [], Counter[Hashable]()
        for pending in self._unwritten:
            bucket = self._bucket(pending.entry.axes, pending.entry.inputs_to_dump)
            before = self._stored[bucket].count if bucket in self._stored else 0
            if not self._is_shared or before + added[bucket] < self.policy.k:
                added[bucket] += 1
                pending.trace = pending.trace or self._trace_of(pending.entry)
                traces.append(pending.trace)
        self._dataset.add_workload_traces(traces)
        self.drop()
        self._dataset.workloads.clear()
        self._read_new_lines()
        return len(traces)

    def _write_counts(self) -> None:
        matched = {key: n for key, n in self._uncounted.items() if key[1] in self._stored}
        if matched:
            by_uuid = {(who, self._stored[at].first_uuid): n for (who, at), n in matched.items()}
            add_counts(self._root, self._definition, by_uuid)
            self._uncounted -= Counter(matched)

    def _read_new_lines(self) -> None:
        """Note the workloads that any process has appended since the last time."""
        path = self._root / workloads_file(self._definition)
        if path.exists():
            with path.open("rb") as file:
                file.seek(self._offset)
                while (line := file.readline()).endswith(b"\n"):
                    self._offset += len(line)
                    try:
                        trace = parse(Trace, line, str(path))
                    except InputError:  # blank, or reported when the dataset was opened
                        continue
                    if trace.definition == self._definition.name:
                        self._note(trace.workload)
        for workload in list(self._elsewhere.values()):
            self._note(workload)

    def _note(self, workload: Workload) -> None:
        self._elsewhere.pop(workload.uuid, None)
        sizes = var_axes_of(self._definition, workload)
        bucket = self._bucket(sizes, scalars_of(self._definition, workload))
        self._stored.setdefault(bucket, _Stored(workload.uuid)).count += 1

    def _trace_of(self, entry: WorkloadEntry) -> Trace:
        name, new_uuid = self._definition.name, str(uuid.uuid4())
        inputs: dict[str, Any] = {key: {"type": "random"} for key in self._definition.inputs}
        inputs |= self.draws.get(frozenset(entry.axes.items()), {})
        tensors = {key: v for key, v in entry.inputs_to_dump.items() if torch.is_tensor(v)}
        path = tensors and self._dataset.add_workload_blob_tensor(name, new_uuid, tensors)
        for key, value in entry.inputs_to_dump.items():
            stored = {"type": "safetensors", "path": path, "tensor_key": key}
            inputs[key] = stored if key in tensors else {"type": "scalar", "value": value}
        workload = Workload(uuid=new_uuid, axes=entry.axes, inputs=inputs)
        return Trace(definition=name, workload=workload)
