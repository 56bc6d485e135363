"""`run --stress`: a second run on variants of the workloads, which no verdict depends on."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from rich.console import RenderableType

from kernelgauge.cli.console import Follower
from kernelgauge.dataset.layout import place_of
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import append
from kernelgauge.evaluating.config import BenchmarkConfig
from kernelgauge.evaluating.coordinator import Coordinator
from kernelgauge.evaluating.plan import Skip
from kernelgauge.evaluating.stress import stressed
from kernelgauge.formats import Trace
from kernelgauge.report.plain_text import plain

_SHOWN = 6


def stress(
    runs: Sequence[tuple[TraceSet, list[Trace]]], config: BenchmarkConfig, as_json: bool, save: bool
) -> None:
    """`runs` has each dataset with the results that decide which solutions are tried."""
    follower = Follower(as_json, prints_traces=False)
    untimed = config.model_copy(update={"profile_baseline": False})
    with follower.showing(_render), closing(Coordinator(untimed)) as coordinator:
        for dataset, results in runs:
            variants, done = (
                stressed(dataset, results, config.timeout_seconds),
                len(follower.results),
            )
            coordinator.run(variants, follower.finished, follower.planned)
            for name, definition in variants.definitions.items():
                new = [
                    r
                    for r in follower.results[done:]
                    if isinstance(r, Trace) and r.definition == name
                ]
                if save and new and dataset.root:
                    append(dataset.root, Path(f"stress/{place_of(definition)}.jsonl"), new)


def _render(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    yield plain("\nUnder stress; the verdicts above stand", "bold")
    by_solution: dict[str | None, list[Trace | Skip]] = {}
    for result in results:
        by_solution.setdefault(result.solution, []).append(result)
    for name, own in by_solution.items():
        traces = [result for result in own if isinstance(result, Trace)]
        failed = [trace for trace in traces if not trace.is_successful()]
        words = f"  {name}: right on {len(traces) - len(failed)} of {len(traces)} variants"
        if skipped := [result for result in own if isinstance(result, Skip)]:
            example = f"{skipped[0].workload.uuid}: {skipped[0].reason}"
            words += f"; {len(skipped)} not judged, such as {example}"
        yield plain(words, "yellow" if failed else "")
        for trace in failed[:_SHOWN]:
            reason = trace.evaluation.log.partition("\n")[0] if trace.evaluation else ""
            yield plain(f"    {trace.workload.uuid}: {reason}")
        if len(failed) > _SHOWN:
            yield plain(f"    and {len(failed) - _SHOWN} more", "dim")
