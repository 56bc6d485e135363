"""A compiler's process: builds or dry-runs one solution."""

import contextlib
import os
from pathlib import Path

from kernelgauge.building.fast.machine import prepare
from kernelgauge.building.prebuilt import library_of
from kernelgauge.errors import BuildError, BuildTimeout, UnavailableError
from kernelgauge.evaluating.messages import Compile, Compiled, Ready
from kernelgauge.evaluating.precompiling.dry_run import precompile
from kernelgauge.evaluating.processes.channel import Channel, Output
from kernelgauge.evaluating.processes.children import die_first_without_memory
from kernelgauge.evaluating.sandbox.entering import seal
from kernelgauge.formats import Cause

_NICENESS = 19


def serve(channel: Channel, descriptors: list[int]) -> None:
    order = channel.receive(Compile)
    if not order.is_urgent:
        os.nice(_NICENESS)
        with contextlib.suppress(OSError):  # where Linux shares out by session, only this counts
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
    seal()
    channel.send(Ready(pid=os.getpid()))
    if order.dry_run:
        die_first_without_memory(1000)
        precompile(order, order.dry_run)
        channel.send(Compiled())
    else:
        channel.send(_build(order))


def prepare_headers(channel: Channel, descriptors: list[int]) -> None:
    with contextlib.suppress(UnavailableError):  # each build then does without, or says why not
        prepare(lambda name, done, total: None)
    channel.send(Compiled())


def _build(order: Compile) -> Compiled:
    try:
        library_of(order.solution, order.target, order.limit_s, order.build)
    except UnavailableError as error:
        return Compiled(unavailable=str(error))
    except BuildError as error:
        log = Output()
        log.add(error.log.encode())
        cause: Cause = "timeout" if isinstance(error, BuildTimeout) else "build_error"
        return Compiled(failure=(cause, str(error)), log=log.take())
    return Compiled()
