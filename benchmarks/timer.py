"""The timer against GPU work of known length, beside Triton's do_bench.

    python benchmarks/timer.py

Exits 1 if a target is missed.
"""

import statistics
import sys
import time

import torch
from spinning import busy, spin
from targets import report
from triton.testing import do_bench

import kernelgauge

REPEATS = 9


def two_kernels():
    spin(5)
    busy(200)
    spin(5)


def eager_rmsnorm(x, weight):
    f = x.float()
    return (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def read(timer, fn):
    """The median reading in us, and the median cost of one measurement in ms."""
    timer(fn)
    readings, costs = [], []
    for _ in range(REPEATS):
        started = time.perf_counter()
        readings.append(timer(fn) * 1e3)
        costs.append((time.perf_counter() - started) * 1e3)
    return statistics.median(readings), statistics.median(costs)


def main():
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    large = torch.randn(2 << 20, device="cuda")
    negated = torch.empty_like(large)
    cases = {
        "10 us spin": lambda: spin(10),
        "5 us, 200 us on the host, 5 us": two_kernels,
        "eager RMSNorm, 16 rows": lambda: eager_rmsnorm(x, x[0]),
        "negate 8 MB": lambda: torch.neg(large, out=negated),
    }
    timers = {
        "cupti": lambda fn: kernelgauge.measure(fn, clock="cupti").latency_ms,
        "events": lambda fn: kernelgauge.measure(fn, clock="events").latency_ms,
        "do_bench": lambda fn: do_bench(fn, return_mode="median"),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: reading (cost)")
    found = {}
    for case, fn in cases.items():
        found[case] = {name: read(timer, fn) for name, timer in timers.items()}
        cells = [f"{name} {us:.2f} us ({ms:.1f} ms)" for name, (us, ms) in found[case].items()]
        share = found[case]["cupti"][1] / found[case]["do_bench"][1]
        print(f"{case}: {', '.join(cells)}; cupti costs {share:.2f} of do_bench")
    (one_us, one_ms), (two_us, two_ms) = (found[case]["cupti"] for case in list(cases)[:2])
    targets = {
        "the spin reads within 1 us": abs(one_us - 10) < 1,
        "the two kernels read under 14 us": two_us < 14,
        "a measurement of either costs under 25 ms": max(one_ms, two_ms) < 25,
    }
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
