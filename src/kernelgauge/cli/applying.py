"""`trace`, `apply`, `explain` and `lock`."""

import json
import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from kernelgauge.cli.console import show, tell
from kernelgauge.cli.hotspots import find
from kernelgauge.cli.measured_program import require_program
from kernelgauge.cli.settings import fields_given, naming_the_flag
from kernelgauge.dataset.traceset import TraceSet
from kernelgauge.dataset.writing import save_file
from kernelgauge.errors import InputError
from kernelgauge.runtime.capturing.bindings import targets_of
from kernelgauge.runtime.choosing import explanation
from kernelgauge.runtime.choosing.decisions import Decision, decide, hardware_in
from kernelgauge.runtime.choosing.rows import LOCK_NAME, lock_agrees, lock_text
from kernelgauge.runtime.config import (
    ApplyConfig,
    ApplyConfigRegistry,
    Launch,
    TracingConfigRegistry,
    checked_targets,
    environment_for,
    one_call_per_size,
)
from kernelgauge.runtime.tracing.folder import make_folder

_log = logging.getLogger(__name__)
T = TypeVar("T")


def trace(arguments: Namespace) -> None:
    require_program(arguments.program)
    targets = checked_targets(arguments.target or ())
    make_folder(arguments.dataset)
    if arguments.top:
        if not (best := find(arguments.program).ranking.top(arguments.top)):
            raise InputError('no module of this program can be captured; "hotspots" says why')
        targets = checked_targets([*targets, *best])
    config = one_call_per_size()
    config.filter_policy = arguments.keep or config.filter_policy
    config.input_dump_policy = arguments.dump or config.input_dump_policy
    configs = TracingConfigRegistry(per_definition=_for_selected(arguments, config))
    _become_program(arguments, Launch(tracing=configs, targets=targets))


def apply(arguments: Namespace) -> None:
    _become_program(arguments, launch_with_winners(arguments, arguments.lock)[0])


def launch_with_winners(arguments: Namespace, lock: Path | None) -> tuple[Launch, Any]:
    """How to start the program with the dataset's winners, and those."""
    require_program(arguments.program)
    launch = Launch(applying=_apply_configs(arguments), lock=lock and lock.absolute())
    if not arguments.dataset.exists():  # fail before the slow import of torch
        raise InputError(f"{arguments.dataset}: is not a folder; name a dataset's top folder")
    # Compiling here fills the caches, so each of the program's processes only loads.
    # Imported late: it loads torch, which the other commands here don't need.
    winners = import_module("kernelgauge.runtime.applying.winners").Winners(
        arguments.dataset.absolute(), launch.applying, launch.lock
    )
    _require_known_names(arguments, winners.definitions)
    winners.prepare_current()
    launch.targets = targets_of(arguments.dataset, winners.won)
    if not winners.rows:
        _log.warning('there are no results to choose from; make them with "kernelgauge run"')
    elif not winners.won:
        _log.warning('no kernel wins in this dataset; "kernelgauge explain" says why')
    return launch, winners


def explain(arguments: Namespace) -> None:
    dataset, decisions = _decide(arguments)
    rows = [decision.row for decision in decisions]
    calls = explanation.calls_seen(dataset, rows)
    if arguments.json:
        for decision, count in zip(decisions, calls, strict=True):
            print(json.dumps(explanation.as_data(decision, count)))
    else:
        show(explanation.render(dataset, decisions, calls), sys.stdout)
    pinned = arguments.dataset / LOCK_NAME
    if pinned.exists() and not lock_agrees(pinned, dataset, rows):
        _log.warning('apply goes by %s, which chooses otherwise; run "kernelgauge lock"', pinned)


def lock(arguments: Namespace) -> None:
    rows = [decision.row for decision in _decide(arguments)[1]]
    path = arguments.output or arguments.dataset / LOCK_NAME
    save_file(path, lock_text(rows).encode())
    won = sum(bool(row.picks()) for row in rows)
    tell(f"{path}: pins {len(rows)} sizes, of which {won} get a kernel")


def _apply_configs(arguments: Namespace) -> ApplyConfigRegistry:
    with naming_the_flag():
        config = ApplyConfig(**fields_given(ApplyConfig, arguments))
    return ApplyConfigRegistry(per_definition=_for_selected(arguments, config))


def _for_selected(arguments: Namespace, config: T) -> dict[str, T]:
    return dict.fromkeys(arguments.definitions or ["*"], config)


def _require_known_names(arguments: Namespace, known: Collection[str]) -> None:
    for pattern in arguments.definitions or ():
        selection = ApplyConfigRegistry(per_definition={pattern: ApplyConfig()})
        if not any(map(selection.get, known)):
            raise InputError(f'the dataset has no definition "{pattern}"; check its name')


def _decide(arguments: Namespace) -> tuple[TraceSet, list[Decision]]:
    configs, dataset = _apply_configs(arguments), TraceSet.from_path(arguments.dataset)
    _require_known_names(arguments, dataset.definitions)
    measured = hardware_in(dataset)
    if not measured:
        raise InputError(f'{arguments.dataset}: has no results; make them with "kernelgauge run"')
    for name in arguments.hardware or ():
        if name not in measured and not arguments.other_hardware:
            raise InputError(
                f'--hardware: "{name}" has no results; add --other-hardware, '
                f"or name one of {', '.join(measured)}"
            )
    return dataset, decide(dataset, sorted(set(arguments.hardware or measured)), configs)


def _become_program(arguments: Namespace, launch: Launch) -> None:
    """The program takes over this process, so signals and the exit status are its own."""
    launch.reports = _log.isEnabledFor(logging.INFO)
    environment = environment_for(arguments.dataset, launch)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(arguments.program[0], arguments.program, environment)
    except OSError as error:
        raise InputError(f'"{arguments.program[0]}" can\'t be run ({error.strerror})') from None
