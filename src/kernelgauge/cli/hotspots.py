"""`hotspots`: where a program's time goes, and what kernels could gain."""

import json
import logging
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from kernelgauge.cli.console import show
from kernelgauge.cli.measured_program import measured, require_program
from kernelgauge.errors import InputError
from kernelgauge.formats.measurement import format_time
from kernelgauge.report.output import Column, Report, Section, as_text, plain
from kernelgauge.runtime.config import Launch
from kernelgauge.runtime.measuring.log import Log
from kernelgauge.runtime.measuring.ranking import Ranking, Row, is_host_bound, rank, wall_ms

_VERSION = 1
_MOST_ROWS = 15
_MOST_REASONS = 5
_log = logging.getLogger(__name__)
_PERCENT = "{:.1%}".format
_COLUMNS = [
    Column("module", "module"),
    Column("size", "size"),
    Column("region", "within"),
    Column("calls", "calls", str),
    Column("call_ms", "each", format_time),
    Column("share", "share", _PERCENT),
    Column("of_limit", "of limit", "{:.0%}".format),
    Column("bound", "bound"),
    Column("most_saved", "most to save", _PERCENT),
]


class Found(NamedTuple):
    ranking: Ranking
    log: Log
    """Of the program as it is."""


def find(program: Sequence[str]) -> Found:
    """A program that compiles runs a second time, eagerly: only then can its modules be seen."""
    require_program(program)
    with measured(program, Path(), Launch(), profiles=True) as (log, _):
        profiled = log
    if any(step.is_compiled for step in log.steps):
        with measured(program, Path(), Launch(), profiles=True, eagerly=True) as (profiled, _):
            pass
    for problem in profiled.problems:
        _log.warning("%s", problem)
    # Imported late: it loads torch. The program has ended, so the device is free to be measured.
    limits = import_module("kernelgauge.runtime.measuring.limits")
    ranking = rank(profiled, limits.limit_on(profiled.gpu))
    if not ranking.device_ms:
        raise InputError("the profiler saw no operator within a torch.nn.Module of this program")
    return Found(ranking, log)


def hotspots(arguments: Namespace) -> None:
    ranking, log = find(arguments.program)
    whole_ms, steps = wall_ms(log), ranking.steps + ranking.unprofiled_steps
    whole_ms = whole_ms and whole_ms * ranking.steps / steps
    device_ms, on_gpu = ranking.device_ms, log.gpu is not None
    is_compiled = any(step.is_compiled for step in log.steps)
    lost = {reason: time_ms / device_ms for reason, time_ms in ranking.uncaptured_ms.items()}
    host_bound = is_host_bound(device_ms, whole_ms, on_gpu) if whole_ms else None
    data = {
        "version": _VERSION,
        "host_bound": host_bound,
        "remedy": _remedy(on_gpu, is_compiled) if host_bound else None,
        "compiled": is_compiled,
        "steps": ranking.steps,
        "unprofiled_steps": ranking.unprofiled_steps,
        "wall_ms": whole_ms,
        "device_ms": device_ms,
        "captured_share": 1 - sum(lost.values()),
        "uncaptured_share": sum(lost.values()),
        "uncaptured": lost,
        "rows": [_as_data(row, device_ms) for row in ranking.rows],
    }
    if arguments.json:
        print(json.dumps(data))
        return
    if host_bound and whole_ms:
        busy = f"only {device_ms / whole_ms:.0%} of a step is spent in the device's operators"
        show([plain(f"The host is the limit: {busy}. {data['remedy']}\n", "bold")], sys.stdout)
    show(as_text(_report(data)), sys.stdout)


def _remedy(on_gpu: bool, is_compiled: bool) -> str:
    if not on_gpu:
        return f"Use {'' if is_compiled else 'torch.compile or '}larger batches before any kernel."
    if is_compiled:
        return 'Use mode="reduce-overhead", remove graph breaks, and keep shapes static first.'
    return 'Use CUDA graphs first, as by torch.compile(mode="reduce-overhead") with a static cache.'


def _as_data(row: Row, device_ms: float) -> dict[str, Any]:
    return {
        "target": row.target,
        "size": row.size,
        "within": row.within,
        "calls": row.calls,
        "time_ms": row.time_ms,
        "share": row.time_ms / device_ms,
        "limit_ms": row.limit_ms,
        "of_limit": None if row.limit_ms is None else row.limit_ms / row.time_ms,
        "bound": row.bound,
        "most_saved": None if row.gain_ms is None else row.gain_ms / device_ms,
    }


def _report(data: dict[str, Any]) -> Report:
    def section(title: str, is_within: bool) -> Section:
        rows = [
            row
            | {"module": _short(row["target"]), "region": _short(row["within"] or "")}
            | {"call_ms": row["time_ms"] / row["calls"]}
            for row in data["rows"]
            if bool(row["within"]) == is_within
        ]
        more = f" (the first {_MOST_ROWS} of {len(rows)})" if len(rows) > _MOST_ROWS else ""
        return Section(title + more, _COLUMNS if rows else (), rows[:_MOST_ROWS])

    report = Report("hotspots", (), [section("Regions", False), section("Within them", True)])
    share = _PERCENT(data["uncaptured_share"])
    report.notes.append(f"{share} of the time is in no region, and can't be captured.")
    lost = [*data["uncaptured"].items()][:_MOST_REASONS]
    report.notes += [f"  {share:5.1%}  {reason}" for reason, share in lost]
    report.notes.append(
        f"Shares are of {format_time(data['device_ms'])} in the device's operators, "
        f"over {data['steps']} forward passes."
    )
    if data["unprofiled_steps"]:
        report.notes.append(f"{data['unprofiled_steps']} passes of other sizes are left out.")
    if data["compiled"]:
        report.notes.append("Each region was compiled by itself; the rest has its eager time.")
    if data["rows"]:
        target = data["rows"][0]["target"]
        report.notes.append(
            f"Capture the first with: kernelgauge trace DATASET --target {target} -- ..."
        )
    return report


def _short(target: str) -> str:
    return target.rpartition(":")[2]
