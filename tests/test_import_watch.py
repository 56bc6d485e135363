"""Actions that run when a module has been imported."""

import importlib
import sys
from importlib.machinery import ModuleSpec

import pytest

from kernelgauge.import_watch import ImportWatch


def test_two_watches_each_act_once_and_leave_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    finders, watches, seen = list(sys.meta_path), [ImportWatch(), ImportWatch()], []
    try:
        for watch in watches:
            watch.on_import("watched", lambda module: seen.append(module.value))
        assert seen == []
        module = importlib.import_module("watched")
        for watch in watches:
            watch.catch_up()
    finally:
        sys.modules.pop("watched", None)
        for watch in watches:
            watch.close()
    assert (seen, sys.meta_path) == ([7, 7], finders)
    assert type(module.__loader__) is importlib.machinery.SourceFileLoader


@pytest.fixture
def halfway(tmp_path, monkeypatch):
    """Imports a module that starts two watches before its last line. Returns what they saw."""
    watches, seen = [ImportWatch(), ImportWatch()], []

    def start():
        for watch in watches:
            watch.on_import("halfway", lambda module: seen.append(hasattr(module, "late")))
        return watches

    def run(last_line):
        (tmp_path / "halfway.py").write_text(f"import sys\nwatches = sys.start()\n{last_line}\n")
        try:
            assert type(importlib.import_module("halfway").__spec__) is ModuleSpec
        except ZeroDivisionError:
            seen.append("failed")
        return seen

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "start", start, raising=False)
    yield run
    sys.modules.pop("halfway", None)
    for watch in watches:
        watch.close()


@pytest.mark.parametrize(
    ("last_line", "at_the_end"),
    [
        ("late = 1", [True, True]),
        ("late = watches[0].close()", [True]),
        ("late = 1 / 0", ["failed"]),
    ],
)
def test_its_action_runs_again_when_the_import_has_ended(halfway, last_line, at_the_end):
    assert halfway(last_line) == [False, False, *at_the_end]
