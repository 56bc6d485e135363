"""The speed of light for the work that a measured program has counted."""

import torch

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Cache, Clock
from kernelgauge.limits import counting
from kernelgauge.limits.peaks import peaks_of
from kernelgauge.limits.speed_of_light import limit_of
from kernelgauge.runtime.measuring.log import Work
from kernelgauge.runtime.measuring.ranking import Limit
from kernelgauge.timing.measuring import measure


def limit_on(gpu: int | None) -> Limit:
    """A model's weights don't stay in a GPU's cache from one step to the next."""
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    cache: Cache = "warm" if gpu is None else "cold"
    clock: Clock = "host"
    if gpu is not None:
        torch.cuda.set_device(gpu)
        clock = measure(torch.empty(1, device=device).zero_, max_seconds=0.01).clock

    def limit(work: Work) -> tuple[float, str] | None:
        counted = counting.Work({}, {}, work.written_bytes, work.flops, work.read_bytes)
        try:
            found = limit_of(counted, work.dtypes, peaks_of(device, clock), cache)
        except UnavailableError:  # no peak is known for its type
            return None
        return (found.time_ms, found.bound) if found.time_ms and found.bound else None

    return limit
