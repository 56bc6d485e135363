"""Results in few words, for a model: the verdict, the times, what to fix, and the best so far."""

import re
import statistics
from collections.abc import Iterator, Sequence

from kernelgauge.dataset.blobs import missing_blobs, workload_hash
from kernelgauge.dataset.standings import (
    IMPLAUSIBLE_REASON,
    PASSED,
    Conditions,
    results_of,
    standings,
)
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Evaluation, Settings, Solution, Trace, Workload
from kernelgauge.formats.measurement import format_time
from kernelgauge.formats.workload import axes_label, case_label
from kernelgauge.report import figures

_TIMES_SHOWN, _REASONS_SHOWN, _LOG_LINES, _LINE_LETTERS = 6, 2, 12, 400
_UNTESTED_SHOWN = 6
_CACHED = re.compile(r'(?<=File ")[^"\n]*/python/[0-9a-f]{32}/')
_FOREIGN_FRAME = re.compile(r'^  File "(?:[/<]|kernelgauge_).*\n(?:    .*\n)*', re.MULTILINE)
_FILLER = re.compile(r"\s*$|Traceback \(|The above exception|kernelgauge\.errors\.")
_REMEDIES = {
    "build_error": "Fix that error.",
    "exception": "Fix the line named.",
    "out_of_memory": "Allocate less, and keep nothing that grows from call to call.",
    "broken_context": "A kernel made a bad access. sanitize gives its line.",
    "crash": "Look for a bad pointer in host code, such as a GPU tensor read on the host.",
    "exit": "Raise an error instead of exiting.",
    "timeout": "Look for a loop without end, or a barrier that some threads never reach.",
    "wrong_return": "Return one plain tensor for each output, or write into the destinations.",
    "wrong_shape": "Give each output the shape in the definition.",
    "wrong_dtype": "Cast each output to the type in the definition.",
    "wrong_values": "Compare with the reference at that index: edges of tiles, and precision.",
    "changed_input": "Leave the inputs as they are; work on a copy.",
    "out_of_bounds": "Mask the accesses past a tensor's end. sanitize gives the line.",
    "unjoined_work": "Launch on the caller's stream, or make it wait for yours.",
    "no_backward": "Give every output a gradient for each input that the reference gives one.",
    "library_kernels": "Do the work in Triton or CUDA kernels of your own.",
    "tampering": "Leave the timer and the checks alone, and compute the result.",
}


def verdict(name: str, results: Sequence[Trace | Skip], has_stubs: bool = True) -> str:
    """`has_stubs` if the reader has the tool get_stub."""
    traces = [result for result in results if isinstance(result, Trace)]
    passed = [trace for trace in traces if trace.is_successful()]
    rejected = [trace for trace in traces if not trace.is_successful()]
    skips = [result for result in results if isinstance(result, Skip)]
    word = "REJECTED" if rejected else "NO VERDICT" if skips else "PASSED"
    lines = [f"{word}: {name} passed {len(passed)} of {len(results)} workloads"]
    if rejected:
        lines += _faults(rejected, has_stubs)
    else:
        lines += times(passed)
    reasons = list(dict.fromkeys(skip.reason for skip in skips))[:_REASONS_SHOWN]
    lines += [f"Not evaluated, through no fault of the solution: {reason}" for reason in reasons]
    return "\n".join(line[:_LINE_LETTERS] for line in lines)


def times(passed: Sequence[Trace]) -> list[str]:
    """A few workloads from the quickest to the slowest, their mean, and what to beware of."""
    ordered = sorted(passed, key=lambda trace: mean_ms([trace]))
    places = {round(i * (len(ordered) - 1) / (_TIMES_SHOWN - 1)) for i in range(_TIMES_SHOWN)}
    lines = [_time_of(trace) for place, trace in enumerate(ordered) if place in places]
    if len(ordered) > 1:
        lines.append(f"Geometric mean of {len(ordered)} workloads: {format_time(mean_ms(passed))}")
    warnings = dict.fromkeys(words for trace in ordered for words in _warnings_of(trace))
    lines += [f"Warning: {words}" for words in list(warnings)[:_REASONS_SHOWN]]
    records = (trace.evaluation.kernelgauge for trace in ordered if trace.evaluation)
    untested = dict.fromkeys(words for record in records if record for words in record.untested)
    return lines + [f"Not tested: {words}" for words in list(untested)[:_UNTESTED_SHOWN]]


def _time_of(trace: Trace) -> str:
    assert trace.evaluation and trace.evaluation.performance, "it is a pass"
    performance, record = trace.evaluation.performance, trace.evaluation.kernelgauge
    line = f"{label(trace.workload)}: {format_time(performance.latency_ms)}"
    line += figures.in_words(trace.evaluation)
    if record and (time := record.measurement) and time.device and time.limited_by == "host":
        line += f"; launching takes {format_time(time.host_ms)}"
    if record and record.ownership and record.ownership.share < 1:
        line += f"; own kernels take {record.ownership}"
    for name, timed in figures.passes_of(record):
        took = format_time(timed.measurement.latency_ms)
        line += f"; {name} {took}{figures.speedups_in_words(timed)}"
    return line


def _warnings_of(trace: Trace) -> Iterator[str]:
    if record := trace.evaluation and trace.evaluation.kernelgauge:
        if record.limit and record.limit.implausible:
            yield f"on {label(trace.workload)} {IMPLAUSIBLE_REASON}"
        if record.baseline and record.baseline.note:
            yield f"torch.compile of the reference has no time: {record.baseline.note}"
        yield from record.measurement.warnings if record.measurement else ()


def label(workload: Workload) -> str:
    axes = axes_label(workload.axes)
    return f"{workload.uuid} ({axes})" if axes and not case_label(workload) else workload.uuid


def _faults(rejected: Sequence[Trace], has_stubs: bool) -> list[str]:
    """One workload for each cause, and the log of the first."""
    by_cause: dict[str | None, tuple[Workload, Evaluation]] = {}
    for trace in rejected:
        if trace.evaluation and trace.evaluation.kernelgauge:
            by_cause.setdefault(
                trace.evaluation.kernelgauge.cause, (trace.workload, trace.evaluation)
            )
    lines: list[str] = []
    for cause, (workload, evaluation) in list(by_cause.items())[:_REASONS_SHOWN]:
        reason, _, log = evaluation.log.partition("\n")
        shown = [] if lines else _excerpt(log, is_build=cause == "build_error")
        lines.append(f"{label(workload)}: {evaluation.status.value} in {reason}")
        lines += [f"  {line}" for line in shown]
        lines += filter(None, [_REMEDIES.get(cause or "")])
        if cause == "build_error" and has_stubs:
            lines[-1] += " get_stub shows the arguments and how to export the function."
    return lines


def _excerpt(log: str, is_build: bool) -> list[str]:
    """A compiler's first words, or the last ones printed, with only the solution's own frames."""
    if is_build and "Traceback (" not in log:
        return log.splitlines()[:_LOG_LINES]
    trimmed = _FOREIGN_FRAME.sub("", _CACHED.sub("", log))
    return [line for line in trimmed.splitlines() if not _FILLER.match(line)][-_LOG_LINES:]


def mean_ms(passed: Sequence[Trace]) -> float:
    timed = (trace.evaluation.performance for trace in passed if trace.evaluation)
    return statistics.geometric_mean(max(time.latency_ms, 1e-9) for time in timed if time)


def standing_solutions(
    dataset: TraceSet, name: str, hardware: set[str], settings: Settings
) -> list[tuple[Solution, list[Trace]]]:
    """The solutions whose standing results here pass all workloads, the fastest first."""
    solutions, timing = dataset.solutions.get(name, []), (settings.clock, settings.cache)
    workloads = {trace.workload.uuid: trace.workload for trace in dataset.workloads.get(name, ())}
    hashes = {
        uuid: workload_hash(dataset.root, workload)
        for uuid, workload in workloads.items()
        if not missing_blobs(dataset.root, workload)
    }

    def counts(trace: Trace) -> bool:
        evaluation, uuid = trace.evaluation, trace.workload.uuid
        if not (evaluation and evaluation.environment.hardware in hardware and uuid in workloads):
            return False
        is_current = trace.workload.axes == workloads[uuid].axes
        if (record := evaluation.kernelgauge) is None:
            return is_current
        is_current &= hashes.get(uuid) in (None, record.workload_hash)
        is_alike = (record.settings.clock, record.settings.cache) == timing
        return is_current and (is_alike or not trace.is_successful())

    traces = filter(counts, dataset.traces.get(name, ()))
    results = results_of(traces, dataset.definitions[name], solutions)
    passed: dict[str, list[Trace]] = {}
    for table in standings(results, mix=Conditions._fields).values():
        for (_, solution, case), result in table.items():
            if result.status == PASSED:
                about = {"workload": workloads[case.uuid], "evaluation": result.evaluation}
                trace = Trace.model_validate({"definition": name, "solution": solution, **about})
                passed.setdefault(solution, []).append(trace)
    whole = [s for s in solutions if 0 < len(passed.get(s.name, ())) == len(workloads)]
    return sorted(
        ((s, passed[s.name]) for s in whole),
        key=lambda entry: mean_ms(entry[1]),
    )
