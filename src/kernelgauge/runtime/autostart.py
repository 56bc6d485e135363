"""Starts the runtime that the environment asks for, and reports on it when the process ends."""

import atexit
import logging
import os
import sys
from pathlib import Path
from typing import Any

from kernelgauge.dataset.traceset import default_root
from kernelgauge.errors import KernelgaugeError
from kernelgauge.formats.reading import parse
from kernelgauge.runtime.applying.applier import Applier
from kernelgauge.runtime.applying.winners import Winners
from kernelgauge.runtime.config import LAUNCH_VARIABLE, Launch, apply_registry, tracing_registry
from kernelgauge.runtime.tracing.tracer import Tracer

_log = logging.getLogger("kernelgauge")


def start_for(variable: str) -> None:
    """A device is prepared at its first call: only then is it known which one a process uses."""
    if LAUNCH_VARIABLE in os.environ:
        _label_warnings()
    router: Applier | Tracer
    try:
        root = default_root().absolute()
        launch = parse(Launch, os.environ.get(LAUNCH_VARIABLE, "{}"), LAUNCH_VARIABLE)
        if variable == "FIB_ENABLE_APPLY":
            router = Applier(root, _winners(root, launch))
        else:
            router = Tracer(root, tracing_registry(launch.tracing), launch.targets)
    except (KernelgaugeError, OSError) as error:
        _log.warning("%s has no effect: %s", variable, error)
        return
    router.start()
    if launch.reports:
        atexit.register(_report, router)


def _label_warnings() -> None:
    """Without a label, they would look like the program's warnings."""
    if not _log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("kernelgauge: warning: %(message)s"))
        _log.handlers, _log.propagate = [handler], False


def _winners(root: Path, launch: Launch) -> Winners:
    level = _log.level
    if launch.applying:  # the command has opened the dataset, and given its warnings
        _log.setLevel(logging.ERROR)
    try:
        return Winners(root, apply_registry(launch.applying), launch.lock)
    finally:
        _log.setLevel(level)


def _report(router: Applier | Tracer) -> None:
    if isinstance(router, Tracer):
        router.flush()
        lines = [
            *router.summary(),
            f"calls traced: {router.calls}; new workloads: {router.workloads}",
        ]
    else:
        lines = [_hits_and_misses(*item) for item in router.stats().items()]
    for line in lines or ["no call was of a kind that has a winner"]:
        print(f"kernelgauge: {line}", file=sys.stderr)


def _hits_and_misses(name: str, stats: dict[str, Any]) -> str:
    reasons = "".join(f"; {reason}: {count}" for reason, count in stats["reasons"].items())
    return (
        f"{name}: {stats['hits']} of {stats['hits'] + stats['misses']} calls got a kernel{reasons}"
    )
