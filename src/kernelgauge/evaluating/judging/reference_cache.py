"""The reference data that a judge keeps, within its memory budget, and failed references."""

import contextlib
import gc
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelgauge.backends.base import Backend, is_out_of_memory
from kernelgauge.building.builder import reference_module
from kernelgauge.building.tracebacks import describe
from kernelgauge.building.training import tensors_of
from kernelgauge.errors import InputError, KernelgaugeError, UnavailableError
from kernelgauge.evaluating import schedule
from kernelgauge.evaluating.judging import reference
from kernelgauge.evaluating.judging.hard_inputs import HardInputs
from kernelgauge.evaluating.judging.low_memory import LowMemoryData
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.evaluating.messages import Job
from kernelgauge.evaluating.rejection import Rejection
from kernelgauge.formats import Definition
from kernelgauge.formats.definition import conventions
from kernelgauge.timing.series import expiry_of

_Key = tuple[object, ...]
_MOST = 1024  # however small they are


class ReferenceCache:
    def __init__(self, backend: Backend, budget_bytes: int) -> None:
        self._backend, self._budget_bytes = backend, budget_bytes
        self._references: dict[_Key, ReferenceData] = {}
        self._unfinished: dict[_Key, Callable[[], None]] = {}
        self._hard_inputs: dict[_Key, HardInputs] = {}
        self._faults: dict[_Key, tuple[str, str]] = {}

    def find(self, job: Job) -> ReferenceData | None:
        """Raises InputError again for a workload whose reference has failed in this run."""
        run, fault = self._faults.get(job.reference_key, (None, None))
        if run == job.run:
            raise InputError(fault)
        if data := self._references.pop(job.reference_key, None):
            self._references[job.reference_key] = data  # the one used longest ago goes first
        return data

    def is_finished(self, job: Job) -> bool:
        return job.reference_key in self._references and job.reference_key not in self._unfinished

    def begin(self, job: Job, buffer_bytes: int, slots: int, low_memory: bool) -> ReferenceData:
        """Enough to judge a first call."""
        budget = self._budget_bytes
        room = budget - schedule.reference_bytes(buffer_bytes, budget)
        while self._references and (self._held_bytes() > room or len(self._references) >= _MOST):
            self._forget(next(iter(self._references)), job)
        self._backend.release_memory(beyond_bytes=2 * budget)
        with self._noting_cost_and_faults(job):
            data = self._references[job.reference_key] = (
                LowMemoryData(job, self._backend)
                if low_memory
                else ReferenceData(job, self._backend, budget)
            )
            self._unfinished[job.reference_key] = reference.begin(data, 1 if low_memory else slots)
        data.bytes += sum(map(_bytes_of, _models_of(_problem_of(data)).values()))
        return data

    def finish(self, job: Job) -> None:
        with self._noting_cost_and_faults(job):
            self._unfinished.pop(job.reference_key)()

    def hard_inputs(self, job: Job) -> HardInputs:
        """Made for the first solution that gets as far, and kept with the reference data."""
        if job.reference_key not in self._hard_inputs:
            self._hard_inputs[job.reference_key] = HardInputs(self._references[job.reference_key])
        return self._hard_inputs[job.reference_key]

    def drop(self, job: Job) -> None:
        """With that of its training steps, whose keys differ only in their last part."""
        for key in [*self._references, *self._faults]:
            if key[:-1] == job.reference_key[:-1]:
                self._forget(key)
                self._faults.pop(key, None)

    def drop_expired(self, job: Job) -> None:
        """Call it only between trials: a trial needs the same data from start to end."""
        now_s = time.monotonic()
        for key in [key for key, data in self._references.items() if data.expiry_s < now_s]:
            self._forget(key, job)

    def clear_for(self, job: Job) -> None:
        """Give back all memory that this job does not need."""
        for key in [key for key in self._references if key != job.reference_key]:
            self._forget(key, job)
        self._hard_inputs.clear()
        gc.collect()  # a buffer that only a cycle holds may be a third of the memory
        self._backend.release_memory()

    @contextlib.contextmanager
    def _noting_cost_and_faults(self, job: Job) -> Iterator[None]:
        started_s = time.monotonic()
        try:
            yield
        except (Exception, SystemExit) as error:
            self._references.pop(job.reference_key, None)
            with contextlib.suppress(KernelgaugeError):  # its source may not even load
                self._free_models(_problem_of(job), job.definition_hash)
            if isinstance(error, UnavailableError):
                raise
            if is_out_of_memory(error):
                raise UnavailableError(
                    f"the reference ran out of memory ({describe(error)}); use a smaller workload"
                ) from None
            self._faults[job.reference_key] = (job.run, fault := _blame(error))
            raise InputError(fault) from None
        data = self._references[job.reference_key]
        data.cost_s += time.monotonic() - started_s
        data.expiry_s = expiry_of(data.reference, data.cost_s)

    def _held_bytes(self) -> int:
        return sum(data.bytes for data in self._references.values())

    def _forget(self, key: _Key, needed_by: Job | None = None) -> None:
        """A KernelBench problem's model goes with the last data that needs it."""
        data = self._references.pop(key, None)
        self._unfinished.pop(key, None)
        self._hard_inputs.pop(key, None)
        if data and not (needed_by and needed_by.definition_hash == key[1]):
            self._free_models(_problem_of(data), key[1])

    def _free_models(self, problem: Definition, content_hash: object) -> None:
        if not any(key[1] == content_hash for key in self._references):
            _models_of(problem).clear()


def _problem_of(work: Job | ReferenceData) -> Definition:
    return work.gradients.definition if work.gradients else work.definition


def _models_of(problem: Definition) -> dict[object, Any]:
    return reference_module(problem).kernelgauge_models if conventions(problem).has_models else {}


def _bytes_of(caller: Any) -> int:
    model = inspect.getclosurevars(caller).nonlocals["model"]
    return sum(t.nbytes for t in tensors_of(model).values() if t.layout is torch.strided)


def _blame(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    words = str(error) if isinstance(error, KernelgaugeError | Rejection) else describe(error)
    return f"reference: {words}; fix the definition or the workload"
