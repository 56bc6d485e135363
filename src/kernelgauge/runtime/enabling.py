"""Turns applying and tracing on and off, from code or from the environment."""

import atexit
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelgauge.dataset.traceset import default_root
from kernelgauge.errors import KernelgaugeError
from kernelgauge.formats.reading import parse
from kernelgauge.runtime import config
from kernelgauge.runtime.applying import ApplyRuntime
from kernelgauge.runtime.calls import read_environment, switch
from kernelgauge.runtime.config import (
    ApplyConfig,
    ApplyConfigRegistry,
    TracingConfig,
    TracingConfigRegistry,
    as_registry,
)
from kernelgauge.runtime.launching import VARIABLE, Launch, make_folder
from kernelgauge.runtime.session import latest
from kernelgauge.runtime.table import LOCK_NAME
from kernelgauge.runtime.tracing import TracingRuntime

_log = logging.getLogger(__name__)
_Path = str | os.PathLike[str] | None


def enable_apply(
    dataset_path: _Path = None,
    apply_config: ApplyConfig | ApplyConfigRegistry | Mapping[str, ApplyConfig] | None = None,
    *,
    lock: _Path = None,
) -> ApplyRuntime:
    """Choose, build and warm up the winners, and send calls to them from now on."""
    read_environment()  # what it starts lies under this runtime, and outlasts it
    runtime = _apply_runtime(dataset_path, apply_config, lock)
    runtime.prepare()
    runtime.start()
    return runtime


def enable_tracing(
    dataset_path: _Path = None,
    tracing_config: TracingConfig
    | TracingConfigRegistry
    | Mapping[str, TracingConfig]
    | None = None,
) -> TracingRuntime:
    """Record calls as the dataset's workloads from now on. A missing folder is made."""
    read_environment()
    configs = as_registry(tracing_config, config.get_full_configs(), TracingConfig)
    runtime = TracingRuntime(make_folder(_root(dataset_path)), configs)
    runtime.start()
    return runtime


def disable_apply() -> None:
    """Stop the runtime that was enabled last, if any."""
    read_environment()
    if runtime := latest(ApplyRuntime):
        runtime.stop()


def disable_tracing() -> None:
    """Stop the runtime that was enabled last, if any, and write what it kept."""
    read_environment()
    if runtime := latest(TracingRuntime):
        runtime.stop()


def apply_stats() -> dict[str, dict[str, Any]]:
    """The active runtime's hits and misses, for each definition."""
    return switch.session.stats() if isinstance(switch.session, ApplyRuntime) else {}


def _root(path: _Path) -> Path:
    return (Path(path) if path else default_root()).absolute()


def _apply_runtime(path: _Path, apply_config: object, lock: _Path) -> ApplyRuntime:
    root = _root(path)
    configs = as_registry(apply_config, config.get_default_registry(), ApplyConfig)
    pinned = Path(lock) if lock else root / LOCK_NAME
    return ApplyRuntime(root, pinned if lock or pinned.exists() else None, configs)


def from_environment(variable: str) -> None:
    """A device is prepared at its first call: only then is it known which one a process uses."""
    runtime: ApplyRuntime | TracingRuntime
    try:
        launch = parse(Launch, os.environ.get(VARIABLE, "{}"), VARIABLE)
        if variable == "FIB_ENABLE_APPLY":
            runtime = _apply_runtime(None, launch.applying, launch.lock)
            runtime.start()
        else:
            runtime = enable_tracing(None, launch.tracing)
    except (KernelgaugeError, OSError) as error:
        _log.warning("%s has no effect: %s", variable, error)
        return
    if launch.reports:
        atexit.register(_report, runtime)


def _report(runtime: ApplyRuntime | TracingRuntime) -> None:
    if isinstance(runtime, TracingRuntime):
        runtime.flush()
        lines = [f"traced {runtime.calls} calls, and stored {runtime.workloads} new workloads"]
    else:
        lines = [
            f"{name}: {own['hits']} hits, {own['misses']} misses"
            + "".join(f"; {count} {reason}" for reason, count in own["reasons"].items())
            for name, own in runtime.stats().items()
        ]
    for line in lines:
        print(f"kernelgauge: {line}", file=sys.stderr)
