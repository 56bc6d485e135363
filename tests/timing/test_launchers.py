"""Watching all CUDA calls can begin while another thread makes them."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kernelgauge.timing import launchers
from kernelgauge.timing.launchers import LaunchWatch


def test_no_two_threads_switch_cuptis_callbacks_at_once(monkeypatch):
    watch, log = LaunchWatch(), []

    def call_cuda():
        watch._callback(None, 2, 17, ctypes.pointer(launchers._ApiCall(function=b"cudaGetDevice")))

    def enable_domain(*_):
        log.append("enabling")
        with ThreadPoolExecutor() as other:
            other.submit(call_cuda)
        log.append("enabled")

    cupti = SimpleNamespace(
        cuptiSubscribe=lambda *_: 0,
        cuptiUnsubscribe=lambda _: 0,
        cuptiEnableDomain=enable_domain,
        cuptiEnableCallback=lambda is_on, *_: is_on or log.append("disabled"),
    )
    monkeypatch.setattr(launchers, "tracer", lambda: SimpleNamespace(library=cupti))
    with watch.watching():
        assert watch.watch_calls(print)
        call_cuda()
    assert log == ["enabling", "enabled", "enabling", "enabled", "disabled"]


WATCHING = """
import torch
from concurrent.futures import ThreadPoolExecutor
from kernelgauge.timing.launchers import LaunchWatch

watch, ones, told = LaunchWatch(), torch.ones(1, device="cuda"), []
with watch.watching(), ThreadPoolExecutor() as other:
    arming = other.submit(watch.watch_calls, told.append)
    while not arming.done():
        ones.mul(1).cpu()
    assert arming.result()
    for work in [lambda: ones.mul_(1), ones.cpu] * 1000:
        told.clear()
        work()
        assert told
"""


@pytest.mark.gpu
def test_launches_and_copies_are_told_of_however_many_there_are():
    """In a new process: CUPTI allows one subscriber, and torch.profiler never unsubscribes."""
    done = subprocess.run([sys.executable, "-c", WATCHING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
