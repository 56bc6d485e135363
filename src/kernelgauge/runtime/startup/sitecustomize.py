"""Python runs this at start-up. It patches the libraries once the program imports torch."""

import atexit
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def _patch(torch: object) -> None:
    # The program may be half way through importing kernelgauge, so the rest waits for a call.
    from kernelgauge.runtime.adapters.patching import set_adapters
    from kernelgauge.runtime.capturing.targets import set_targets
    from kernelgauge.runtime.capturing.uncompiled import run_eagerly
    from kernelgauge.runtime.dispatch import read_environment
    from kernelgauge.runtime.switch import switch
    from kernelgauge.runtime.tracing import sigterm

    switch.read_environment = read_environment
    targets = os.environ.get("_KERNELGAUGE_TARGETS", "").split()
    is_tracing = os.environ.get("FIB_ENABLE_TRACING") == "1"
    set_adapters(lambda family: not (targets and is_tracing))
    set_targets(targets)
    if is_tracing and targets:
        run_eagerly()
    if is_tracing:
        sigterm.set_handler()


def _report_no_calls() -> None:
    """Child processes report only calls that they saw. The main process also reports none."""
    is_program = os.environ.get("_KERNELGAUGE_REPORTER") == str(os.getpid())
    if is_program and "kernelgauge.runtime.autostart" not in sys.modules:  # a call imports it
        seen = "linear without a bias, rms_norm, Llama-family modules, FlashInfer or apply"
        if targets := os.environ.get("_KERNELGAUGE_TARGETS", "").split():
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
