"""Runs functions in new processes, which start together and then take turns."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_fresh_processes(function, arguments):
    """`function(argument)` for each. None begins until all have done their imports."""
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(arguments)), context.Lock())
    with ProcessPoolExecutor(len(arguments), context, _keep, shared) as pool:
        return list(pool.map(_in_turn, [function] * len(arguments), arguments))


def _keep(barrier, lock):
    global _barrier, _lock
    _barrier, _lock = barrier, lock


def _in_turn(function, argument):
    _barrier.wait()
    try:
        with _lock:
            return function(argument)
    finally:
        _barrier.wait()  # ending a CUDA context would disturb the next one's turn
