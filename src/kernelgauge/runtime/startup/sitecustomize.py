"""Python runs this at start-up. It patches the libraries once the program imports torch."""

import atexit
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def _launch() -> dict[str, Any]:
    """What the command has asked for. Its class would be slow to import in every process."""
    return dict(json.loads(os.environ.get("_KERNELGAUGE_LAUNCH", "{}")))


def _patch(torch: object) -> None:
    # The program may be half way through importing kernelgauge, so the rest waits for a call.
    from kernelgauge.runtime.adapters.patching import set_adapters
    from kernelgauge.runtime.capturing.targets import set_targets
    from kernelgauge.runtime.capturing.uncompiled import before_compile, run_eagerly
    from kernelgauge.runtime.dispatch import read_environment
    from kernelgauge.runtime.switch import switch
    from kernelgauge.runtime.tracing import sigterm

    targets, measuring = _launch().get("targets", ()), _launch().get("measuring")
    is_tracing = os.environ.get("FIB_ENABLE_TRACING") == "1"
    is_applying = os.environ.get("FIB_ENABLE_APPLY") == "1"
    switch.read_environment = read_environment
    set_adapters(lambda family: is_applying or (is_tracing and not targets))
    if (is_tracing and targets) or (measuring and measuring["eagerly"]):
        run_eagerly()
    if measuring:
        _measure(measuring)
    set_targets(targets)
    if is_applying:  # starting removes adapters, which must not change while they are traced
        before_compile(read_environment)
    if is_tracing:
        sigterm.set_handler()


def _measure(settings: dict[str, Any]) -> None:
    from kernelgauge.runtime.measuring.steps import StepWatch, seed

    @functools.cache
    def observer(process: int) -> Any:
        from kernelgauge.runtime.measuring.observer import Observer

        return Observer(Path(settings["folder"]), settings["profiles"])

    seed()
    StepWatch(lambda step: observer(os.getpid())(step), settings["step"], settings["eagerly"])


def _report_no_calls() -> None:
    """Child processes report only calls that they saw. The main process also reports none."""
    is_program = os.environ.get("_KERNELGAUGE_REPORTER") == str(os.getpid())
    if is_program and "kernelgauge.runtime.autostart" not in sys.modules:  # a call imports it
        seen = "linear without a bias, rms_norm, Llama-family modules, FlashInfer or apply"
        if targets := _launch().get("targets"):
            seen = f"{', '.join(targets)}; a target is MODULE:NAME, where that is defined"
        print(f"kernelgauge: the main process made no call of {seen}", file=sys.stderr)


def _run_shadowed_sitecustomize() -> None:
    """Python imports only the first on its path, so the environment's would be skipped."""
    folder = Path(__file__).parent
    others = [entry for entry in sys.path if Path(entry) != folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    try:
        _run_shadowed_sitecustomize()
    finally:
        if importlib.util.find_spec("kernelgauge"):
            from kernelgauge.import_watch import ImportWatch

            ImportWatch().on_import("torch", _patch)
            atexit.register(_report_no_calls)
        elif importlib.util.find_spec("torch"):
            remedy = "so its calls are left alone; install it there"
            print(f"kernelgauge: is not installed for {sys.executable}, {remedy}", file=sys.stderr)


if __name__ == "sitecustomize":
    _start()
