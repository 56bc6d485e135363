"""A run's results as text tables, one per definition."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Evaluation, Measurement, Record, Trace, Workload
from kernelgauge.formats.measurement import format_time
from kernelgauge.formats.workload import axes_label, case_label
from kernelgauge.report import figures
from kernelgauge.report.output import plain

_TIMES, _SPEEDUP = " {:>8}  {:>8}{:1}", " {:>13}"
_TITLES = {figures.COMPILED: "vs compile", figures.REFERENCE: "speedup"}
_REASONS_SHOWN = 2
_LOG_LINES = 20
_FAILURES_SHOWN = 6


def render(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    by_definition: dict[str, list[Trace | Skip]] = {}
    for result in results:
        by_definition.setdefault(result.definition, []).append(result)
    for name, group in by_definition.items():
        group.sort(key=lambda result: result.solution or "")
        traces = [result for result in group if isinstance(result, Trace)]
        yield _heading(name, traces)
        if traces:
            yield _table(traces)
        yield from _training(traces)
        yield from _notes(group)
        yield Text()
    yield _totals(results)


def render_line(result: Trace | Skip) -> Text:
    """One result, as soon as it is known."""
    subject = f"{result.solution} ({result.definition}, {label_of(result.workload)}): "
    if isinstance(result, Skip):
        return plain(f"{subject}skipped: {result.reason}", "yellow")
    assert result.evaluation is not None, "a run's traces all have one"
    evaluation, words = result.evaluation, result.evaluation.status.value
    record = evaluation.kernelgauge
    if performance := evaluation.performance:
        words += f", {format_time(performance.latency_ms)}"
        if record and record.limit and record.limit.implausible:
            words += ", implausible"
        else:
            words += figures.in_words(evaluation)
    elif record:
        words += f": {record.reason}"
    return plain(subject + words, "" if result.is_successful() else "red")


def render_one(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    """For one solution: its table, the kernels of each pass, and the log of its first failure."""
    *parts, totals = render(results)
    yield from parts
    traces = [result for result in results if isinstance(result, Trace)]
    for trace in traces:
        if (measurement := _measurement(trace)) and measurement.kernels:
            ownership = (record := _record(trace)) and record.ownership
            own = f": its own take {ownership}" if ownership else ""
            yield plain(f"kernels, {label_of(trace.workload)}{own}", "dim")
            yield from (plain(f"  {kernel}") for kernel in measurement.kernels)
    for trace in traces:
        if (record := _record(trace)) and record.peak_bytes is not None:
            peaks = figures.memory(record.peak_bytes, record.reference_peak_bytes)
            yield plain(f"peak memory, {label_of(trace.workload)}: {peaks}", "dim")
    if line := _hard_inputs(traces):
        yield plain(line, "dim")
    yield from (plain(line, "dim") for line in _builds(traces))
    yield from _first_log(traces)
    yield totals


def render_side_by_side(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    """For several solutions: a column each, with the fastest of each workload in bold."""
    rows: dict[tuple[str, str], dict[str, Trace | Skip]] = {}
    for result in results:
        rows.setdefault((result.definition, result.workload.uuid), {})[result.solution or ""] = (
            result
        )
    names = [*dict.fromkeys(result.solution or "" for result in results)]
    traces = [result for result in results if isinstance(result, Trace)]
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for title in ("workload", *names):
        table.add_column(plain(title), overflow="fold")
    definitions = [*dict.fromkeys(definition for definition, _ in rows)]
    for (definition, _), row in rows.items():
        workload = next(iter(row.values())).workload
        label = label_of(workload)
        if len(definitions) > 1 and not case_label(workload):
            label = f"{definition}, {label}"
        best = min(filter(None, map(_ranked_ms, row.values())), default=None)
        table.add_row(plain(label), *(_cell(row.get(name), best) for name in names))
    yield _heading(", ".join(definitions), traces)
    yield table
    yield from _training(traces)
    yield from _notes(results)
    for name in names:
        for log in _first_log([trace for trace in traces if trace.solution == name]):
            yield plain(f"log of {name}", "dim")
            yield log
    yield Text()
    yield _totals(results)


def _ranked_ms(result: Trace | Skip) -> float | None:
    evaluation = result.evaluation if isinstance(result, Trace) else None
    if not (evaluation and evaluation.performance) or is_implausible(evaluation):
        return None
    return evaluation.performance.latency_ms


def _cell(result: Trace | Skip | None, best_ms: float | None) -> Text:
    if not (isinstance(result, Trace) and result.evaluation):
        return plain("skipped" if result else "-", "yellow")
    evaluation, measurement = result.evaluation, _measurement(result)
    if not (performance := evaluation.performance):
        return plain(evaluation.status.value, "red")
    is_host_bound = measurement and measurement.device and measurement.limited_by == "host"
    call = figures.call_of(evaluation.kernelgauge)
    speedups = "  ".join(map(str, call.speedups.values())) if call else ""
    speedups = "implausible" if is_implausible(evaluation) else speedups or "-"
    words = f"{format_time(performance.latency_ms):>9}{'*' if is_host_bound else ' '} {speedups}"
    style = "bold" if best_ms and _ranked_ms(result) == best_ms else ""
    return Text.assemble(plain("PASSED", "green"), " ", plain(words, style))


def is_implausible(evaluation: Evaluation) -> bool:
    record = evaluation.kernelgauge
    return bool(record and record.limit and record.limit.implausible)


def _heading(name: str, traces: Sequence[Trace]) -> Text:
    hardware = {trace.evaluation.environment.hardware for trace in traces if trace.evaluation}
    return plain(f"{name} on {', '.join(sorted(hardware))}" if hardware else name, "bold")


def _first_log(traces: Sequence[Trace]) -> Iterator[Text]:
    failures = [
        trace.evaluation for trace in traces if trace.evaluation and not trace.is_successful()
    ]
    if failures and (log := failures[0].log.splitlines()[1:]):
        # A compiler's first words matter, and a traceback's last.
        is_compilers = failures[0].status == "COMPILE_ERROR" and not log[0].startswith("Traceback")
        yield plain("\n".join(log[:_LOG_LINES] if is_compilers else log[-_LOG_LINES:]), "dim")


def _builds(traces: Sequence[Trace]) -> list[str]:
    """Why a build took the slow way. The usual one needs no words."""
    records = [trace.evaluation.kernelgauge for trace in traces if trace.evaluation]
    builds = [
        b for record in records if record and record.provenance for b in record.provenance.builds
    ]
    return [*{f"ordinary build of {b.name}: {b.reason}": None for b in builds if b.reason}]


def _hard_inputs(traces: Sequence[Trace]) -> str | None:
    passes = (trace.evaluation for trace in traces if trace.is_successful())
    records = [each.kernelgauge for each in passes if each and each.kernelgauge]
    if not records:
        return None
    if not any(record.settings.hard_inputs for record in records):
        return "hard inputs: off"
    counts = [len(record.variants) for record in records]
    count = f"{min(counts)} to {max(counts)}" if min(counts) < max(counts) else f"{counts[0]}"
    return f"hard inputs: {count} judged" + (" in each pass" if len(records) > 1 else "")


def _table(traces: Sequence[Trace]) -> Table:
    """The verdict and the figures are one column: a rejection's long name has no figures."""
    table, rivals = _new_table(), _rivals(traces)
    titles = _TIMES.format("device", "host", "") + _speedup_titles(rivals)
    table.add_column(f"verdict{titles}  of limit", no_wrap=True)
    shares = {
        id(t): f"{r.ownership.share:.0%}" for t in traces if (r := _record(t)) and r.ownership
    }
    if shares:
        table.add_column("own", justify="right", no_wrap=True)
    for trace in traces:
        if trace.evaluation is None:
            continue
        verdict = plain(trace.evaluation.status.value, "green" if trace.is_successful() else "red")
        if call := figures.call_of(record := _record(trace)):
            verdict = Text.assemble(verdict, " ", _figures(call, rivals), "  ", _share(record))
        share = [shares[id(trace)]] if id(trace) in shares else []
        table.add_row(plain(trace.solution or ""), plain(label_of(trace.workload)), verdict, *share)
    return table


def _training(traces: Sequence[Trace]) -> Iterator[Table]:
    """The two passes of each training step, and the whole step's peak memory."""
    table, rivals = _new_table(), _rivals(traces)
    titles = _TIMES.format("device", "host", "") + _speedup_titles(rivals)
    table.add_column(f"training{titles}", no_wrap=True)
    table.add_column("peak memory")
    for trace in traces:
        if (record := _record(trace)) and record.backward:
            forward, backward = (
                plain(f"{name:8}{_figures(timed, rivals)}")
                for name, timed in figures.passes_of(record)
            )
            table.add_row(plain(trace.solution or ""), plain(label_of(trace.workload)), forward)
            table.add_row("", "", backward, figures.training_memory(record))
    if table.rows:
        yield table


def _new_table() -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for title in ("solution", "workload"):
        table.add_column(title, overflow="fold")
    return table


def _rivals(traces: Sequence[Trace]) -> list[str]:
    has_baseline = any(record and record.baseline for record in map(_record, traces))
    return [figures.COMPILED] * has_baseline + [figures.REFERENCE]


def _speedup_titles(rivals: Sequence[str]) -> str:
    return "".join(_SPEEDUP.format(_TITLES[rival]) for rival in rivals)


def _figures(timed: figures.Timed, rivals: Sequence[str]) -> str:
    measurement = timed.measurement
    device = format_time(measurement.latency_ms) if measurement.device else "-"
    mark = "*" if measurement.device and measurement.limited_by == "host" else ""
    speedups = (_SPEEDUP.format(str(timed.speedups.get(rival, "-"))) for rival in rivals)
    return _TIMES.format(device, format_time(measurement.host_ms), mark) + "".join(speedups)


def _share(record: Record | None) -> str:
    limit = record.limit if record else None
    if limit and limit.implausible:
        return "implausible"
    return f"{limit.share:4.0%} {limit.bound}" if limit and limit.share else "   -"


def _notes(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    """Rejections, skips, warnings and gaps in a test. What many workloads share is said once."""
    notes: dict[tuple[str, str, str], list[Workload]] = {}
    for result in results:
        for kind, words in _remarks(result):
            notes.setdefault((result.solution or "", kind, words), []).append(result.workload)
    totals = Counter((solution, kind) for solution, kind, _ in notes)
    shown: Counter[tuple[str, str]] = Counter()
    for (solution, kind, words), workloads in notes.items():
        shown[solution, kind] += 1
        where = label_of(workloads[0]) if len(workloads) == 1 else f"{len(workloads)} workloads"
        line = plain(f"{kind} {solution} ({where}): ", "red" if kind == "rejected" else "yellow")
        if shown[solution, kind] <= _REASONS_SHOWN or kind in ("skipped", "not tested"):
            yield Text.assemble("  ", line, plain(words))
        elif shown[solution, kind] == _REASONS_SHOWN + 1:
            more = totals[solution, kind] - _REASONS_SHOWN
            yield plain(f"  {kind} {solution}: {more} more; each is in its result", "dim")


def _remarks(result: Trace | Skip) -> list[tuple[str, str]]:
    if isinstance(result, Skip):
        return [("skipped", result.reason)]
    record = result.evaluation.kernelgauge if result.evaluation else None
    if record is None:
        return []
    if record.measurement is None:
        return [("rejected", record.reason or "")]
    warned = record.measurement.warnings
    of_reference = record.reference.warnings if record.reference else ()
    added = [f"in the reference's time, {text}" for text in of_reference if text not in warned]
    if record.limit and record.limit.implausible:
        added.append("its time is below what the memory allows, so it is never applied or ranked")
    elif record.limit and record.limit.note:
        added.append(f"the speed of light is unknown: {record.limit.note}")
    if record.baseline and record.baseline.note:
        added.append(f"torch.compile of the reference has no time: {record.baseline.note}")
    warnings = [("warning", warning) for warning in (*warned, *added)]
    return warnings + [("not tested", words) for words in record.untested]


def _totals(results: Sequence[Trace | Skip]) -> Text:
    traces = [result for result in results if isinstance(result, Trace)]
    passed = sum(trace.is_successful() for trace in traces)
    lines = [
        f"{passed} passed, {len(traces) - passed} rejected, {len(results) - len(traces)} skipped"
    ]
    measurements = [found for trace in traces if (found := _measurement(trace))]
    if methods := sorted({measurement.method for measurement in measurements}):
        rivals = ", then ".join(_rivals(traces))
        lines.append(f"Medians; {' or '.join(methods)}. Speedup is over {rivals}.")
    records = [*map(_record, traces)]
    timed = [*map(figures.call_of, records), *(t for r in records for _, t in figures.passes_of(r))]
    if any(not speedup.differs for each in timed if each for speedup in each.speedups.values()):
        lines.append("~ Its 95% interval includes 1, so no difference is shown.")
    if any(m.device and m.limited_by == "host" for m in measurements):
        lines.append("* The host limits this call in eager code.")
    return plain("\n".join(lines))


def _record(trace: Trace) -> Record | None:
    return trace.evaluation.kernelgauge if trace.evaluation else None


def _measurement(trace: Trace) -> Measurement | None:
    record = _record(trace)
    return record.measurement if record else None


def label_of(workload: Workload) -> str:
    short = workload.uuid[:12] if re.fullmatch("[0-9a-f-]+", workload.uuid) else workload.uuid
    return case_label(workload) or axes_label(workload.axes) or short


def render_stress(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    """The outcomes of `run --stress`, a few lines for each solution."""
    yield plain("\nUnder stress; the verdicts above stand", "bold")
    yield from _tallies(results, "variants", lambda workload: workload.uuid)


def render_ranges(results: Sequence[Trace | Skip]) -> Iterator[RenderableType]:
    """The outcomes of `run --range`, a few lines for each solution."""
    yield plain("\nOver the range", "bold")
    yield from _tallies(results, "sizes", label_of)
    if not all(isinstance(result, Trace) and result.is_successful() for result in results):
        words = "A solution that failed is not applied. One with a size not judged gets no range."
        yield plain(words)


def _tallies(
    results: Sequence[Trace | Skip], noun: str, label: Callable[[Workload], str]
) -> Iterator[Text]:
    by_solution: dict[str | None, list[Trace | Skip]] = {}
    for result in results:
        by_solution.setdefault(result.solution, []).append(result)
    for name, group in by_solution.items():
        traces = [result for result in group if isinstance(result, Trace)]
        failed = [trace for trace in traces if not trace.is_successful()]
        words = f"  {name}: right on {len(traces) - len(failed)} of {len(traces)} {noun}"
        if skipped := [result for result in group if isinstance(result, Skip)]:
            example = f"{label(skipped[0].workload)}: {skipped[0].reason}"
            words += f"; {len(skipped)} not judged, such as {example}"
        yield plain(words, "yellow" if failed else "")
        for trace in failed[:_FAILURES_SHOWN]:
            reason = trace.evaluation.log.partition("\n")[0] if trace.evaluation else ""
            yield plain(f"    {label(trace.workload)}: {reason}")
        if len(failed) > _FAILURES_SHOWN:
            yield plain(f"    and {len(failed) - _FAILURES_SHOWN} more", "dim")
