"""The pytest plugin's entry point. It loads in every pytest run, so all else loads on use."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import pytest

if TYPE_CHECKING:
    from kernelgauge.import_watch import ImportWatch
    from kernelgauge.pytest_plugin.seeds import Seeds
    from kernelgauge.pytest_plugin.session import Gauge, Session

_NAME = "kernelgauge-lazy-session"
_PATH_FLAGS = ("--gauge-save", "--gauge-compare", "--gauge-json")
_SEEDING_FLAGS = ("gauge_save", "gauge_compare")
_STARTING_FLAGS = ("gauge", *_SEEDING_FLAGS, "gauge_json", "gauge_fail_slower")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelgauge", "timing and comparing calls").addoption
    add(
        "--gauge",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="record and time every call to this function or method; may have a *; repeatable",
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


class _LazySession:
    """Starts the session when a flag, the fixture or a worker's report calls for it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._imports: ImportWatch | None = None
        self._seeds: Seeds | None = None
        self._session: Session | None = None

    def watch_imports(self, flags: Any) -> ImportWatch:
        from kernelgauge.import_watch import ImportWatch
        from kernelgauge.pytest_plugin.seeds import Seeds

        if self._imports is None:
            self._imports, cleanup = ImportWatch(), ExitStack()
            cleanup.callback(self._imports.close)
            self._config.add_cleanup(cleanup.close)
            if any(getattr(flags, name) for name in _SEEDING_FLAGS):
                self._seeds = Seeds(self._imports, cleanup)
        return self._imports

    def session(self) -> Session:
        if self._session is None:
            imports = self.watch_imports(self._config.option)
            from kernelgauge.pytest_plugin.session import Session

            self._session = Session(self._config, imports, self._seeds)
        return self._session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        text = getattr(report, "kernelgauge", None)
        if text is not None and not hasattr(self._config, "workerinput"):
            self.session().receive(text, report.failed)
            delattr(report, "kernelgauge")


def _lazy_session(config: pytest.Config) -> _LazySession:
    if not config.pluginmanager.has_plugin(_NAME):
        config.pluginmanager.register(_LazySession(config), _NAME)
    return cast(_LazySession, config.pluginmanager.get_plugin(_NAME))


def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if _respelled(early_config) is not None:
        args.clear()  # this run only starts another
        early_config.known_args_namespace.noconftest = True
    elif any(getattr(early_config.known_args_namespace, name, None) for name in _SEEDING_FLAGS):
        # Before the conftest files load, or a seed that they set would be overwritten.
        _lazy_session(early_config).watch_imports(early_config.known_args_namespace)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    args = _respelled(config)
    return None if args is None else pytest.main(args, config.invocation_params.plugins)


def _respelled(config: pytest.Config) -> list[str] | None:
    """The command line with `--flag=PATH` for `--flag PATH`, if pytest may have been misled.

    It looks for its configuration before it knows our flags, and takes their paths for tests. One
    outside the project leads it to another file, or none.
    """
    start, args = config.invocation_params.dir, [str(a) for a in config.invocation_params.args]
    for index in reversed(range(len(args) - 1)):
        if args[index] in _PATH_FLAGS:
            path = (start / args[index + 1]).resolve()
            if path.exists() and not path.is_relative_to(start.resolve()):
                args[index : index + 2] = [f"{args[index]}={args[index + 1]}"]
    return args if len(args) < len(config.invocation_params.args) else None


def pytest_configure(config: pytest.Config) -> None:
    lazy = _lazy_session(config)
    if any(config.getoption(flag) not in (None, []) for flag in _STARTING_FLAGS):
        lazy.session()


@pytest.fixture
def gauge(request: pytest.FixtureRequest) -> Gauge:
    """`gauge(function, *args, **kwargs)` records and times a call, and returns its result."""
    from kernelgauge.pytest_plugin.session import Gauge

    return Gauge(_lazy_session(request.config).session(), request.node)
