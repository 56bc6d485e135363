"""Times a call that must be made exactly once, and whose outcome counts for more than its time."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from kernelgauge.formats import Clock, Measurement
from kernelgauge.timing.frameworks import finish
from kernelgauge.timing.measuring import own_sampler
from kernelgauge.timing.sampling import Call, Gating, Sample
from kernelgauge.timing.series import summarise


@dataclass
class Once:
    """A call, and what came of it."""

    run: Callable[[], Any]
    result: Any = None
    error: BaseException | None = None
    called_ns: int = 0
    returned_ns: int = 0

    def make(self) -> None:
        self.called_ns = time.perf_counter_ns()
        try:
            self.result = self.run()
        except BaseException as error:  # noqa: BLE001  # kept for the caller to raise
            self.error = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        self.returned_ns = time.perf_counter_ns()


def measure_once(once: Once, gpu: int | None, clock: Clock | Literal["auto"]) -> Measurement:
    """Make the call, ungated, and wait for its work. No fault of the timer's is raised.

    Without a GPU, or if its clocks fail, the host's clock runs until the frameworks are done. The
    device is not locked, since the call may wait for another process that uses it.
    """
    warnings = []
    if gpu is not None:
        try:
            sampler = own_sampler(gpu, clock, "warm")
            (sample,) = sampler.run([Call(once.make, Gating())])
            if sample.clock:
                return summarise([sample], "warm", ()).model_copy(
                    update={"warnings": tuple(sampler.warnings)}
                )
        except RuntimeError as error:  # the driver's, the frameworks' and our own
            warnings.append(f"timed by the host's clock: {error}")
    if not once.called_ns:
        once.make()
    with suppress(RuntimeError):  # a failed kernel is reported again when its result is read
        finish(once.result)
    finished_ns = time.perf_counter_ns()
    return summarise([Sample(once.called_ns, finished_ns, finished_ns, "host")], "warm", warnings)
