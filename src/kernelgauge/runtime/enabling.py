"""Turns applying and tracing on and off."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kernelgauge.dataset.traceset import default_root
from kernelgauge.runtime import routers
from kernelgauge.runtime.applying.applier import Applier
from kernelgauge.runtime.applying.winners import Winners
from kernelgauge.runtime.config import (
    ApplyConfig,
    ApplyConfigRegistry,
    TracingConfig,
    TracingConfigRegistry,
    apply_registry,
    checked_targets,
    tracing_registry,
)
from kernelgauge.runtime.dispatch import read_environment
from kernelgauge.runtime.tracing.tracer import Tracer

_Path = str | os.PathLike[str] | None


def enable_apply(
    dataset_path: _Path = None,
    apply_config: ApplyConfig | ApplyConfigRegistry | Mapping[str, ApplyConfig] | None = None,
    *,
    lock: _Path = None,
) -> Applier:
    """Choose, build and warm up the winners, and send calls to them from now on."""
    read_environment()  # what it starts lies under this runtime, and outlasts it
    pinned = Path(lock) if lock else None
    root = _root(dataset_path)
    winners = Winners(root, apply_registry(apply_config), pinned)
    winners.prepare_current()
    applier = Applier(root, winners)
    applier.start()
    return applier


def enable_tracing(
    dataset_path: _Path = None,
    tracing_config: TracingConfig
    | TracingConfigRegistry
    | Mapping[str, TracingConfig]
    | None = None,
    *,
    targets: Iterable[str] = (),
) -> Tracer:
    """Record calls as the dataset's workloads from now on. A missing folder is made.

    `targets` names modules and functions to capture, as `MODULE:NAME`, in place of the adapters.
    """
    read_environment()
    tracer = Tracer(_root(dataset_path), tracing_registry(tracing_config), checked_targets(targets))
    tracer.start()
    return tracer


def disable_apply() -> None:
    """Stop the runtime that was enabled last, if any."""
    _stop_last(Applier)


def disable_tracing() -> None:
    """Stop the runtime that was enabled last, if any, and write what it kept."""
    _stop_last(Tracer)


def apply_stats() -> dict[str, dict[str, Any]]:
    """The active runtime's hits and misses, for each definition."""
    router = routers.active()
    return router.stats() if isinstance(router, Applier) else {}


def _stop_last(kind: type[Applier | Tracer]) -> None:
    read_environment()
    if started := routers.started(kind):
        started[-1].stop()


def _root(path: _Path) -> Path:
    return (Path(path) if path else default_root()).absolute()
