"""Compiles solutions on all cores, ahead of the judges, each in a child of the fork server."""

import os
import socket
from contextlib import closing

import psutil

from kernelgauge.building import needs
from kernelgauge.building.prebuilt import library_of
from kernelgauge.errors import BuildError, BuildTimeout, UnavailableError
from kernelgauge.evaluating.messages import Compile, Compiled, Job
from kernelgauge.evaluating.processes.channel import Channel, Output
from kernelgauge.evaluating.processes.children import Child, Ended
from kernelgauge.formats import Cause

_BYTES_PER_BUILD = 3 << 30  # torch's headers take a compiler about two


def serve(channel: Channel, descriptors: list[int]) -> None:
    os.nice(19)  # a timed call's host side goes first
    order, outcome = channel.receive(Compile), Compiled()
    try:
        for target in order.targets:
            library_of(order.solution, target, order.limit_s)
    except UnavailableError as error:
        outcome = Compiled(unavailable=str(error))
    except BuildError as error:
        log = Output()
        log.add(error.log.encode())
        cause: Cause = "timeout" if isinstance(error, BuildTimeout) else "build_error"
        outcome = Compiled(failure=(cause, str(error)), log=log.take())
    channel.send(outcome)


def compile_in_child(requests: socket.socket, order: Compile) -> Compiled:
    try:
        with closing(Child(requests, "compiler")) as child:
            child.send(order)
            return child.receive(Compiled, None)
    except (Ended, OSError) as error:
        return Compiled(unavailable=f"the build's process failed: {error}")


def build_slots() -> int:
    room = psutil.virtual_memory().available // _BYTES_PER_BUILD
    return max(1, min(len(os.sched_getaffinity(0)), room))


def needs_building(job: Job, on_gpu: bool) -> bool:
    if not needs.is_compiled(job.solution):
        return False
    try:
        needs.check_device(job.solution, on_gpu)
    except UnavailableError:  # the judge says so
        return job.compile_anyway
    return True
