"""Runs within a measured program: times each step, keeps its outputs, and writes the log."""

import atexit
import contextlib
import dataclasses
import functools
import gc
import hashlib
import math
import multiprocessing.util
import os
import resource
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from kernelgauge.runtime import routers
from kernelgauge.runtime.applying.applier import Applier
from kernelgauge.runtime.applying.rivals import allows_tf32
from kernelgauge.runtime.capturing.capture import AUTOCAST_TAGS
from kernelgauge.runtime.dispatch import read_environment
from kernelgauge.runtime.measuring import log
from kernelgauge.runtime.measuring.profiling import Profiler
from kernelgauge.runtime.measuring.steps import Step
from kernelgauge.timing.locking import device_lock
from kernelgauge.torch_internals import version_of

_KEPT_OF_A_KIND = 8
"""And then the 16th, the 32nd and so on."""
_KEPT_IN_TRAINING = 4
"""Each update feeds the last one's rounding errors back in."""
_MOST_KEPT_BYTES = 1 << 29
_MOST_ELEMENTS = 1 << 23
_LEAST_TOLERANCE = 1e-4


class Observer:
    """Made at a process's first step."""

    def __init__(self, folder: Path, profiles: bool) -> None:
        self._folder = folder / str(os.getpid())
        self._folder.mkdir()
        self._log = log.Log(rank=_rank())
        self._profiler = Profiler(self._log) if profiles else None
        self._seen, self._kept_bytes = Counter[str](), 0
        self._dtypes: set[torch.dtype] = set()
        self._trains, self._in_steps = False, set[str]()
        self._compiled_kinds: set[str] = set()
        read_environment()
        active = routers.active()
        self._applier = active if isinstance(active, Applier) else None
        if self._applier:  # no step should pay for the warm-up, in time or in memory
            self._applier.winners.prepare_current()
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        # A step may be any function, so the model is looked for among all objects.
        weights = [w for w in gc.get_objects() if issubclass(type(w), torch.nn.Parameter)]
        self._depth = len(weights)
        self._has_convolutions = any(not is_lazy(weight) and weight.dim() > 2 for weight in weights)
        self._trainable = [w for w in weights if w.requires_grad and not is_lazy(w)]
        # A fused optimizer leaves the weights' versions as they were.
        register_optimizer_step_post_hook(lambda *call: setattr(self, "_trains", True))
        write = functools.partial(self._write, os.getpid())
        atexit.register(write)
        multiprocessing.util.Finalize(None, write, exitpriority=100)  # such a child has no `atexit`

    def __call__(self, step: Step) -> Any:
        kind, tokens = kind_of(step), _digest(step)
        if self._profiler:
            for each in step.replayed or (step,):
                self._profiler.note(kind_of(each), each)
        before, updates = self._hits(), self._updates()
        with self._lock_for(step, kind):
            _synchronize()
            started = time.perf_counter()
            result = step.run()
            _synchronize()
            time_ms = 1e3 * (time.perf_counter() - started)
        self._trains |= self._updates() != updates
        self._trainable.clear()  # or a model that the program drops would stay in memory
        # A graph's replay counts no hit, and may hold any kernel that has had one.
        hits = self._hits().items()
        self._in_steps |= {name for name, n in hits if step.replayed or n > before.get(name, 0)}
        names = None if self._profiler else self._keep(kind, result)
        self._log.steps.append(
            log.Step(
                kind=kind,
                time_ms=time_ms,
                tokens=tokens,
                outputs=names,
                is_compiled=step.is_compiled,
            )
        )
        return result

    def _lock_for(self, step: Step, kind: str) -> contextlib.AbstractContextManager[None]:
        """A step takes turns with other measurements on its GPU, except while it compiles.

        Only the first rank does, since ranks that share a GPU wait for each other within a step.
        """
        if step.is_compiled and kind not in self._compiled_kinds:
            self._compiled_kinds.add(kind)
            return contextlib.nullcontext()
        if self._log.rank or not torch.cuda.is_initialized():
            return contextlib.nullcontext()
        return device_lock(torch.cuda.current_device())

    def _hits(self) -> dict[str, int]:
        stats = self._applier.stats() if self._applier else {}
        return {name: each["hits"] for name, each in stats.items() if each["hits"]}

    def _updates(self) -> list[tuple[int, bool]]:
        """What a step that trains changes, even if it returns its loss as a number."""
        return [(version_of(weight), weight.grad is None) for weight in self._trainable]

    def _keep(self, kind: str, result: Any) -> list[str] | None:
        self._seen[kind] += 1
        is_late = self._trains and len(self._log.steps) >= _KEPT_IN_TRAINING
        is_due = self._seen[kind] <= _KEPT_OF_A_KIND or self._seen[kind].bit_count() == 1
        if is_late or not is_due or self._kept_bytes > _MOST_KEPT_BYTES:
            return None
        arrays = {}
        for name, value in _values(result, "output"):
            tensor = torch.as_tensor(value)
            self._trains |= tensor.requires_grad
            self._dtypes.add(tensor.dtype)
            if tensor.numel() > _MOST_ELEMENTS:  # an odd step reaches every column
                tensor = tensor.reshape(-1)[:: math.ceil(tensor.numel() / _MOST_ELEMENTS) | 1]
            tensor = tensor.detach().cpu()
            arrays[name] = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
            self._kept_bytes += arrays[name].nbytes
        numpy.savez(self._folder / f"{len(self._log.steps)}.npz", *arrays.values())
        return [*arrays]

    def _write(self, process: int) -> None:
        if process != os.getpid():  # a fork's copy
            return
        if torch.cuda.is_initialized():
            self._log.gpu = torch.cuda.current_device()
            self._log.peak_bytes = torch.cuda.max_memory_allocated()
        else:
            self._log.peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if self._applier:
            self._log.hits = self._hits()
            self._log.outside_steps = sorted(self._log.hits.keys() - self._in_steps)
            for name in self._log.hits:
                definition = self._applier.definitions[name]
                self._dtypes.update(definition.torch_input_dtypes)
                self._dtypes.update(AUTOCAST_TAGS[t] for t in definition.tags if t in AUTOCAST_TAGS)
        self._log.tolerance = self._tolerance()
        (self._folder / "log.json").write_text(self._log.model_dump_json())

    def _tolerance(self) -> float:
        """Once one value rounds the other way, so do others in each later layer."""
        if self._log.gpu is not None and (allows_tf32() or self._has_convolutions):
            self._dtypes.add(torch.float16)  # as precise as TF32, which cuDNN uses by default
        floats = (dtype for dtype in self._dtypes if dtype.is_floating_point and dtype.itemsize > 1)
        roundoff = max((torch.finfo(dtype).eps / 2 for dtype in floats), default=0)
        return max(_LEAST_TOLERANCE, roundoff * (4 + 2 * math.sqrt(self._depth)))


def kind_of(step: Step) -> str:
    inputs = (value for _, value in _values((step.args, step.kwargs), "") if torch.is_tensor(value))
    first = next(inputs, None)
    return step.name if first is None else f"{step.name} {[*first.shape]}"


def _digest(step: Step) -> str:
    digest = hashlib.sha256()
    for _, value in _values((step.args, step.kwargs), ""):
        if torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64):
            digest.update(value.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def _values(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors and floats in containers and dataclasses. A cache is not entered."""
    if isinstance(value, float):
        yield name, value
    elif isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not (value.is_meta or value.is_nested):
            yield name, value.to_local() if hasattr(value, "to_local") else value  # if sharded
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _values(item, f"{name}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _values(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _values(
            {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, name
        )


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK") or 0)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
