"""One definition's traced calls, on their way into a dataset that other processes write too."""

import uuid
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import place_of
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Trace, Workload
from kernelgauge.formats.reading import parse
from kernelgauge.runtime.config import TracingConfig
from kernelgauge.runtime.counts import add_counts
from kernelgauge.runtime.policies import Quota, WorkloadEntry
from kernelgauge.runtime.table import sizes_of

_MOST_UNMATCHED = 4096
"""Counts that wait for a workload of their size, which a custom policy may never keep."""


def tracers_lock(root: Path) -> FileLock:
    """Held from looking at what the dataset has until adding to it."""
    return FileLock(root / ".kernelgauge.tracing.lock")


@dataclass
class _Stored:
    first_uuid: str
    count: int = 0


class Ledger:
    """The model's threads use `policy`, `counts` and `take`; the writer, `write`."""

    def __init__(
        self, root: Path, definition: Definition, config: TracingConfig, known: Sequence[Trace]
    ) -> None:
        self.definition = definition
        self.policy = config.create_filter_policy()
        self.counts = Counter[tuple[str, Hashable]]()
        names = config.input_dump_policy
        self._dump = (
            (lambda _: names) if isinstance(names, list) else config.create_input_dump_policy().dump
        )
        self._is_shared = isinstance(self.policy, Quota) and self.policy.across_processes
        self._dataset, self._root = TraceSet(root, {definition.name: definition}), root
        self._stored: dict[Hashable, _Stored] = {}
        self._elsewhere = {trace.workload.uuid: trace.workload for trace in known}
        self._offset = 0
        self._unmatched = Counter[tuple[str, Hashable]]()

    def bucket(self, axes: Mapping[str, int]) -> Hashable:
        """Calls of one bucket count as calls of its first workload."""
        bucket: Hashable = self.policy.bucket(axes) if self._is_shared else frozenset(axes.items())
        return bucket

    def to_record(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors that the dump policy names, and every scalar."""
        names = self._dump(dict(inputs))
        for name in names:
            if name not in inputs:
                raise InputError(f"input_dump_policy: {name!r} is none of {', '.join(inputs)}")
        return {n: v for n, v in inputs.items() if n in names or not torch.is_tensor(v)}

    def take(self, everything: bool) -> tuple[list[WorkloadEntry], Counter[tuple[str, Hashable]]]:
        """A custom policy may change its mind about a call, so it is drained only when need be."""
        counts, self.counts = self.counts, Counter()
        entries = self.policy.drain() if everything or isinstance(self.policy, Quota) else []
        return list(entries), counts

    def write(self, entries: list[WorkloadEntry], counts: Counter[tuple[str, Hashable]]) -> int:
        """Returns how many workloads were new."""
        if not (entries or counts):
            return 0
        with tracers_lock(self._root):
            self._catch_up()
            traces, added = [], Counter[Hashable]()
            for entry in entries:
                bucket = self.bucket(entry.axes)
                before = self._stored[bucket].count if bucket in self._stored else 0
                if not self._is_shared or before + added[bucket] < self.policy.k:
                    added[bucket] += 1
                    traces.append(self._trace_of(entry))
            self._dataset.add_workload_traces(traces)
            self._dataset.workloads.clear()
            self._catch_up()
        self._write_counts(self._unmatched + counts)
        return len(traces)

    def _write_counts(self, counts: Counter[tuple[str, Hashable]]) -> None:
        matched = {
            (caller, self._stored[bucket].first_uuid): counts.pop((caller, bucket))
            for caller, bucket in list(counts)
            if bucket in self._stored
        }
        self._unmatched = Counter(dict(counts.most_common(_MOST_UNMATCHED)))
        if matched:
            add_counts(self._root, self.definition, matched)

    def _catch_up(self) -> None:
        """Note the workloads that any process has appended since the last time."""
        path = self._root / f"workloads/{place_of(self.definition)}.jsonl"
        if path.exists():
            with path.open("rb") as file:
                file.seek(self._offset)
                while (line := file.readline()).endswith(b"\n"):
                    self._offset += len(line)
                    try:
                        trace = parse(Trace, line, str(path))
                    except InputError:  # blank, or reported when the dataset was opened
                        continue
                    if trace.definition == self.definition.name:
                        self._note(trace.workload)
        for workload in list(self._elsewhere.values()):
            self._note(workload)

    def _note(self, workload: Workload) -> None:
        self._elsewhere.pop(workload.uuid, None)
        bucket = self.bucket(sizes_of(self.definition, workload))
        self._stored.setdefault(bucket, _Stored(workload.uuid)).count += 1

    def _trace_of(self, entry: WorkloadEntry) -> Trace:
        name, own_uuid = self.definition.name, str(uuid.uuid4())
        inputs: dict[str, Any] = {key: {"type": "random"} for key in self.definition.inputs}
        tensors = {key: v for key, v in entry.inputs_to_dump.items() if torch.is_tensor(v)}
        path = tensors and self._dataset.add_workload_blob_tensor(name, own_uuid, tensors)
        for key, value in entry.inputs_to_dump.items():
            stored = {"type": "safetensors", "path": path, "tensor_key": key}
            inputs[key] = stored if key in tensors else {"type": "scalar", "value": value}
        workload = Workload(uuid=own_uuid, axes=entry.axes, inputs=inputs)
        return Trace(definition=name, workload=workload)
