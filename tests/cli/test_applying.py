"""What `apply` says before it starts the program. tests/runtime has the rest."""

import os
import signal

import pytest
from making import dataset

from kernelgauge.cli.main import main


@pytest.fixture
def started(monkeypatch):
    programs = []
    monkeypatch.setattr(os, "execvpe", lambda *call: programs.append(call[1]))
    monkeypatch.setattr(signal, "signal", lambda *call: None)
    return programs


def test_a_dataset_without_results_is_named_as_such(tmp_path, capfd, started):
    dataset(tmp_path)
    assert main(["apply", str(tmp_path), "--definitions", "dou*", "--", "true"]) == 0
    assert 'make them with "kernelgauge run"' in capfd.readouterr().err and started == [["true"]]


def test_a_pattern_that_would_select_nothing_is_refused(tmp_path, capfd, started):
    dataset(tmp_path)
    assert main(["apply", str(tmp_path), "--definitions", "doubl?", "--", "true"]) == 2
    assert 'no definition "doubl?"' in capfd.readouterr().err and not started
