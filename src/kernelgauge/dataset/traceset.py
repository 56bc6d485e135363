"""TraceSet: a dataset in memory, under FlashInfer-Bench's names."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from kernelgauge.dataset import scores
from kernelgauge.dataset.blobs import locate, write_blob
from kernelgauge.dataset.layout import path_part, place_of
from kernelgauge.dataset.loading import open_dataset, require_records
from kernelgauge.dataset.scores import SpeedupMetrics, TraceSetSummary
from kernelgauge.dataset.writing import append, writing
from kernelgauge.errors import InputError
from kernelgauge.formats import Definition, Solution, Trace
from kernelgauge.formats.definition import definition_hash
from kernelgauge.formats.solution import solution_hash

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)
_PROBLEMS_SHOWN = 20


@dataclass
class TraceSet:
    """All four mappings are keyed by definition name. With no `root`, nothing is written."""

    root: Path | None = None
    definitions: dict[str, Definition] = field(default_factory=dict)
    solutions: dict[str, list[Solution]] = field(default_factory=dict)
    workloads: dict[str, list[Trace]] = field(default_factory=dict)
    traces: dict[str, list[Trace]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list, compare=False)
    """The files and lines that did not load, each with its remedy."""

    def __post_init__(self) -> None:
        self.root = None if self.root is None else Path(self.root)
        names: set[str] = set()
        for solutions in self.solutions.values():
            for solution in solutions:
                if solution.name in names:
                    raise InputError(f'two solutions are named "{solution.name}"; rename one')
                names.add(solution.name)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | None = None) -> "TraceSet":
        """Open a dataset, by default $FIB_DATASET_PATH. An empty folder is a new one."""
        named = Path(path) if path else default_root()
        root, contents = open_dataset(named)
        require_records(named, contents)
        for problem in contents.problems[:_PROBLEMS_SHOWN]:
            _log.warning("%s", problem)
        if (more := len(contents.problems) - _PROBLEMS_SHOWN) > 0:
            _log.warning('%s: has %d more problems; "kernelgauge validate" lists them', root, more)
        return cls(root=root, **vars(contents))

    @property
    def definitions_path(self) -> Path:
        return self._root() / "definitions"

    @property
    def solutions_path(self) -> Path:
        return self._root() / "solutions"

    @property
    def workloads_path(self) -> Path:
        return self._root() / "workloads"

    @property
    def traces_path(self) -> Path:
        return self._root() / "traces"

    @property
    def blob_path(self) -> Path:
        return self._root() / "blob"

    @property
    def blob_workloads_path(self) -> Path:
        return self.blob_path / "workloads"

    def to_dict(self) -> dict[str, Any]:
        parts = {"definitions": self.definitions, "solutions": self.solutions}
        everything = {**parts, "workload": self.workloads, "traces": self.traces}
        return dict(to_jsonable_python(everything))

    def backup_traces(self) -> None:
        """Move `traces/` aside to `traces_bak_<time>/`, and leave it empty."""
        with writing(self._root(), Path(f"traces_bak_{datetime.now():%Y%m%d_%H%M%S}")) as backup:
            self.traces_path.mkdir(exist_ok=True)
            self.traces_path.rename(backup)
            self.traces_path.mkdir()

    def add_workload_blob_tensor(
        self, def_name: str, workload_uuid: str, tensors: Mapping[str, "torch.Tensor"]
    ) -> str:
        """Store a workload's recorded inputs. Returns the path for its SafetensorsInputs."""
        from safetensors.torch import save

        data = save({name: tensor.contiguous().cpu() for name, tensor in tensors.items()})
        return write_blob(self._root(), self.definitions[def_name], workload_uuid, data)

    def get_workload_blob_tensor(self, path_str: str) -> dict[str, "torch.Tensor"]:
        from safetensors.torch import load_file

        path = locate(self._root(), path_str)
        if not path.is_file():
            raise InputError(f"{path}: is no file; download the dataset's blobs or fix the path")
        return load_file(path)

    def get_solution(self, name: str) -> Solution | None:
        return next((s for group in self.solutions.values() for s in group if s.name == name), None)

    def add_traces(self, traces: Iterable[Trace]) -> None:
        """Add results here and, under the dataset's lock, on the disk."""
        placed = []
        for trace in traces:
            place = self._place(trace)
            solutions = self.solutions.get(trace.definition, ())
            author = next((s.author for s in solutions if s.name == trace.solution), None)
            if author is None:
                raise InputError(
                    f'"{trace.definition}" has no solution {trace.solution!r}; add it first, '
                    "or use add_workload_traces for a workload"
                )
            placed.append((Path("traces", path_part(author), place), trace))
        self._add(self.traces, placed)

    def add_workload_traces(self, traces: Iterable[Trace]) -> None:
        placed = [("workloads" / self._place(trace), trace) for trace in traces]
        if not all(trace.is_workload_trace() for _, trace in placed):
            raise InputError("a trace with a solution or an evaluation is a result; use add_traces")
        self._add(self.workloads, placed)

    def filter_traces(
        self, def_name: str, atol: float | None = None, rtol: float | None = None
    ) -> list[Trace]:
        """The passing results whose largest errors are within the limits given, if any."""
        return [
            trace
            for trace in self._current(def_name)
            if trace.is_successful()
            and trace.evaluation
            and (errors := trace.evaluation.correctness)
            and (atol is None or errors.max_absolute_error <= atol)
            and (rtol is None or errors.max_relative_error <= rtol)
        ]

    def get_best_trace(
        self,
        def_name: str,
        axes: dict[str, int] | None = None,
        max_abs_error: float | None = None,
        max_rel_error: float | None = None,
    ) -> Trace | None:
        """The passing result with the highest speedup, among workloads with these axes."""
        passing = self.filter_traces(def_name, max_abs_error, max_rel_error)
        fitting = [
            trace for trace in passing if (axes or {}).items() <= trace.workload.axes.items()
        ]
        return max(fitting, key=_merit, default=None)

    def get_solution_score(
        self, solution_name: str, baseline_author: str = "baseline"
    ) -> SpeedupMetrics | None:
        solution = self.get_solution(solution_name)
        return self._scores([solution] if solution else [], baseline_author).get(solution_name)

    def get_author_score(
        self,
        author: str,
        baseline_author: str = "baseline",
        op_type: str | None = None,
        definition_name: str | None = None,
    ) -> SpeedupMetrics | None:
        return self._author_score(author, baseline_author, self._scope(op_type, definition_name))

    def rank_authors(
        self,
        baseline_author: str = "baseline",
        op_type: str | None = None,
        definition_name: str | None = None,
    ) -> list[tuple[str, SpeedupMetrics]]:
        return self._ranking(baseline_author, self._scope(op_type, definition_name))

    def summary(
        self,
        baseline_author: str = "baseline",
        op_type: str | None = None,
        definition_name: str | None = None,
    ) -> TraceSetSummary:
        """Counts of results, and the authors ranked on the definitions that have a baseline."""
        results = [trace for traces in self.traces.values() for trace in traces]
        passed = sum(trace.is_successful() for trace in results)
        scope = [
            name
            for name in self._scope(op_type, definition_name)
            if scores.solutions_by(self.solutions.get(name, ()), baseline_author)
        ]
        return TraceSetSummary(
            total=len(results),
            passed=passed,
            failed=len(results) - passed,
            rankings=self._ranking(baseline_author, scope),
        )

    def _root(self) -> Path:
        if self.root is None:
            raise InputError("this TraceSet has no folder; give it a root")
        return self.root

    def _current(self, name: str) -> list[Trace]:
        """A definition's results, less those for a source that has been edited since."""
        hashes = {own.name: solution_hash(own) for own in self.solutions.get(name, ())}
        own_hash = definition_hash(self.definitions[name]) if name in self.definitions else None

        def is_current(trace: Trace) -> bool:
            record = trace.evaluation.kernelgauge if trace.evaluation else None
            return record is None or (
                own_hash in (None, record.definition_hash)
                and hashes.get(trace.solution or "") in (None, record.solution_hash)
            )

        return [trace for trace in self.traces.get(name, ()) if is_current(trace)]

    def _place(self, trace: Trace) -> Path:
        if trace.definition not in self.definitions:
            raise InputError(f'the dataset has no definition "{trace.definition}"; add it first')
        return Path(f"{place_of(self.definitions[trace.definition])}.jsonl")

    def _add(self, shelf: dict[str, list[Trace]], placed: list[tuple[Path, Trace]]) -> None:
        by_file: dict[Path, list[Trace]] = {}
        for place, trace in placed:
            by_file.setdefault(place, []).append(trace)
        for place, traces in by_file.items():
            if self.root is not None:
                append(self.root, place, traces)
            for trace in traces:
                shelf.setdefault(trace.definition, []).append(trace)

    def _scope(self, op_type: str | None, definition_name: str | None) -> list[str]:
        if definition_name is None:
            return [name for name, d in self.definitions.items() if op_type in (None, d.op_type)]
        if op_type is not None:
            raise InputError("got both op_type and definition_name; give one of them")
        return [self.definitions[definition_name].name]

    def _scores(self, chosen: list[Solution], baseline_author: str) -> dict[str, SpeedupMetrics]:
        """The scores, by name, of those among one definition's solutions that have one."""
        if not chosen:
            return {}
        name = chosen[0].definition
        baseline = scores.baseline_among(self.solutions[name], baseline_author)
        names = [solution.name for solution in chosen]
        return scores.solution_scores(names, baseline.name, self._current(name))

    def _author_score(
        self, author: str, baseline_author: str, scope: list[str]
    ) -> SpeedupMetrics | None:
        own = {n: [s for s in self.solutions.get(n, ()) if s.author == author] for n in scope}
        return scores.author_score({n: self._scores(own[n], baseline_author) for n in scope})

    def _ranking(self, baseline_author: str, scope: list[str]) -> list[tuple[str, SpeedupMetrics]]:
        authors = {solution.author for name in scope for solution in self.solutions.get(name, ())}
        ranking = [
            (author, score)
            for author in authors
            if (score := self._author_score(author, baseline_author, scope))
        ]
        return sorted(ranking, key=lambda entry: (-entry[1].avg_speedup, entry[0]))


def default_root() -> Path:
    named = os.environ.get("FIB_DATASET_PATH")
    root = Path(named or "~/.cache/flashinfer_bench/dataset").expanduser()
    root.mkdir(parents=True, exist_ok=True)
    return root


def _merit(trace: Trace) -> tuple[float, float]:
    """Speedup, then latency: without a timed reference every speedup is zero."""
    performance = trace.evaluation.performance if trace.evaluation else None
    return (performance.speedup_factor, -performance.latency_ms) if performance else (0.0, 0.0)
