"""What one hardware's results say about each of a definition's solutions."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from kernelgauge.dataset.blobs import locate
from kernelgauge.dataset.imported_code import ImportedCode, provenance_of
from kernelgauge.dataset.standings import clears
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats import (
    Definition,
    Evaluation,
    Record,
    SafetensorsInput,
    ScalarInput,
    Solution,
    Trace,
    Workload,
)
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.provenance import MOST_ENTRIES, Provenance
from kernelgauge.formats.solution import solution_hash
from kernelgauge.formats.workload import SizeRange
from kernelgauge.runtime.sizes_and_scalars import CallKey, call_key, label


def _with_scalars(root: Path | None, definition: Definition, workload: Workload) -> Workload:
    """FlashInfer-Bench's tracing puts scalars into blobs. Without its blob, no warm-up runs."""
    for name, spec in definition.inputs.items():
        if spec.shape is None and isinstance(source := workload.inputs.get(name), SafetensorsInput):
            with (
                contextlib.suppress(SafetensorError, OSError, RuntimeError),
                safe_open(locate(root, source.path), framework="pt") as file,
            ):
                scalar = ScalarInput(value=file.get_tensor(source.tensor_key).item())
                workload = workload.model_copy(update={"inputs": workload.inputs | {name: scalar}})
    return workload


def workloads_of(dataset: TraceSet, definition: Definition) -> list[Workload]:
    traces = dataset.workloads.get(definition.name, ())
    return [_with_scalars(dataset.root, definition, trace.workload) for trace in traces]


def constants_of(evaluation: Evaluation) -> tuple[str, ...]:
    return evaluation.kernelgauge.settings.constants if evaluation.kernelgauge else ()


def joint_provenance(passes: Iterable[Evaluation]) -> Provenance | None:
    """All that these passes imported and launched. None if none of them recorded that."""
    known = [found for result in passes if (found := provenance_of(result.kernelgauge))]
    imports = dict.fromkeys(file for each in known for file in each.imports)
    configs = dict.fromkeys(config for each in known for config in each.configs)
    joint = Provenance(imports=(*imports,)[:MOST_ENTRIES], configs=(*configs,)[:MOST_ENTRIES])
    return joint if known else None


class RangePasses(NamedTuple):
    range: SizeRange
    passes: dict[CallKey, Evaluation]


class Evidence:
    """Results count by content. Those without a hash count by name, unless an edit is known."""

    def __init__(self, dataset: TraceSet, definition: Definition, hardware: str) -> None:
        self.definition, self.hardware = definition, hardware
        self.definition_hash = definition_hash(definition)
        self.solutions = dataset.solutions.get(definition.name, [])
        self.hashes = {solution.name: solution_hash(solution) for solution in self.solutions}
        self.workloads: dict[CallKey, Workload] = {}
        """One workload for each size and set of scalars that has a result."""
        self.has_gpu_times = False
        self._edited: set[str] = set()
        self._passed: set[str] = set()
        self._passes: dict[tuple[str, CallKey], dict[str, Evaluation]] = {}
        self._failures: dict[str, list[tuple[Workload, Evaluation]]] = {}
        self._changed_imports: dict[str, str] = {}
        self._ranges: dict[str, dict[str, RangePasses]] = {}
        results = list(self._current(dataset.traces.get(definition.name, [])))
        self.code = ImportedCode((name, provenance_of(e.kernelgauge)) for name, _, e in results)
        for name, stored, evaluation in results:
            workload = _with_scalars(dataset.root, definition, stored)
            key = call_key(definition, workload)
            self.workloads[key] = workload
            record = evaluation.kernelgauge
            self.has_gpu_times |= record is None or "cuda" in evaluation.environment.libs
            if change := self.code.change(name, provenance_of(record)):
                self._changed_imports[name] = change
                continue
            if not evaluation.performance or (record and record.limit and record.limit.implausible):
                self._failures.setdefault(name, []).append((workload, evaluation))
            elif record and name in self._failures:
                self._failures[name] = [
                    (where, failure)
                    for where, failure in self._failures[name]
                    if (where.uuid, call_key(definition, where)) != (workload.uuid, key)
                    or not (failure.kernelgauge and _is_cleared(failure.kernelgauge, record))
                ]
            if evaluation.performance:
                self._passed.add(name)
                self._passes.setdefault((name, key), {})[workload.uuid] = evaluation
                if record and (checked := workload.range):
                    ranges = self._ranges.setdefault(name, {})
                    found = ranges.setdefault(checked.name, RangePasses(checked, {}))
                    found.passes[key] = evaluation

    def _current(self, traces: list[Trace]) -> Iterator[tuple[str, Workload, Evaluation]]:
        """This hardware's results for today's sources, with the hashed and the latest last."""
        names: dict[str, list[str]] = {}
        for name, content_hash in self.hashes.items():
            names.setdefault(content_hash, []).append(name)
        results = [(t.solution or "", t.workload, t.evaluation) for t in traces if t.evaluation]
        for name, _, evaluation in results:
            record, now = evaluation.kernelgauge, (self.hashes.get(name), self.definition_hash)
            if record and (record.solution_hash, record.definition_hash) != now:
                self._edited.add(name)
        results.sort(key=lambda result: (bool(result[2].kernelgauge), result[2].timestamp))
        for name, workload, evaluation in results:
            record = evaluation.kernelgauge
            if evaluation.environment.hardware != self.hardware:
                continue
            if record is None and name in self.hashes and name not in self._edited:
                yield name, workload, evaluation
            elif record and record.definition_hash == self.definition_hash:
                yield from ((n, workload, evaluation) for n in names.get(record.solution_hash, ()))

    def passes(self, solution: Solution, key: CallKey) -> dict[str, Evaluation]:
        """The latest pass on each workload with this key, by uuid."""
        return self._passes.get((solution.name, key), {})

    def ranges(self, solution: Solution, workload: Workload) -> Iterator[RangePasses]:
        """Those around this workload, with its scalars, of which the solution has passed a part."""
        scalars = call_key(self.definition, workload)[1]
        for _, found in sorted(self._ranges.get(solution.name, {}).items()):
            if found.range.holds(workload.axes) and next(iter(found.passes))[1] == scalars:
                yield found

    def outdated(self) -> dict[str, str]:
        """The solutions that have no result with the code that they import now, and why."""
        current = self._passed | self._failures.keys()
        return {name: why for name, why in self._changed_imports.items() if name not in current}

    def absence(self, solution: Solution) -> str:
        if change := self.outdated().get(solution.name):
            return change
        if solution.name in self._edited - self._passed:
            return "has no result since it or the definition was edited"
        return "has no result for this size"

    def failure(self, solution: Solution, constants: tuple[str, ...] = ()) -> str | None:
        """A failure with fewer `constants` does not count: such calls never reach the kernel."""
        for workload, evaluation in self._failures.get(solution.name, ()):
            where = label(self.definition, workload)
            if evaluation.performance:
                return f"was timed below what the memory allows, at {where}"
            if set(constants) <= set(constants_of(evaluation)):
                record = evaluation.kernelgauge
                how = " on hard inputs" if record and record.phase == "hard inputs" else ""
                return f"failed at {where}{how} ({evaluation.status.value})"
        return None


def _is_cleared(rejected: Record, passed: Record) -> bool:
    return rejected.workload_hash == passed.workload_hash and clears(passed, rejected)
