"""The end of a run: what is missing, what fails it, and what gets written."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelgauge.errors import StorageError
from kernelgauge.gauging.options import Options
from kernelgauge.gauging.records import VERSION, Batch, GaugedCall, Identity, Run
from kernelgauge.gauging.results import baseline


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
    # Under xdist every worker imports the files, and several may set up one fixture.
    by_key = {call.key: call for batch in batches for call in batch.calls}
    calls = sorted(by_key.values(), key=lambda call: call.target)
    run = Run(version=VERSION, mode=options.mode, calls=calls)
    conclusion = Conclusion(run, list(dict.fromkeys(e for b in batches for e in b.errors)))
    _account_for_targets(conclusion, batches, options)
    if old is not None:
        known = {call.key for call in old.calls}
        run.missing = [_identity(call) for call in old.calls if call.key not in by_key]
        run.new = [_identity(call) for call in calls if call.key not in known]
        run.failures = failures(calls, options.fail_slower)
    try:
        if options.json:
            baseline.write_whole(options.json, f"{run.model_dump_json(indent=2)}\n".encode())
        if options.save:
            _save(conclusion, options, old, is_whole)
    except StorageError as error:
        conclusion.errors.append(str(error))
    return conclusion


def failures(calls: Sequence[GaugedCall], fail_slower: float | None) -> list[str]:
    verdicts = [call.verdict for call in calls if call.verdict]
    if not verdicts:
        return ["no call is in both this run and the baseline; give the same --gauge and tests"]
    found = []
    if changed := sum(verdict.behavior == "changed" for verdict in verdicts):
        found.append(f"behavior changed in {calls_in_words(changed)}")
    if fail_slower is not None:
        ratios = [verdict.ratio or 1 for verdict in verdicts if verdict.speed == "slower"]
        if slower := sum(ratio > 1 + fail_slower / 100 for ratio in ratios):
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
    for target in options.targets:
        if str(target) not in found and not _exists(target.module):
            conclusion.errors.append(
                f"--gauge {target}: there is no module {target.module}; "
                "name it as the tests import it"
            )
        elif str(target) not in called and not conclusion.errors:
            conclusion.notes.append(f"{target} was never called")


def _exists(module: str) -> bool:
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
        baseline.drop_unused_arrays(folder, old)
        conclusion.notes.append(
            f"the baseline in {folder} was kept; to replace it, leave out --gauge-compare"
        )
    else:
        calls = [call.model_copy(update={"verdict": None}) for call in run.calls]
        baseline.write_baseline(folder, Run(version=VERSION, mode=run.mode, calls=calls))
        conclusion.notes.append(f"saved a baseline of {calls_in_words(len(calls))} in {folder}")
