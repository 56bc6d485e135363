"""Failed comparisons as failed tests, which is what pytest's last line and JUnit's report count."""

from collections.abc import Sequence

import pytest

_NAME = "kernelgauge"
_MOST_LISTED = 25


def fail(report: pytest.TestReport, reasons: Sequence[str]) -> None:
    """A test that has failed by itself keeps its traceback."""
    if report.failed:
        report.sections.append((_NAME, _listed(reasons)))
        return
    report.outcome, report.longrepr = "failed", _listed(reasons)
    vars(report).pop("wasxfail", None)


def fail_run(session: pytest.Session, reasons: Sequence[str]) -> None:
    """Report one more test, for the failures that belong to no single one."""
    hook, nodeid, location = session.config.hook, f"{_NAME}::baseline", (_NAME, None, "baseline")
    session.testscollected += 1
    hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    for when in ("setup", "call", "teardown"):
        report = pytest.TestReport(nodeid, location, {}, "passed", None, when)
        if when == "call":
            fail(report, reasons)
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)


def _listed(reasons: Sequence[str]) -> str:
    rest = [f"and {len(reasons) - _MOST_LISTED} more"] if len(reasons) > _MOST_LISTED else []
    return "\n".join([*reasons[:_MOST_LISTED], *rest])
