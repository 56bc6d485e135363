"""The lines that end pytest's output."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgauge.formats.measurement import format_time
from kernelgauge.gauging.records import BEHAVIOR_MODE, GaugedCall, Identity
from kernelgauge.gauging.results.conclusion import Conclusion, calls_in_words

_MOST_LISTED = 25


class Line(NamedTuple):
    text: str
    color: str | None = None


def summary(conclusion: Conclusion, in_full: bool) -> Iterator[Line]:
    run, most = conclusion.run, None if in_full else _MOST_LISTED
    new = {call.key for call in run.new}
    for target, group in itertools.groupby(run.calls, lambda call: call.target):
        calls = list(group)
        yield Line(f"{target}: {_tally(calls)}", "bold")
        yield Line(f"  {'device':>9}  {'host':>9}")
        listed = {id(call) for call in sorted(calls, key=_dullness)[:most]}
        for call in calls:
            if id(call) in listed:
                yield from _call_lines(call, call.key in new)
        yield from _rest(calls, most)
    for title, absent in (("not in this run", run.missing), ("not in the baseline", run.new)):
        if absent:
            yield Line(f"{title}: {calls_in_words(len(absent))}", "yellow")
            yield from (Line(f"  {call.target} in {call}") for call in absent[:most])
            yield from _rest(absent, most)
    yield from map(Line, _methods(run.calls))
    yield from map(Line, conclusion.notes)
    yield from (Line(f"ERROR: {error}", "red") for error in conclusion.errors[:most])
    yield from (Line(f"FAILED: {failure}", "red") for failure in run.failures)


def _rest(calls: Sequence[Identity], most: int | None) -> Iterator[Line]:
    if most is not None and len(calls) > most:
        yield Line(f"  and {len(calls) - most} more; -v and --gauge-json list all")


def _tally(calls: Sequence[GaugedCall]) -> str:
    parts = [calls_in_words(len(calls))]
    if once := sum(call.once is not None for call in calls):
        parts[0] += f", {once} timed once"
    verdicts = [call.verdict for call in calls if call.verdict]
    for aspect in ("behavior", "speed") if verdicts else ():
        counts = Counter(getattr(verdict, aspect) for verdict in verdicts)
        parts.append(f"{aspect}: {', '.join(f'{n} {word}' for word, n in counts.most_common())}")
    return "; ".join(parts)


def _dullness(call: GaugedCall) -> tuple[object, ...]:
    """What needs attention comes first, and then what takes longest."""
    verdict, time_ms = call.verdict, call.timing.measurement.latency_ms if call.timing else 0
    behavior, speed = (verdict.behavior, verdict.speed) if verdict else ("same", None)
    alarms = behavior == "changed", speed == "slower", call.fault, behavior != "same"
    return (*(not alarm for alarm in alarms), speed != "faster", call.once is not None, -time_ms)


def _call_lines(call: GaugedCall, is_new: bool) -> Iterator[Line]:
    device, host, verdict = "-", "-", call.verdict
    if call.timing:
        measurement = call.timing.measurement
        device = format_time(measurement.latency_ms) if measurement.device else "-"
        host = format_time(measurement.host_ms)
    words, color, details = "new" if is_new else "", None, []
    if verdict:
        ratio = f" ({verdict.ratio - 1:+.1%})" if verdict.ratio else ""
        words = f"behavior: {verdict.behavior}; speed: {verdict.speed}{ratio}"
        color = {"slower": "yellow", "faster": "green"}.get(verdict.speed)
        color = "red" if verdict.behavior == "changed" else color
        details = [verdict.behavior_reason, None if call.once else verdict.speed_reason]
    elif call.behavior and call.behavior.changes:
        details = [f"changes {', '.join(list(call.behavior.changes)[:5])}"]
    if call.once not in (None, BEHAVIOR_MODE):
        details.append(f"timed once: {call.once}")
    details.append(call.fault and f"not recorded in full: {call.fault}")
    yield Line(f"  {device:>9}  {host:>9}  {call}  {words}".rstrip(), color)
    yield from (Line(f"{'':26}{detail}", color) for detail in details if detail)


def _methods(calls: Sequence[GaugedCall]) -> list[str]:
    lines = []
    for call in calls:
        if call.timing is None:
            continue
        measurement = call.timing.measurement
        method = measurement.method
        if measurement.clock == "host" and measurement.device is None:
            method = "host clock, with the framework's own synchronisation; no GPU time"
        lines.append(f"timed {'once ' if call.once else ''}on {call.timing.hardware}: {method}")
        lines += [f"warning: {warning}" for warning in measurement.warnings]
    return [f"{line} [{calls_in_words(count)}]" for line, count in Counter(lines).items()]
