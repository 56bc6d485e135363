"""The timer against GPU work of known length, beside Triton's, CuPy's and FlashInfer's.

    python benchmarks/timer.py

Needs CuPy, flashinfer-python, cupti-python and a Triton that has `do_bench_proton`, such as 3.9.
Each timer has a process of its own, since CUPTI serves one at a time.
Exits 1 if a target is missed.
"""

import functools
import math
import statistics
import sys
import time
import traceback

import torch
from fresh import in_fresh_processes
from spinning import busy, spin
from targets import report, table

import kernelgauge

REPEATS = 3
SPINS_US = (2, 10, 100, 1000)
TWO_KERNELS = "5 µs spin, 200 µs on the host, 5 µs spin"


def with_cupti(fn):
    return kernelgauge.measure(fn, clock="cupti").latency_ms


def with_events(fn):
    return kernelgauge.measure(fn, clock="events").latency_ms


def triton_do_bench(fn):
    from triton.testing import do_bench

    return do_bench(fn, return_mode="median")


def triton_proton(fn):
    from triton.testing import do_bench_proton

    return do_bench_proton(fn, return_mode="median")


def cupyx_benchmark(fn):
    from cupyx.profiler import benchmark

    return 1e3 * statistics.median(benchmark(fn, n_repeat=200, name="fn").gpu_times[0])


def flashinfer_cupti(fn):
    from cupti import cupti  # noqa: F401 - without it, FlashInfer would use events
    from flashinfer.testing import bench_gpu_time_with_cupti

    # FlashInfer-Bench's counts.
    return statistics.median(bench_gpu_time_with_cupti(fn, dry_run_iters=10, repeat_iters=50))


def two_kernels():
    spin(5)
    busy(200)
    spin(5)


def eager_rmsnorm(x, weight):
    f = x.float()
    return (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def read(timer, fn):
    """The median reading in us, and the median cost of one measurement in ms."""
    fn()
    timer(fn)
    readings, costs = [], []
    for _ in range(REPEATS):
        started = time.perf_counter()
        readings.append(timer(fn) * 1e3)
        costs.append((time.perf_counter() - started) * 1e3)
    return statistics.median(readings), statistics.median(costs)


def read_all(timer):
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    large = torch.randn(2 << 20, device="cuda")
    negated = torch.empty_like(large)
    calls = {f"{us} µs spin": functools.partial(spin, us) for us in SPINS_US} | {
        TWO_KERNELS: two_kernels,
        "Eager RMSNorm, 16 rows": lambda: eager_rmsnorm(x, x[0]),
        "Negate 8 MB": lambda: torch.neg(large, out=negated),
    }
    try:
        found = {name: read(timer, fn) for name, fn in calls.items()}
    except Exception:  # noqa: BLE001 - the other timers' figures still stand
        traceback.print_exc()
        return dict.fromkeys(calls, (math.nan, math.nan))
    print(timer.__name__, found, file=sys.stderr, flush=True)
    return found


def main():
    peers = [triton_do_bench, triton_proton, cupyx_benchmark, flashinfer_cupti]
    timers = [with_cupti, with_events, *peers]
    ours, *_ = found = in_fresh_processes(read_all, timers)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: µs read (cost)")
    table(
        ["Call", *(timer.__name__ for timer in timers)],
        [
            [call, *("{:.2f} ({:.3g} ms)".format(*readings[call]) for readings in found)]
            for call in ours
        ],
    )
    return report(
        {
            "each spin reads within 1 us": all(
                abs(ours[f"{us} µs spin"][0] - us) < 1 for us in SPINS_US
            ),
            "the two kernels read under 14 us": ours[TWO_KERNELS][0] < 14,
            "measuring them, or the 10 us spin, costs under 25 ms": all(
                ours[call][1] < 25 for call in (TWO_KERNELS, "10 µs spin")
            ),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
