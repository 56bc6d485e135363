"""A pytest run with the plugin at work."""

from typing import Any

import pytest

from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.gauging.diverting.targets import FIXTURE_TARGET
from kernelgauge.gauging.options import Options, options_of
from kernelgauge.gauging.records import Batch, Run
from kernelgauge.gauging.results import baseline
from kernelgauge.gauging.results.conclusion import Conclusion, conclude
from kernelgauge.gauging.results.summary import summary
from kernelgauge.gauging.run_hooks import RunHooks
from kernelgauge.gauging.seeds import Seeds
from kernelgauge.import_watch import ImportWatch

__tracebackhide__ = True
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class Session:
    """Under xdist each worker has one that records, and the controller's concludes."""

    def __init__(self, config: pytest.Config, imports: ImportWatch, seeds: Seeds | None) -> None:
        try:
            self._options = options = options_of(config)
            self._baseline = _baseline_for(options)
            for folder in filter(None, [options.save, options.json and options.json.parent]):
                baseline.prepare(folder)
        except KernelgaugeError as error:
            raise pytest.UsageError(str(error)) from None
        self._config = config
        self._conclusion: Conclusion | None = None
        self._batches: list[Batch] = []
        self.hooks = RunHooks(config, options, self._baseline, imports, seeds)
        config.pluginmanager.register(self.hooks)
        config.pluginmanager.register(self)

    def receive(self, text: str) -> None:
        self._batches.append(Batch.model_validate_json(text))

    @pytest.hookimpl(trylast=True)  # the last fixtures are torn down in this hook too
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput") or self._config.option.collectonly:
            return
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        is_whole = session.exitstatus in _FINISHED and not (
            session.shouldfail or session.shouldstop
        )
        batches = [*self._batches, self.hooks.recorder.take()]
        self._conclusion = conclude(batches, self._options, self._baseline, is_whole)
        if self._conclusion.errors and session.exitstatus in _FINISHED:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self._conclusion.run.failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._conclusion is None:
            return
        terminalreporter.section("kernelgauge")
        for text, color in summary(self._conclusion, in_full=self._config.option.verbose > 0):
            terminalreporter.write_line(text, **({color: True} if color else {}))


def _baseline_for(options: Options) -> Run | None:
    """Refuses one that this run can't be compared with, before any test has run."""
    if options.compare is None:
        return None
    old = baseline.read_baseline(options.compare)
    if options.fail_slower is not None and old.mode == "behavior":
        raise InputError(
            f"--gauge-fail-slower needs repeated calls, and {options.compare} was saved "
            "in behavior mode; save it again without --gauge-mode"
        )
    saved = sorted({call.target for call in old.calls})
    if saved and not options.targets and FIXTURE_TARGET not in saved:
        flags = " ".join(f"--gauge {target}" for target in saved)
        raise InputError(f"--gauge-compare needs the baseline's functions; add {flags}")
    return old
