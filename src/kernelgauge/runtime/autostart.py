"""Starts the runtime that the environment asks for, and reports on it when the process ends."""

import atexit
import logging
import os
import sys

from kernelgauge.dataset.traceset import default_root
from kernelgauge.errors import KernelgaugeError
from kernelgauge.formats.reading import parse
from kernelgauge.runtime import stack
from kernelgauge.runtime.applying.applier import Applier
from kernelgauge.runtime.applying.winners import Winners
from kernelgauge.runtime.config import apply_registry, tracing_registry
from kernelgauge.runtime.launching import LAUNCH_VARIABLE, Launch
from kernelgauge.runtime.tracing.tracer import Tracer

_log = logging.getLogger(__name__)


def start_for(variable: str) -> None:
    """A device is prepared at its first call: only then is it known which one a process uses."""
    router: Applier | Tracer
    try:
        root = default_root().absolute()
        launch = parse(Launch, os.environ.get(LAUNCH_VARIABLE, "{}"), LAUNCH_VARIABLE)
        if variable == "FIB_ENABLE_APPLY":
            router = Applier(Winners(root, apply_registry(launch.applying), launch.lock))
        else:
            router = Tracer(root, tracing_registry(launch.tracing))
    except (KernelgaugeError, OSError) as error:
        _log.warning("%s has no effect: %s", variable, error)
        return
    stack.start(router)
    if launch.reports:
        atexit.register(_report, router)


def _report(router: Applier | Tracer) -> None:
    if isinstance(router, Tracer):
        router.flush()
        lines = [f"traced {router.calls} calls, and stored {router.workloads} new workloads"]
    else:
        lines = [
            f"{name}: {own['hits']} hits, {own['misses']} misses"
            + "".join(f"; {count} {reason}" for reason, count in own["reasons"].items())
            for name, own in router.ways.stats().items()
        ]
    for line in lines:
        print(f"kernelgauge: {line}", file=sys.stderr)
