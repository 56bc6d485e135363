"""The choices in words, with the time that they would have saved in the traced calls."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.text import Text

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats.measurement import format_time
from kernelgauge.report.plain_text import plain
from kernelgauge.runtime.choosing import Decision
from kernelgauge.runtime.counts import read_counts
from kernelgauge.runtime.evidence import case_of, label, workloads_of
from kernelgauge.runtime.table import MODES, Pick, Row, read_lock

VERSION = 1


def calls_seen(dataset: TraceSet, rows: Sequence[Row]) -> list[int]:
    """How many traced calls each row would have decided."""
    keys = [
        (row.definition, row.caller, case_of(dataset.definitions[row.definition], row.workload))
        for row in rows
    ]
    callers, seen = {key[:2] for key in keys}, Counter[Any]()
    assert dataset.root is not None, "counts are kept in a folder"
    for name in {row.definition for row in rows}:
        definition = dataset.definitions[name]
        workloads = {own.uuid: own for own in workloads_of(dataset, definition)}
        for (caller, uuid), count in read_counts(dataset.root, definition).items():
            if uuid in workloads:
                own = caller if (name, caller) in callers else None
                seen[name, own, case_of(definition, workloads[uuid])] += count
    return [seen[key] for key in keys]


def agrees_with(lock: Path, rows: Sequence[Row]) -> bool:
    """Whether the lock picks the same sources for these rows, whatever the times."""

    def picks(own: Sequence[Row]) -> set[tuple[object, ...]]:
        return {
            (row.definition, row.hardware, row.caller, str(row.workload.axes), *hashes)
            for row in own
            if any(hashes := [pick and pick.solution_hash for pick in (row.eager, row.graph)])
        }

    shown = {(row.definition, row.hardware) for row in rows}
    return picks(rows) == picks([r for r in read_lock(lock) if (r.definition, r.hardware) in shown])


def saved_ms(pick: Pick | None, calls: int) -> float:
    return calls * (pick.replaced_ms - pick.time_ms) if pick else 0.0


def as_data(decision: Decision, calls: int) -> dict[str, Any]:
    return {
        "version": VERSION,
        **decision.row.model_dump(mode="json"),
        "measured_on": decision.measured_on,
        "by_name": decision.by_name,
        "reasons": decision.reasons,
        "calls": calls,
        "saved_ms": {mode: saved_ms(decision.row.pick(mode), calls) for mode in MODES},
    }


def render(
    dataset: TraceSet, decisions: Sequence[Decision], calls: Sequence[int]
) -> Iterator[Text]:
    pairs = list(zip(decisions, calls, strict=True))
    for title, group in groupby(pairs, key=lambda pair: _title(pair[0].row)):
        yield plain(title, "bold")
        for decision, count in group:
            size = label(dataset.definitions[decision.row.definition], decision.row.workload)
            yield from _lines(decision, size, count)
        yield Text()
    for hardware in sorted({decision.row.hardware for decision in decisions}):
        yield _total(hardware, [(d.row, count) for d, count in pairs if d.row.hardware == hardware])


def _title(row: Row) -> str:
    caller = f" for calls through {row.caller}" if row.caller else ""
    return f"{row.definition} on {row.hardware}{caller}, against {row.replaces}"


def _lines(decision: Decision, size: str, calls: int) -> Iterator[Text]:
    row = decision.row
    notes = [f"{calls} traced calls"] * bool(calls) + ["results count by name"] * decision.by_name
    notes += [f"measured on {decision.measured_on}"] * (decision.measured_on != row.hardware)
    yield plain(f"  {size}" + f" ({'; '.join(notes)})" * bool(notes))
    for mode in MODES if decision.has_gpu_times else MODES[:1]:
        if pick := row.pick(mode):
            times = f"{format_time(pick.time_ms)} against {format_time(pick.replaced_ms)}"
            words = [pick.solution, times, f"{pick.replaced_ms / pick.time_ms:.2f}x"]
            words += [f"saves {format_time(saved_ms(pick, calls))}"] * bool(calls)
            words += [f"keeps {', '.join(pick.constants)} constant"] * bool(pick.constants)
            yield plain(f"    {mode}: {', '.join(words)}", "green")
        else:
            yield plain(f"    {mode}: falls back" + ("" if decision.reasons else "; no candidates"))
        for name, reasons in sorted(decision.reasons.items()):
            if mode in reasons:
                yield plain(f"      {name} {reasons[mode]}", "dim")


def _total(hardware: str, counted: Sequence[tuple[Row, int]]) -> Text:
    words = f"{sum(bool(row.eager) for row, _ in counted)} of {len(counted)} sizes get a kernel"
    if any(count for _, count in counted):
        total_ms = sum(saved_ms(row.eager, count) for row, count in counted)
        words += f", which would have saved about {format_time(total_ms)} in the traced calls"
    return plain(f"{hardware}: in eager code, {words}", "bold")
