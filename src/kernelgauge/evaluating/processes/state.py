"""Whether a candidate's process is as it started, so that it can serve the next solution.

This catches what solutions do by accident or to gain time. It runs in their process, so code that
is written to defeat it can; `--use-isolated-runner` is for such code.
"""

import contextlib
import functools
import gc
import os
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch

from kernelgauge.backends.base import Backend
from kernelgauge.evaluating.processes.namespaces import ABSENT, Namespaces

_MOST_GROWTH_BYTES = 1 << 30  # the libraries' own kernels take hundreds of MB once they are used
_PARALLEL_ELEMENTS = 1 << 22
_TRITON_LAUNCHER = "__triton_launcher"  # a small library for each kernel's signature
# Python's caches, and the counter behind torch's hooks.
_HARMLESS = {"__annotations__", "__slotnames__", "__warningregistry__", "next_id"}
_modules: dict[str, ModuleType] = {}
_namespaces = Namespaces()


def note_new_modules() -> list[str]:
    """Snapshot the attributes of newly imported modules, and return the modules' names.

    That takes 0.15 s for torch, so the fork server does it once and its children inherit it.
    """
    names = sorted(sys.modules.keys() - _modules.keys() - {_TRITON_LAUNCHER})
    imported = {name: sys.modules[name] for name in names}
    _modules.update(imported)
    _namespaces.add(imported)
    return names


class ProcessState:
    """Made before any solution is loaded."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        torch.ones(_PARALLEL_ELEMENTS, dtype=torch.uint8, device="cpu")  # starts torch's threads
        self._generators = [(g, g.get_state()) for g in backend.generators()]
        self._settings = self._read_settings()
        self._resident_bytes = psutil.Process().memory_info().rss
        self._libraries = _libraries()
        # Start-up has changed some modules since the fork server's snapshot. Note those again, or
        # the first solution would be blamed, and their new classes would go unwatched.
        changed = [change.module for change in _namespaces.take_changes()]
        for name in (*changed, *_replaced_modules()):
            _modules.pop(name, None)
        note_new_modules()
        gc.freeze()  # or each collection would walk the copies

    def restore(self) -> str | None:
        """Once a solution is unloaded, put back what all of them change: the random generators
        and the allocator's cache. Returns what else differs, if anything does.
        """
        for generator, state in self._generators:
            generator.set_state(state)
        difference = next(self._differences(), None)
        self._backend.release_memory()
        if psutil.Process().memory_info().rss > self._resident_bytes + _MOST_GROWTH_BYTES:
            return difference or "it left memory in use"
        return difference

    def _differences(self) -> Iterator[str]:
        for module, owner, key, old, new in _namespaces.take_changes():
            if not _is_lazy(module, key, old, new):
                yield f"it changed {owner}.{key}"
        for name in _replaced_modules():
            yield f"it replaced the module {name}"
        for name in note_new_modules():
            if not _is_standard(name):
                yield f"it imported {name}"
        # Native code keeps state that can't be seen from here, such as cuDNN's choice of kernels.
        for path in sorted(_libraries() - self._libraries):
            if not (Path(path).name.startswith(_TRITON_LAUNCHER) or "/lib-dynload/" in path):
                yield f"it loaded {Path(path).name}"
        for name, value in self._read_settings().items():
            if value != self._settings[name]:
                yield f"it changed {name}"

    def _read_settings(self) -> dict[str, object]:
        signals = signal.valid_signals()
        limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
        return {
            **torch_settings(),
            **self._backend.state(),
            # Each build is given its own folder for extensions.
            "the environment": {**os.environ, "TORCH_EXTENSIONS_DIR": ""},
            "the working folder": os.getcwd(),  # noqa: PTH109
            "the import path": [*sys.path, *sys.meta_path, *sys.path_hooks],
            "the threads": (len(os.listdir("/proc/self/task")), threading.active_count()),  # noqa: PTH208
            "the child processes": _has_children(),
            "the scheduling": (os.sched_getaffinity(0), os.nice(0), sys.getswitchinterval()),
            "a limit": ([*map(resource.getrlimit, limits)], sys.getrecursionlimit()),
            "a signal": ([*map(signal.getsignal, signals)], signal.pthread_sigmask(0, [])),
            "a timer": signal.getitimer(signal.ITIMER_REAL),
            "the garbage collector": (gc.isenabled(), gc.get_threshold(), [*gc.callbacks]),
            "the tracing": (sys.gettrace(), sys.getprofile()),
            "the warning filters": [*warnings.filters],
            "the rounding of tiny numbers": sys.float_info.min / 2 > 0,
        }


def torch_settings() -> dict[str, object]:
    """The global settings by which one piece of code changes what torch computes for the next."""
    found: dict[str, object] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some getters are deprecated
        for name, getter in _torch_getters().items():
            try:
                found[f"torch's {name}"] = getter()
            except RuntimeError:  # the older TF32 getters refuse once the newer switches are used
                found[f"torch's {name}"] = None
    return found


@functools.cache
def _torch_getters() -> dict[str, Callable[[], object]]:
    """All of torch's that have a setter, so that the next release's switches are seen too."""
    native: Any = torch._C
    names = set(dir(native))
    paired = {n.replace("set_", verb, 1) for n in names if "set_" in n for verb in ("get_", "is_")}
    paired |= {name for name in names if re.fullmatch("_get_.*_enabled", name)}
    getters = {name: getattr(native, name) for name in sorted(paired & names)}
    getters |= {
        "default dtype": torch.get_default_dtype,
        "grad mode": lambda: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": lambda: torch.is_autocast_enabled("cpu"),
        "modes": lambda: (native._len_torch_function_stack(), native._len_torch_dispatch_stack()),
    }
    backends = torch.backends
    for owner in (backends, backends.cuda.matmul, backends.cudnn, backends.mkldnn):
        name = f"fp32_precision of {type(owner).__name__}"
        getters[name] = functools.partial(getattr, owner, "fp32_precision", None)
    return {name: getter for name, getter in getters.items() if _is_steady(getter)}


def _is_steady(getter: Callable[[], object]) -> bool:
    """False for one that needs arguments or hardware, or that gives a new object each time."""
    with contextlib.suppress(Exception):
        return bool(getter() == getter())
    return False


def _replaced_modules() -> list[str]:
    return [name for name, loaded in _modules.items() if sys.modules.get(name) is not loaded]


def _is_lazy(module: str, key: str, old: object, new: object) -> bool:
    """Whether a change is of the kind that libraries make for themselves on first use."""
    if key in _HARMLESS or (old is ABSENT and isinstance(new, ModuleType)):
        return True
    if callable(old) or callable(new) or module.partition(".")[0] == "kernelgauge":
        return False
    is_private = key.startswith("_") or key == "tempdir"
    return is_private and (old is None or _is_standard(module))


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith("_sysconfig")


def _libraries() -> set[str]:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return set(re.findall(r" r-xp \S+ \S+ \S+ +(/.*\.so\b.*)", maps))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
