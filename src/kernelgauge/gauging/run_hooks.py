"""The hooks of a process that runs tests: whose calls these are, and how they get to the report."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from kernelgauge.errors import InputError
from kernelgauge.gauging.diverting.targets import Target, instrument
from kernelgauge.gauging.options import Options
from kernelgauge.gauging.project_files import project_path
from kernelgauge.gauging.recording.recorder import Owner, Recorder
from kernelgauge.gauging.records import Batch, Run
from kernelgauge.gauging.seeds import Seeds
from kernelgauge.import_watch import ImportWatch


class RunHooks:
    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        baseline: Run | None,
        imports: ImportWatch,
        seeds: Seeds | None,
    ) -> None:
        self.recorder = Recorder(options, baseline)
        self._start, self._imports, self._seeds = options.start, imports, seeds
        self._is_worker = hasattr(config, "workerinput")
        self._claims: frozenset[str] = frozenset()
        self._runs: Counter[str] = Counter()
        self._is_seeded = False
        self._compares = options.compare is not None
        self._diversions = ExitStack()
        config.add_cleanup(self._diversions.close)
        for target in options.targets:
            imports.on_import(target.module, functools.partial(self._instrument, target))

    def _instrument(self, target: Target, module: ModuleType) -> None:
        handler = functools.partial(self.recorder.handle, target)
        self.recorder.batch.found.append(str(target))
        try:
            self._diversions.callback(instrument(target, module, handler))
        except InputError as error:
            self.recorder.batch.errors.append(str(error))

    def name_of(self, node: Any) -> str:
        """A node's id, with its file from the project's root."""
        if node is node.session:
            return "the session"
        _, colons, rest = node.nodeid.partition("::")
        return f"{project_path(Path(node.path), self._start)}{colons}{rest}"

    def enter_test(self, item: pytest.Item) -> None:
        drawn = getattr(getattr(item, "obj", None), "is_hypothesis_test", False)
        no_repeats = "Hypothesis holds each example to a deadline" if drawn else None
        if drawn and self._compares:  # and importing torch would miss it
            import_module("kernelgauge.gauging.comparing.numerics")
        self.recorder.owner = Owner(self.name_of(item), str(item.path), no_repeats)

    @contextmanager
    def _owned_by(self, owner: Owner) -> Iterator[None]:
        self._imports.catch_up()
        outer, self.recorder.owner = self.recorder.owner, owner
        if self._seeds:
            self._seeds.reseed(owner.name)
        try:
            yield
        finally:
            self.recorder.owner = outer

    def _seed_test(self) -> None:
        """Once, after the shared fixtures, which another test may have set up already."""
        if self._seeds and not self._is_seeded:
            name, self._is_seeded = self.recorder.owner.name, True
            self._runs[name] += 1  # a rerun gets a new seed
            self._seeds.reseed(f"{name} {self._runs[name]}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        with self._owned_by(Owner(self.name_of(collector), str(collector.path))):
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
        with self._owned_by(Owner(name, self.recorder.owner.file)):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        self._seed_test()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Any:
        outcome = yield
        if outcome.excinfo is None and (batch := self.recorder.take()) != Batch():
            outcome.get_result().kernelgauge = batch.model_dump_json()
