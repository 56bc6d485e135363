"""`cache prepare`: makes ahead all that the usual fast builds share."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from kernelgauge.building import toolchain
from kernelgauge.building.fast import headers
from kernelgauge.building.fast.flags import Flags, gcc_named
from kernelgauge.building.fast.preparing import BINDER, SLIM, TENSORS, Prepared
from kernelgauge.building.fast.steps import Steps
from kernelgauge.building.fast.tokens import Declined
from kernelgauge.building.recipe import torch_standard
from kernelgauge.building.running import TIME_LIMIT_S
from kernelgauge.errors import UnavailableError

_NAMES = {TENSORS: "torch's tensors", SLIM: "torch's tensors with pybind11", BINDER: "the binder"}


def prepare(on_done: Callable[[str, int, int], None]) -> None:
    """`on_done` gets what was made, how many steps are done, and how many there are."""
    steps, done = Steps(TIME_LIMIT_S), []

    def carry_out(name: str, step: Callable[[], object]) -> None:
        step()
        done.append(name)
        on_done(name, len(done), len(wanted))

    try:
        wanted = list(_usual_steps(steps))
        at_once = len(os.sched_getaffinity(0))
        steps.together(*(functools.partial(carry_out, *step) for step in wanted), most=at_once)
    except (Declined, TimeoutError) as error:
        raise UnavailableError(
            f"fast builds can't be prepared ({str(error) or 'it timed out'}); "
            "set CXX to a recent g++, or go on with ordinary builds"
        ) from None


def _usual_steps(steps: Steps) -> Iterator[tuple[str, Callable[[], object]]]:
    plain = Flags(gcc_named(toolchain.host_compiler().path), standard=torch_standard())
    plain.system_folders = [*map(str, toolchain.torch_headers())]
    for source, name in _NAMES.items():
        # Torch's own builder optimises only when asked to, and ours always does.
        for level in ("-O2", "-O0"):
            prepared = Prepared(source, replace(plain, optimisation=level))
            yield f"{name}, for {level}", functools.partial(prepared.file, steps)
    yield "the macros of torch's headers", functools.partial(_survey, plain, steps)


def _survey(plain: Flags, steps: Steps) -> None:
    extension = headers.EXTENSION[0]
    for header in (extension, headers.LIGHT, SLIM):
        headers.survey([header], plain, False, steps)
    # Without nvcc, or with a torch for the CPU, there are no CUDA builds to prepare for.
    with contextlib.suppress(UnavailableError, Declined):
        cuda = replace(plain, nvcc=toolchain.nvcc())
        for tensors in ([TENSORS], []):
            real = headers.survey([*tensors, extension], cuda, True, steps)
            headers.survey([*tensors, headers.LIGHT, headers.CUDA_HOST], cuda, False, steps)
            headers.survey(headers.always_on_device(real), cuda, True, steps)
