"""The process that a profiler or a sanitizer watches. Every kernel that it sees is the solution's.

The arguments are the file with its errand, and the file to write its ending to.
"""

import os
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from kernelgauge.agents.observing import Ending, Errand
from kernelgauge.backends import claim_backend
from kernelgauge.backends.base import Backend
from kernelgauge.backends.cpu import CpuBackend
from kernelgauge.building.blame import blame_machine
from kernelgauge.building.builder import build_on
from kernelgauge.building.cache import extensions_folder
from kernelgauge.building.runnable import entry_function
from kernelgauge.building.tracebacks import describe
from kernelgauge.checking.layout import Span
from kernelgauge.errors import BuildError, UnavailableError
from kernelgauge.evaluating.judging.reference_data import ReferenceData
from kernelgauge.formats.definition import conventions
from kernelgauge.timing.locking import trust_callers_lock

_WARM_UP_CALLS = 2
_kept: list[BaseException] = []
"""With the tensors that it refers to: freeing one in a broken context aborts the process."""


def _ending_of(errand: Errand) -> Ending:
    try:
        backend = claim_backend()
        # A sanitizer can't be switched off, so under one the values are made on the CPU.
        data = ReferenceData(
            errand.job, backend if errand.profiled else CpuBackend(), budget_bytes=0
        )
        data.inputs.fill(data.input_blocks[:1])
    except Exception as error:  # noqa: BLE001 - a definition's own generator
        return Ending(unavailable=f"the workload could not be set up ({describe(error)})")
    try:
        _call(errand, data, backend)
    except UnavailableError as error:
        return Ending(unavailable=str(error))
    except BuildError as error:
        return Ending(failure=f"it does not build: {error}")
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the solution's own
        _kept.append(error)
        try:
            blame_machine(error, errand.job.solution)
        except UnavailableError as lack:
            return Ending(unavailable=str(lack))
        return Ending(failure=f"the call failed: {describe(error)}")
    return Ending()


def _call(errand: Errand, data: ReferenceData, backend: Backend) -> None:
    """Each tensor has an allocation of its own, so that a sanitizer knows where it ends."""
    job, layout = errand.job, data.layout
    memory: dict[Span, torch.Tensor] = {
        span: torch.empty(span.size, dtype=torch.uint8, device=backend.device)
        for span in layout.inputs + layout.outputs
    }

    def fill() -> None:
        for span in layout.inputs:
            memory[span].copy_(span.bytes_in(data.input_blocks[0]))
        for span in layout.outputs if conventions(job.definition).zeroes_destinations else ():
            memory[span].copy_(torch.zeros(span.size, dtype=torch.uint8))  # as the judge gives them
        backend.synchronize()

    values: dict[str, Any] = {span.name: span.typed(data) for span, data in memory.items()}
    inputs = [(values | data.inputs.scalars)[name] for name in job.definition.inputs]
    destinations = [values[span.name] for span in layout.outputs]
    with extensions_folder(job.solution_hash[:32]):
        runnable = build_on(job.settings.build, job.definition, job.solution)
    function, takes_destinations = entry_function(runnable, inputs, destinations, fill)
    arguments = [*inputs, *destinations] if takes_destinations else inputs
    for _ in range(_WARM_UP_CALLS if errand.profiled else 0):  # keeps compiling out of the profile
        fill()
        function(*arguments)
    fill()
    is_switched = errand.profiled and backend.device.type == "cuda"
    with torch.cuda.profiler.profile() if is_switched else nullcontext():
        function(*arguments)
        backend.synchronize()


def _end_with(caller: psutil.Process) -> None:
    caller.wait()
    os._exit(1)


if __name__ == "__main__":
    order = Errand.model_validate_json(Path(sys.argv[1]).read_bytes())
    threading.Thread(target=_end_with, args=[psutil.Process(order.caller)], daemon=True).start()
    trust_callers_lock()
    torch.set_grad_enabled(False)
    Path(sys.argv[2]).write_bytes(_ending_of(order).model_dump_json().encode())
