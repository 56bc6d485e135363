"""How soon a warm `Checker` answers for a new, small PyTorch kernel of a known reference.

    python benchmarks/warm_checker.py [--device cpu|cuda]

Each kernel differs from all before it, and the calls follow each other with no pause. Exits 1 if a
target is missed.
"""

import argparse
import statistics
import sys
import time

import torch
from targets import report, table

import kernelgauge

KERNELS, WRONG_KERNELS = 20, 4
SOURCE = """import torch
def run(x, weight):
    return x * weight * torch.rsqrt(x.square().mean(-1, keepdim=True) + {eps!r}) + {error!r}
"""


def rmsnorm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def get_inputs():
    return [torch.randn(8, 512), torch.randn(512)]


def as_callable(eps, error):
    return lambda x, w: x * w * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) + error


def as_text(eps, error):
    return SOURCE.format(eps=eps, error=error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", help="default: the GPU, else the CPU")
    numbers, medians_s, rows = iter(range(1000)), {}, []
    with kernelgauge.Checker(device=parser.parse_args().device) as checker:

        def seconds(make, error=0.0):
            kernel, started = make(1e-6 + 1e-15 * next(numbers), error), time.perf_counter()
            verdict = checker.check(kernel, rmsnorm, inputs=get_inputs)
            spent_s = time.perf_counter() - started
            assert verdict.passed == (error == 0), verdict
            return spent_s, verdict.traces[0].evaluation.environment.hardware

        first_s, hardware = seconds(as_callable)
        for name, make, count, error in (
            ("A right callable", as_callable, KERNELS, 0.0),
            ("Right source text", as_text, KERNELS, 0.0),
            ("A wrong callable", as_callable, WRONG_KERNELS, 1.0),
        ):
            times_s = [seconds(make, error)[0] for _ in range(count)]
            medians_s[name] = statistics.median(times_s)
            figures = (medians_s[name], min(times_s), max(times_s))
            rows.append([name, count, *(f"{1e3 * time_s:.0f} ms" for time_s in figures)])
    print(f"On {hardware}. The first check, which starts the processes, took {first_s:.1f} s.")
    table(["Kernel", "Checks", "Median", "Least", "Most"], rows)
    right_s = max(medians_s["A right callable"], medians_s["Right source text"])
    return report({"a new, right kernel takes under 0.1 s": right_s < 0.1})


if __name__ == "__main__":
    sys.exit(main())
