"""Benchmark: evaluating a dataset, under FlashInfer-Bench's names."""

import logging

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Trace

_log = logging.getLogger(__name__)


class Benchmark:
    """Evaluates a dataset's solutions. Its processes stay warm between runs, until `close`."""

    def __init__(self, trace_set: TraceSet, config: BenchmarkConfig | None = None) -> None:
        self._trace_set, self._coordinator = trace_set, Coordinator(config or BenchmarkConfig())

    def get_trace_set(self) -> TraceSet:
        return self._trace_set

    def run_all(self, dump_traces: bool = True, resume: bool = False) -> TraceSet:
        """Return the dataset with only this run's results. Each is stored as it finishes."""
        dataset, traces = self._trace_set, dict[str, list[Trace]]()

        def finished(result: Trace | Skip) -> None:
            if isinstance(result, Trace):
                traces.setdefault(result.definition, []).append(result)
            else:
                subject = f"{result.solution} on workload {result.workload.uuid}"
                _log.warning("skipped %s: %s", subject, result.reason)

        self._coordinator.run(dataset, finished, save=dump_traces, resume=resume)
        return TraceSet(
            dataset.root,
            dataset.definitions.copy(),
            dataset.solutions.copy(),
            dataset.workloads.copy(),
            traces,
        )

    def close(self) -> None:
        """End all of its processes. A later run starts new ones."""
        self._coordinator.close()

    def __enter__(self) -> "Benchmark":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
