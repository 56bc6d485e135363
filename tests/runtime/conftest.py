import gc
import os
import signal
import subprocess

import pytest
import torch

from kernelgauge.runtime import routers
from kernelgauge.runtime.switch import Switch, switch


@pytest.fixture
def unread(monkeypatch):
    """Calling it makes the environment unread, as in a new process."""

    def reset():
        for name, fresh in vars(Switch()).items():
            monkeypatch.setattr(switch, name, fresh)

    return reset


@pytest.fixture
def told(monkeypatch, caplog):
    """What each program that `trace` or `apply` starts has written to its standard error."""

    def execvpe(program, words, environment):
        texts.append(subprocess.run(words, env=environment, capture_output=True, text=True).stderr)

    texts = []
    caplog.set_level("INFO", "kernelgauge")
    monkeypatch.setattr(os, "execvpe", execvpe)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    return texts


@pytest.fixture(autouse=True)
def nothing_stays_enabled():
    yield
    left = routers.active()
    while routers.active():
        routers.active().stop()
    assert left is None


@pytest.fixture(autouse=True)
def notices_reach_caplog(monkeypatch):
    """A command that runs in this process sends them to the terminal instead."""
    monkeypatch.setattr("kernelgauge.cli.console.show_notices", lambda level: None)


@pytest.fixture(autouse=True)
def fewer_collections():
    """Importing transformers and the compiler would spend seconds on them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*thresholds)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, each tiny operator would wait for its other threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
