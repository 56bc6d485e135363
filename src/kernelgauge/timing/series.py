"""Samples in, measurement out: which samples count, and whether there are enough."""

import math
import os
import time
from collections.abc import Sequence
from statistics import median, median_low

from kernelgauge.errors import UnavailableError
from kernelgauge.formats import Cache, Estimate, KernelTime, Measurement
from kernelgauge.timing.activity import UNRECORDED
from kernelgauge.timing.sampling import Sample
from kernelgauge.timing.statistics import is_tight, median_interval, warm_up_length

ENOUGH = 16
"""Fewer samples than this never end a measurement before its time is up."""

FEWEST_UNTRACED = 5
COLD_CALLS = 4
"""The first calls of a batch take the host from 5 times down to 1.3 times as long as the rest."""
UNTRACED_CALLS = COLD_CALLS + FEWEST_UNTRACED + 1

_REFINED, _REFINING_NS = 0.002, 11_000_000
_THROTTLED = 0.75
_PAGE_FAULT_NS, _FAULTING = 1000, 0.1  # roughly one's cost, and a share of a call's time
_MOST_WAITING = 0.3
_KERNELS_LISTED = 32
CROWDED = (
    "other work took the cores, so the time may be far too long; stop it, or set OMP_NUM_THREADS=1"
)
_RETRY_S, _RETRY_COSTS = 5, 10


def is_crowded(measurement: Measurement | None) -> bool:
    return measurement is not None and CROWDED in measurement.warnings


def expiry_of(measurement: Measurement | None, cost_s: float) -> float:
    """When a cached measurement expires, by `time.monotonic`: never, unless the cores were busy.

    The wait grows with what it cost, or cores that stay busy would have it repeated for every job.
    """
    wait_s = max(_RETRY_S, _RETRY_COSTS * cost_s)
    return time.monotonic() + wait_s if is_crowded(measurement) else math.inf


def usable(samples: Sequence[Sample], warmed_up: bool = False) -> list[Sample]:
    """The samples of one method, at full clocks where most were, after warming up."""
    timed = [sample for sample in samples if sample.clock]
    if not timed:
        return []
    timed = [sample for sample in timed if sample.clock == timed[-1].clock]
    gated = [sample for sample in timed if sample.gated]
    # A minority never stands for the rest: a solution could choose which calls are in it.
    timed = gated if 2 * len(gated) > len(timed) else timed
    unthrottled = [sample for sample in timed if sample.clock_share >= _THROTTLED]
    timed = unthrottled if 2 * len(unthrottled) > len(timed) else timed
    return timed if warmed_up else timed[warm_up_length([sample.latency_ns for sample in timed]) :]


def past_cold_start(batch: Sequence[Sample], keep: int = FEWEST_UNTRACED) -> list[Sample]:
    """The samples of one batch that show the host's usual time, but at least the last `keep`."""
    return list(batch[max(0, min(COLD_CALLS, len(batch) - keep)) :])


def is_settled(samples: Sequence[Sample]) -> bool:
    kept = usable(samples)
    return len(kept) >= ENOUGH and is_tight([sample.latency_ns for sample in kept])


def is_refined(samples: Sequence[Sample]) -> bool:
    """Settled, and sampled on while that is cheap and can still move the median.

    The first 20 samples of a short kernel leave its median up to 0.6% off.
    """
    if not is_settled(samples):
        return False
    times_ns = [sample.latency_ns for sample in usable(samples)]
    low_ns, high_ns = median_interval(times_ns)
    spent_ns = samples[-1].finished_ns - samples[0].called_ns
    return high_ns - low_ns <= _REFINED * median(times_ns) or spent_ns >= _REFINING_NS


def summarise(
    samples: Sequence[Sample],
    cache: Cache,
    warnings: Sequence[str],
    untraced: Sequence[Sample] = (),
    warmed_up: bool = False,
) -> Measurement:
    """Tracing slows each launch, so under CUPTI the host's time is that of `untraced` calls."""
    kept = usable(samples, warmed_up)
    clock = kept[-1].clock if kept else None
    if clock is None:
        raise UnavailableError('no call could be timed; choose the clock "events" or "host"')
    on_device = 2 * sum(sample.device_ns is not None for sample in kept) >= len(kept)
    gated = all(sample.gated for sample in kept)
    alike = [sample for sample in untraced if sample.gated == gated]
    on_host = alike if clock == "cupti" and len(alike) >= FEWEST_UNTRACED else kept
    measurement = Measurement(
        device=_estimate([sample.latency_ns for sample in kept]) if on_device else None,
        host=_estimate([sample.host_ns for sample in on_host]),
        kernels=_longest(kernel_times(kept)),
        clock=clock,
        cache=cache,
        gated=gated,
    )
    found = _warnings(kept, measurement)
    return measurement.model_copy(update={"warnings": (*warnings, *found)})


def summarise_parts(
    samples: Sequence[Sample], cache: Cache, untraced: Sequence[Sample]
) -> list[Measurement]:
    """One for each part, if the samples have parts."""
    timed, plain = ([sample.parts for sample in group] for group in (samples, untraced))
    return [
        summarise(part, cache, (), [parts[place] for parts in plain if place < len(parts)])
        for place, part in enumerate(zip(*timed, strict=False))
    ]


def _estimate(times_ns: Sequence[int]) -> Estimate:
    low_ns, high_ns = median_interval(times_ns)
    return Estimate(
        median_ms=median(times_ns) / 1e6,
        low_ms=low_ns / 1e6,
        high_ms=high_ns / 1e6,
        samples_ms=tuple(time_ns / 1e6 for time_ns in times_ns),
    )


def kernel_times(samples: Sequence[Sample]) -> list[KernelTime]:
    kernels = []
    for name in dict.fromkeys(name for sample in samples for name in sample.kernels):
        launches, times_ns = zip(*(s.kernels.get(name, (0, 0)) for s in samples), strict=True)
        if count := median_low(launches):
            kernels.append(KernelTime(name=name, launches=count, total_ms=median(times_ns) / 1e6))
    return kernels


def _longest(kernels: Sequence[KernelTime]) -> tuple[KernelTime, ...]:
    longest = sorted(kernels, key=lambda kernel: -kernel.total_ms)[:_KERNELS_LISTED]
    return tuple(kernel for kernel in kernels if kernel in longest)


def _warnings(samples: Sequence[Sample], measurement: Measurement) -> list[str]:
    warnings = []
    if measurement.device and measurement.clock != "host" and not measurement.gated:
        cause = "the call waits for the GPU or queues too much to be gated"
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            cause = "CUDA_LAUNCH_BLOCKING=1 makes the call wait after each launch"
        warnings.append(f"{cause}, so its device time includes launch gaps")
    if any(sample.unjoined for sample in samples):
        seen = "leaves out" if measurement.clock == "events" else "includes"
        warnings.append(
            f"work goes on after the call's stream has moved on; the time {seen} other streams"
        )
    if 2 * sum(UNRECORDED in sample.kernels for sample in samples) >= len(samples):
        warnings.append(
            "the call waits for work that CUPTI has no records of, such as a kernel or graph "
            f'launched from the device; the time includes it, as "{UNRECORDED}"'
        )
    share = median(sample.clock_share for sample in samples)
    if share < _THROTTLED:
        warnings.append(f"the GPU ran at {share:.0%} of its highest clock")
    if median(sample.waiting_share for sample in samples) > _MOST_WAITING:
        warnings.append(CROWDED)
    if median(s.page_faults * _PAGE_FAULT_NS / max(1, s.host_ns) for s in samples) > _FAULTING:
        warnings.append(
            "much of the time goes to page faults in new memory, which vary with what ran before; "
            "use smaller tensors, or reuse them"
        )
    return warnings
