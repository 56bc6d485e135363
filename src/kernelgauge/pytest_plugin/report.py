"""The end of a run: what is missing, what fails it, what is written, and the summary."""

import importlib.util
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgauge.errors import StorageError
from kernelgauge.formats.measurement import format_time
from kernelgauge.pytest_plugin import records
from kernelgauge.pytest_plugin.options import Options
from kernelgauge.pytest_plugin.records import (
    BEHAVIOR_MODE,
    VERSION,
    Batch,
    GaugedCall,
    Identity,
    Run,
    Verdict,
)

_MOST_LISTED = 25


@dataclass
class Conclusion:
    run: Run
    errors: list[str] = field(default_factory=list)
    """Flags that could not be followed."""
    notes: list[str] = field(default_factory=list)


def conclude(
    batches: Sequence[Batch], options: Options, old: Run | None, is_whole: bool
) -> Conclusion:
    """`is_whole` is false if the run was cut short."""
    calls = calls_in(batches, options.fail_slower)
    run = Run(version=VERSION, mode=options.mode, calls=calls)
    conclusion = Conclusion(run, list(dict.fromkeys(e for b in batches for e in b.errors)))
    _account_for_targets(conclusion, batches, options)
    if old is not None:
        known, made = ({call.key for call in each} for each in (old.calls, calls))
        run.missing = [_identity(call) for call in old.calls if call.key not in made]
        run.new = [_identity(call) for call in calls if call.key not in known]
        run.failures = failures(calls, options.fail_slower)
    try:
        if options.json:
            records.write_whole(options.json, f"{run.model_dump_json(indent=2)}\n".encode())
        if options.save:
            _save(conclusion, options, old, is_whole)
    except StorageError as error:
        conclusion.errors.append(str(error))
    return conclusion


def calls_in(batches: Sequence[Batch], fail_slower: float | None) -> list[GaugedCall]:
    """Each once. Under xdist every worker imports the files, and several may set up one fixture.

    A failure stands: a test that is run again gets other inputs, which would leave no verdict.
    """
    by_key: dict[object, GaugedCall] = {}
    for call in (call for batch in batches for call in batch.calls):
        if call.key not in by_key or not failure_of(by_key[call.key], fail_slower):
            by_key[call.key] = call
    return sorted(by_key.values(), key=lambda call: call.target)


def failure_of(call: GaugedCall, fail_slower: float | None) -> str | None:
    """Why this call fails the run, if it does."""
    if (verdict := call.verdict) is None:
        return None
    if verdict.behavior == "changed":
        return f"behavior changed in {call.target}, in {call}: {verdict.behavior_reason}"
    if _is_too_slow(verdict, fail_slower):
        return f"{call.target} got {(verdict.ratio or 1) - 1:.0%} slower, in {call}"
    return None


def _is_too_slow(verdict: Verdict, fail_slower: float | None) -> bool:
    is_slower = verdict.speed == "slower" and fail_slower is not None
    return is_slower and (verdict.ratio or 1) > 1 + (fail_slower or 0) / 100


def failures(calls: Sequence[GaugedCall], fail_slower: float | None) -> list[str]:
    verdicts = [call.verdict for call in calls if call.verdict]
    if not verdicts:
        return ["no call is in both this run and the baseline; give the same --gauge and tests"]
    found = []
    if changed := sum(verdict.behavior == "changed" for verdict in verdicts):
        found.append(f"behavior changed in {calls_in_words(changed)}")
    if slower := sum(_is_too_slow(verdict, fail_slower) for verdict in verdicts):
        found.append(f"{calls_in_words(slower)} got more than {fail_slower:g}% slower")
    return found


def calls_in_words(calls: int) -> str:
    return f"{calls} call{'' if calls == 1 else 's'}"


def _identity(call: GaugedCall) -> Identity:
    return Identity(**{name: getattr(call, name) for name in Identity.model_fields})


def _account_for_targets(
    conclusion: Conclusion, batches: Sequence[Batch], options: Options
) -> None:
    found = {name for batch in batches for name in batch.found}
    called = {call.target for call in conclusion.run.calls}
    passed_over = Counter(each for batch in batches for each in batch.passed_over)
    for (name, why), count in passed_over.items():
        conclusion.notes.append(f"{name}: {calls_in_words(count)} left alone, {why}")
        called.add(name)
    matches = {pair for batch in batches for pair in batch.matches}
    called |= {pattern for pattern, name in matches if name in called}
    for target in options.targets:
        if str(target) in found and "*" in str(target) and str(target) not in dict(matches):
            conclusion.errors.append(
                f"--gauge {target}: no function matches; a * leaves out classes, imports from "
                "other packages and names that begin with _"
            )
        elif str(target) not in found and not _exists(target.module):
            conclusion.errors.append(
                f"--gauge {target}: there is no module {target.module}; "
                "name it as the tests import it"
            )
        elif str(target) not in called and not conclusion.errors:
            conclusion.notes.append(f"{target} was never called")


def _exists(module: str) -> bool:
    if "*" in module:  # the package in which it would match
        module = module.partition("*")[0].rpartition(".")[0]
    try:
        return importlib.util.find_spec(module) is not None
    except Exception:  # noqa: BLE001  # finding a module imports the user's packages above it
        return False


def _why_not_saved(conclusion: Conclusion, is_whole: bool) -> str | None:
    if conclusion.errors:
        return "see the errors"
    if not is_whole:
        return "the run did not finish"
    return None if conclusion.run.calls else "no call was recorded; name a function with --gauge"


def _save(conclusion: Conclusion, options: Options, old: Run | None, is_whole: bool) -> None:
    run, folder = conclusion.run, options.save
    assert folder is not None
    if why := _why_not_saved(conclusion, is_whole):
        conclusion.notes.append(f"no baseline was saved in {folder}: {why}")
    elif old is not None and run.failures and folder == options.compare:
        records.drop_unused_arrays(folder, old)
        conclusion.notes.append(
            f"the baseline in {folder} was kept; to replace it, leave out --gauge-compare"
        )
    else:
        calls = [call.model_copy(update={"verdict": None}) for call in run.calls]
        records.write_baseline(folder, Run(version=VERSION, mode=run.mode, calls=calls))
        conclusion.notes.append(f"saved a baseline of {calls_in_words(len(calls))} in {folder}")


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
        listed = {id(call) for call in sorted(calls, key=_listing_order)[:most]}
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


def _listing_order(call: GaugedCall) -> tuple[object, ...]:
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
