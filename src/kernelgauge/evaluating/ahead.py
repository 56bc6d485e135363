"""Compiles solutions on all cores, ahead of the judges, each in a child of the fork server."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from kernelgauge.building import needs
from kernelgauge.building.architecture import WITHOUT_GPU
from kernelgauge.building.prebuilt import library_of
from kernelgauge.errors import BuildError, BuildTimeout, UnavailableError
from kernelgauge.evaluating.channel import Channel, Output
from kernelgauge.evaluating.messages import Compile, Compiled, Hello, Job
from kernelgauge.evaluating.processes import Child, Ended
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


class Compiler:
    """Calls `on_done` from another thread whenever a solution's outcome is known."""

    def __init__(
        self,
        requests: socket.socket,
        jobs: Sequence[Job],
        hellos: Sequence[Hello],
        on_done: Callable[[], None],
    ) -> None:
        self._requests, self._on_done = requests, on_done
        self._on_gpus = all(hello.architecture for hello in hellos)
        room = psutil.virtual_memory().available // _BYTES_PER_BUILD
        self._pool = ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), room)))
        orders = {}
        for job in jobs:
            if job.solution_hash not in orders and needs.is_compiled(job.solution):
                targets = {
                    h.architecture or WITHOUT_GPU
                    for h in hellos
                    if job.compile_anyway or _runs(job, h)
                }
                orders[job.solution_hash] = Compile(
                    solution=job.solution,
                    targets=sorted(targets),
                    limit_s=job.settings.timeout_seconds,
                )
        self._outcomes: dict[str, Compiled | None] = {
            k: None for k, o in orders.items() if o.targets
        }
        for key in self._outcomes:
            self._pool.submit(self._compile, key, orders[key])

    def is_ready(self, job: Job) -> bool:
        if self._on_gpus:
            return self._outcomes.get(job.solution_hash, True) is not None
        # Compilers would slow down a kernel that is timed on the CPU.
        return None not in self._outcomes.values()

    def outcome(self, job: Job) -> Compiled | None:
        return self._outcomes.get(job.solution_hash)

    def cancel(self) -> None:
        """Builds under way end with the fork server."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, key: str, order: Compile) -> None:
        try:
            child = Child(self._requests, "compiler")
            try:
                child.send(order)
                self._outcomes[key] = child.receive(Compiled, None)
            finally:
                child.close()
        except (Ended, UnavailableError, OSError) as error:
            self._outcomes[key] = Compiled(unavailable=f"the build's process failed: {error}")
        finally:
            self._on_done()


def _runs(job: Job, hello: Hello) -> bool:
    try:
        needs.check_device(job.solution, on_gpu=hello.architecture is not None)
    except UnavailableError:  # the judge says so
        return False
    return True
