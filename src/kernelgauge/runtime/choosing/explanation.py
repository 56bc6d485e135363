"""What `kernelgauge explain` prints: the choices, and the time that they would have saved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.formats.measurement import format_time
from kernelgauge.formats.workload import is_of_a_range
from kernelgauge.report.output import plain
from kernelgauge.runtime.choosing.decisions import Decision
from kernelgauge.runtime.choosing.evidence import workloads_of
from kernelgauge.runtime.choosing.range_summary import range_lines, title_of
from kernelgauge.runtime.choosing.rows import MODES, Mode, Pick, Row, modes_on
from kernelgauge.runtime.sizes_and_scalars import call_key, label
from kernelgauge.runtime.tracing.folder import read_counts

_VERSION = 1


def calls_seen(dataset: TraceSet, rows: Sequence[Row]) -> list[int]:
    """How many traced calls each row would have decided."""
    keys = [
        (row.definition, row.caller, call_key(dataset.definitions[row.definition], row.workload))
        for row in rows
    ]
    callers, seen = {key[:2] for key in keys}, Counter[Any]()
    assert dataset.root is not None, "counts are kept in a folder"
    for name in {row.definition for row in rows}:
        definition = dataset.definitions[name]
        workloads = {each.uuid: each for each in workloads_of(dataset, definition)}
        for (caller, uuid), count in read_counts(dataset.root, definition).items():
            if uuid in workloads:
                row_caller = caller if (name, caller) in callers else None
                seen[name, row_caller, call_key(definition, workloads[uuid])] += count
    return [seen[key] for key in keys]


def _saved_ms(pick: Pick | None, calls: int) -> float:
    return calls * (pick.replaced_ms - pick.time_ms) if pick else 0.0


def as_data(decision: Decision, calls: int) -> dict[str, Any]:
    return {
        "version": _VERSION,
        **decision.row.model_dump(mode="json"),
        "measured_on": decision.measured_on,
        "by_name": decision.by_name,
        "without_hard_inputs": sorted(decision.without_hard_inputs),
        "untested": decision.untested,
        "reasons": decision.reasons,
        "calls": calls,
        "saved_ms": {mode: _saved_ms(decision.row.pick(mode), calls) for mode in MODES},
    }


def render(
    dataset: TraceSet, decisions: Sequence[Decision], calls: Sequence[int]
) -> Iterator[Text]:
    pairs = list(zip(decisions, calls, strict=True))
    for title, group in groupby(pairs, key=lambda pair: title_of(pair[0].row)):
        yield plain(title, "bold")
        listed = [*group]
        definition = dataset.definitions[listed[0][0].row.definition]
        own = {call_key(definition, each) for each in workloads_of(dataset, definition)}
        for decision, count in listed:
            workload = decision.row.workload
            if not is_of_a_range(workload) or call_key(definition, workload) in own:
                yield from _lines(decision, label(definition, workload), count)
        yield from range_lines(definition, [decision for decision, _ in listed])
        yield Text()
    if any(decision.without_hard_inputs for decision in decisions):
        yield plain(
            '"kernelgauge run --resume" redoes what had the weaker test; without --resume, '
            "FlashInfer-Bench's results too"
        )
    for hardware in sorted({decision.row.hardware for decision in decisions}):
        yield _total(hardware, [(d.row, count) for d, count in pairs if d.row.hardware == hardware])


def _lines(decision: Decision, size: str, calls: int) -> Iterator[Text]:
    row = decision.row
    notes = [f"{calls} traced calls"] if calls else []
    if decision.by_name:
        notes.append("results count by name")
    if decision.measured_on != row.hardware:
        notes.append(f"measured on {decision.measured_on}")
    yield plain(f"  {size} ({'; '.join(notes)})" if notes else f"  {size}")
    for mode in modes_on(decision.has_gpu_times):
        if pick := row.pick(mode):
            times = f"{format_time(pick.time_ms)} against {format_time(pick.replaced_ms)}"
            words = [pick.solution, times, f"{pick.replaced_ms / pick.time_ms:.2f}x"]
            if calls:
                words.append(f"saves {format_time(_saved_ms(pick, calls))}")
            if pick.constants:
                words.append(f"keeps {', '.join(pick.constants)} constant")
            yield plain(f"    {mode}: {', '.join(words)}", "green")
        else:
            yield plain(f"    {mode}: falls back" + ("" if decision.reasons else "; no candidates"))
        yield from (plain(f"      {words}", "dim") for words in _reasons(decision, mode))
    for name in sorted(decision.without_hard_inputs):
        yield plain(f"    {name} had the weaker test, without hard inputs", "yellow")
    for name, gaps in sorted(decision.untested.items()):
        yield from (plain(f"    not tested for {name}: {words}", "yellow") for words in gaps)


def _reasons(decision: Decision, mode: Mode) -> Iterator[str]:
    """A line for each reason, with all the solutions that have it."""
    by_reason: dict[str, list[str]] = {}
    for name, reasons in sorted(decision.reasons.items()):
        if mode in reasons:
            by_reason.setdefault(reasons[mode], []).append(name)
    for reason, names in by_reason.items():
        yield f"{'each of ' if len(names) > 1 else ''}{', '.join(names)} {reason}"


def _total(hardware: str, counted: Sequence[tuple[Row, int]]) -> Text:
    words = f"{sum(bool(row.eager) for row, _ in counted)} of {len(counted)} sizes get a kernel"
    if any(count for _, count in counted):
        total_ms = sum(_saved_ms(row.eager, count) for row, count in counted)
        words += f", which would have saved about {format_time(total_ms)} in the traced calls"
    return plain(f"{hardware}: in eager code, {words}", "bold")
