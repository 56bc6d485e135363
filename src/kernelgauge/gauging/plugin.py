"""The pytest plugin's entry point. It loads in every pytest run, so all else loads on use."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kernelgauge.gauging.imports import ImportWatch
    from kernelgauge.gauging.seeding import Seeds
    from kernelgauge.gauging.session import Gauge, Session

_NAME = "kernelgauge-standby"
_WAKING_FLAGS = ("gauge", "gauge_save", "gauge_compare", "gauge_json", "gauge_fail_slower")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelgauge", "timing and comparing calls").addoption
    add(
        "--gauge",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="record and time every call to this function or method; repeatable",
    )
    add(
        "--gauge-mode",
        choices=("performance", "behavior"),
        default="performance",
        help="performance (the default) repeats each call to time it; behavior makes it once",
    )
    add("--gauge-save", metavar="DIR", help="keep the calls as a baseline")
    add("--gauge-compare", metavar="DIR", help="compare with a baseline; changed behavior fails")
    add(
        "--gauge-fail-slower",
        type=float,
        metavar="PERCENT",
        help="also fail if a call is slower than in the baseline by more than this",
    )
    add("--gauge-json", metavar="FILE", help="write the calls and their verdicts")
    add(
        "--gauge-precision",
        choices=("tf32", "fp16", "bf16"),
        help="accept float32 results that are only as exact as this",
    )
    add(
        "--gauge-clock",
        choices=("auto", "cupti", "events", "host"),
        default="auto",
        help="the clock for GPU work; auto is CUPTI, else CUDA events",
    )
    add(
        "--gauge-cache",
        choices=("cold", "warm"),
        default="cold",
        help="whether the GPU's L2 is evicted before each repeat (cold, the default)",
    )


class _Standby:
    """Starts the session when a flag, the fixture or a worker's report calls for it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._imports: ImportWatch | None = None
        self._seeds: Seeds | None = None
        self._session: Session | None = None

    def watch_imports(self, flags: Any) -> ImportWatch:
        from kernelgauge.gauging.imports import ImportWatch
        from kernelgauge.gauging.seeding import Seeds

        if self._imports is None:
            self._imports, cleanup = ImportWatch(), ExitStack()
            cleanup.callback(self._imports.close)
            self._config.add_cleanup(cleanup.close)
            if flags.gauge_save or flags.gauge_compare:
                self._seeds = Seeds(self._imports, cleanup)
        return self._imports

    def session(self) -> Session:
        if self._session is None:
            imports = self.watch_imports(self._config.option)
            from kernelgauge.gauging.session import Session

            self._session = Session(self._config, imports, self._seeds)
        return self._session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        text = getattr(report, "kernelgauge", None)
        if text is not None and not hasattr(self._config, "workerinput"):
            self.session().receive(text)
            delattr(report, "kernelgauge")


def _standby(config: pytest.Config) -> _Standby:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_Standby(config), _NAME)
    found: Any = config.pluginmanager.get_plugin(_NAME)
    return found  # type: ignore[no-any-return]


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Seeding begins ahead of the conftest files, so that their own seeds are respected."""
    flags = early_config.known_args_namespace
    if getattr(flags, "gauge_save", None) or getattr(flags, "gauge_compare", None):
        _standby(early_config).watch_imports(flags)


def pytest_configure(config: pytest.Config) -> None:
    standby = _standby(config)
    if any(config.getoption(flag) not in (None, []) for flag in _WAKING_FLAGS):
        standby.session()


@pytest.fixture
def gauge(request: pytest.FixtureRequest) -> Gauge:
    """`gauge(function, *args, **kwargs)` records and times a call, and returns its result."""
    from kernelgauge.gauging.session import Gauge

    return Gauge(_standby(request.config).session(), request.node)
