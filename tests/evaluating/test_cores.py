"""The judge and a candidate take turns on one core, and no user's code is held to it."""

import contextlib
import os
import socket
import threading

import pytest
from making import dataset, definition, evaluate, solution

from kernelgauge.backends.base import Arena
from kernelgauge.backends.cpu import CpuBackend
from kernelgauge.evaluating.messages import Build, Order
from kernelgauge.evaluating.pool import Pool
from kernelgauge.evaluating.processes.launching import ForkServer
from kernelgauge.formats import Settings
from kernelgauge.timing.cores import current_core, pinned_to, spin_until_readable

CORES = os.sched_getaffinity(0)
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="a pin shows only among several cores")
ON_ALL_CORES = f"""
import os
assert os.sched_getaffinity(0) == {CORES}
def run(x):
    assert os.sched_getaffinity(0) == {CORES}
    return x + x
"""


def test_threads_are_pinned_within_and_free_afterwards_even_on_an_error():
    done, core, gone = threading.Event(), max(CORES), 2**31 - 1
    other = threading.Thread(target=done.wait, daemon=True)
    other.start()
    ids = other.native_id, threading.get_native_id()
    with contextlib.suppress(KeyError), pinned_to(core, gone, *ids):
        within = current_core(), *map(os.sched_getaffinity, ids)
        raise KeyError
    assert within == (core, {core}, {core})
    assert [*map(os.sched_getaffinity, ids)] == [CORES, CORES]
    done.set()


@pytest.mark.parametrize("core", [None, -1, max(CORES) + 4096])
def test_a_core_that_cant_be_had_changes_nothing(core):
    with pinned_to(core):
        assert os.sched_getaffinity(0) == CORES


def test_spinning_ends_by_itself_or_with_a_message_which_it_leaves():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        spin_until_readable(ours, 0.001)
        theirs.send(b"job")
        spin_until_readable(ours, float("inf"))
        assert ours.recv(8) == b"job"


@pytest.fixture
def candidate(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(ForkServer()) as server:
        arena = Arena(CpuBackend(), 4096)
        arena.resize(0)
        pool = Pool(server.requests, arena, 1, shares_a_core=True)
        handle = pool.acquire("run", may_be_reused=True)
        handle.allow(60)
        yield handle
        pool.kill()


def loading(source):
    return Order(
        build=Build(definition=definition(), solution=solution(source), settings=Settings())
    )


def test_a_candidate_wakes_on_one_core_and_its_solution_has_those_that_it_chose(candidate):
    pid, chosen = candidate.wait_until_ready().pid, {min(CORES)}
    candidate.pause()
    candidate.send(loading(ON_ALL_CORES))
    assert len(os.sched_getaffinity(pid)) == 1
    candidate.pause(False)
    candidate.receive()
    assert os.sched_getaffinity(0) == CORES
    assert candidate.unload() is None

    candidate.ask(loading(f"{ON_ALL_CORES}os.sched_setaffinity(0, {chosen})"))
    with pinned_to(max(CORES)):
        candidate.ask(Order())
    assert os.sched_getaffinity(pid) == chosen
    assert candidate.unload() == "it changed the scheduling"


def test_a_reference_and_its_solutions_have_all_cores_in_every_call(tmp_path, device):
    solutions = [solution(f"{ON_ALL_CORES}# {name}", name) for name in ("first", "second")]
    tasks = dataset(tmp_path, *solutions, definition(ON_ALL_CORES))
    found = evaluate(tasks, device)
    assert [results[0].status for results in found.values()] == ["PASSED", "PASSED"]
