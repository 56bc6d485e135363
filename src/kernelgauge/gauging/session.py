"""A pytest run with the plugin at work."""

from collections.abc import Callable
from typing import Any

import pytest

from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Measurement
from kernelgauge.gauging import baseline
from kernelgauge.gauging.concluding import Conclusion, conclude
from kernelgauge.gauging.options import Options, options_of
from kernelgauge.gauging.records import Batch, Run
from kernelgauge.gauging.seeding import Seeds
from kernelgauge.gauging.summary import summary
from kernelgauge.gauging.targets import Target
from kernelgauge.gauging.watching import Watcher
from kernelgauge.import_watch import ImportWatch
from kernelgauge.timing.measuring import call_of

__tracebackhide__ = True
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class Session:
    """Under xdist each worker has one that watches, and the controller's concludes."""

    def __init__(self, config: pytest.Config, imports: ImportWatch, seeds: Seeds | None) -> None:
        try:
            self._options = options = options_of(config)
            self._baseline = baseline.read_baseline(options.compare) if options.compare else None
            _check_baseline(options, self._baseline)
            for folder in filter(None, [options.save, options.json and options.json.parent]):
                baseline.prepare(folder)
        except KernelgaugeError as error:
            raise pytest.UsageError(str(error)) from None
        self._config = config
        self._conclusion: Conclusion | None = None
        self._batches: list[Batch] = []
        self.watcher = Watcher(config, options, self._baseline, imports, seeds)
        config.pluginmanager.register(self.watcher)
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
        batches = [*self._batches, self.watcher.recorder.take()]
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


def _check_baseline(options: Options, old: Run | None) -> None:
    if options.fail_slower is not None and old and old.mode == "behavior":
        raise InputError(
            f"--gauge-fail-slower needs repeated calls, and {options.compare} was saved "
            "in behavior mode; save it again without --gauge-mode"
        )


class Gauge:
    """The `gauge` fixture."""

    def __init__(self, session: Session, item: pytest.Item) -> None:
        self._recorder = session.watcher.recorder
        if self._recorder.owner.name != session.watcher.name_of(item):  # it woke the plugin
            session.watcher.enter_test(item)
        self.measurement: Measurement | None = None
        """That of the last call."""

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gauge `function(*args, **kwargs)`, and return its result."""
        call_of(function)  # refuses what is no function
        self.measurement = None
        target = Target(str(getattr(function, "__module__", None)), "")
        result, self.measurement = self._recorder.gauge(target, function, args, kwargs)
        return result
