"""A pytest run with the plugin on: its hooks and the `gauge` fixture."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from kernelgauge.errors import InputError, KernelgaugeError
from kernelgauge.formats import Measurement
from kernelgauge.import_watch import ImportWatch
from kernelgauge.pytest_plugin import records
from kernelgauge.pytest_plugin.call_sites import project_path
from kernelgauge.pytest_plugin.failing import fail, fail_run
from kernelgauge.pytest_plugin.options import Options
from kernelgauge.pytest_plugin.patching import FIXTURE_TARGET, Target, instrument
from kernelgauge.pytest_plugin.recorder import Recorder, Scope
from kernelgauge.pytest_plugin.records import Batch, GaugedCall, Run
from kernelgauge.pytest_plugin.report import (
    Conclusion,
    calls_in,
    conclude,
    failure_of,
    failures,
    summary,
)
from kernelgauge.pytest_plugin.seeds import Seeds
from kernelgauge.pytest_plugin.wildcards import matches

__tracebackhide__ = True
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)


class Session:
    """Under xdist, each worker's session records calls, and the controller's reports them."""

    def __init__(self, config: pytest.Config, imports: ImportWatch, seeds: Seeds | None) -> None:
        try:
            self._options = options = Options(config)
            self._baseline = _baseline_for(options)
            for folder in filter(None, [options.save, options.json and options.json.parent]):
                records.prepare(folder)
        except KernelgaugeError as error:
            raise pytest.UsageError(str(error)) from None
        self.recorder = Recorder(options, self._baseline)
        self._config, self._imports, self._seeds = config, imports, seeds
        self._is_worker = hasattr(config, "workerinput")
        self._conclusion: Conclusion | None = None
        self._batches: list[Batch] = []
        self._claims: frozenset[str] = frozenset()
        self._runs: Counter[str] = Counter()
        self._is_seeded = False
        self._failing: list[GaugedCall] = []
        """The running test's calls that fail the comparison, until a report shows them."""
        self._matched: set[object] = set()
        for target in options.targets:
            imports.on_import(target.module, functools.partial(self._instrument, target))
        config.pluginmanager.register(self)

    def receive(self, text: str, has_failed: bool) -> None:
        """A report that another plugin has made a rerun of shows no failure."""
        self._batches.append(batch := Batch.model_validate_json(text))
        batch.shown = batch.shown if has_failed else []

    def _instrument(self, target: Target, module: ModuleType) -> None:
        batch = self.recorder.batch
        batch.found.append(str(target))
        if "*" not in str(target):
            try:
                self._patch(target, module)
            except InputError as error:
                batch.errors.append(str(error))
            return
        for match, identity in matches(target, module):
            with suppress(InputError):  # such as a generator, which was not asked for by name
                if identity not in self._matched and match not in self._options.targets:
                    self._patch(match, module)
                self._matched.add(identity)
                batch.matches.append((str(target), str(match)))

    def _patch(self, target: Target, module: ModuleType) -> None:
        def handler(*call: Any) -> Any:
            return self.recorder.gauge(target, *call)[0]

        self._config.add_cleanup(instrument(target, module, handler))

    def name_of(self, node: Any) -> str:
        """A node's id, with its file from the project's root."""
        if node is node.session:
            return "the session"
        _, colons, rest = node.nodeid.partition("::")
        return f"{project_path(Path(node.path), self._options.start)}{colons}{rest}"

    def enter_test(self, item: pytest.Item) -> None:
        drawn = getattr(getattr(item, "obj", None), "is_hypothesis_test", False)
        no_repeats = "Hypothesis holds each example to a deadline" if drawn else None
        if drawn and self._options.compare:  # importing torch within an example would time out
            import_module("kernelgauge.pytest_plugin.numerics")
        self.recorder.scope = Scope(self.name_of(item), str(item.path), no_repeats)

    @contextmanager
    def _in_scope(self, scope: Scope) -> Iterator[None]:
        self._imports.catch_up()
        outer, self.recorder.scope = self.recorder.scope, scope
        if self._seeds:
            self._seeds.reseed(scope.name)
        try:
            yield
        finally:
            self.recorder.scope = outer

    def _seed_test(self) -> None:
        """Once, after the shared fixtures, which another test may have set up already."""
        if self._seeds and not self._is_seeded:
            name, self._is_seeded = self.recorder.scope.name, True
            self._runs[name] += 1  # a rerun gets a new seed
            self._seeds.reseed(f"{name} {self._runs[name]}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        with self._in_scope(Scope(self.name_of(collector), str(collector.path))):
            yield

    def pytest_collection_finish(self) -> None:
        self._imports.catch_up()
        self._claims = self._seeds.claims() if self._seeds else frozenset()
        if self.recorder.batch.errors and not self._is_worker:
            raise pytest.UsageError(*self.recorder.take().errors)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Iterator[None]:
        self._imports.catch_up()
        self.enter_test(item)
        if self._seeds and self._is_worker:  # no test can count on which one ran before it
            self._seeds.forget_claims(but=self._claims)
        self._is_seeded = False
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Iterator[None]:
        if request.scope == "function":
            self._seed_test()
            yield
            return
        index = f"[{request.param_index}]" if hasattr(request, "param") else ""
        name = f"fixture {fixturedef.argname}{index} of {self.name_of(request.node)}"
        with self._in_scope(Scope(name, self.recorder.scope.file)):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        self._seed_test()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Any:
        outcome = yield
        if outcome.excinfo is not None:
            return
        report, batch, limit = outcome.get_result(), self.recorder.take(), self._options.fail_slower
        if report.when == "setup":
            self._failing = []
        name = self.name_of(item)
        self._failing += [c for c in batch.calls if c.test == name and failure_of(c, limit)]
        if report.when == "call" and self._failing:
            fail(report, [failure_of(call, limit) or "" for call in self._failing])
            batch.shown, self._failing = [call.key for call in self._failing], []
        if batch != Batch():
            report.kernelgauge = batch.model_dump_json()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Any:
        """Report what failed outside any test, before JUnit's file is written."""
        outcome = yield
        if self._is_worker or self._baseline is None or self._config.option.collectonly:
            return
        self._batches.append(self.recorder.take())
        calls = calls_in(self._batches, limit := self._options.fail_slower)
        shown = {key for batch in self._batches for key in batch.shown}
        left = [why for c in calls if c.key not in shown and (why := failure_of(c, limit))]
        if outcome.excinfo is None and not any(call.verdict for call in calls):
            left = failures(calls, limit)
        if left:
            fail_run(session, left)

    @pytest.hookimpl(trylast=True)  # the last fixtures are torn down in this hook too
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_worker or self._config.option.collectonly:
            return
        if session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        is_whole = session.exitstatus in _FINISHED and not (
            session.shouldfail or session.shouldstop
        )
        batches = [*self._batches, self.recorder.take()]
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
    old = records.read_baseline(options.compare)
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


class Gauge:
    def __init__(self, session: Session, item: pytest.Item) -> None:
        self._recorder = session.recorder
        if self._recorder.scope.name != session.name_of(item):  # the fixture started the session
            session.enter_test(item)
        self.measurement: Measurement | None = None
        """That of the last call."""

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gauge `function(*args, **kwargs)`, and return its result."""
        if not callable(function):
            raise InputError(
                f"got a {type(function).__name__} to gauge; pass the function and its arguments, "
                "as in gauge(fn, x), and not its result"
            )
        self.measurement = None
        target = Target(str(getattr(function, "__module__", None)), "")
        result, self.measurement = self._recorder.gauge(target, function, args, kwargs)
        return result
