"""GPU work of a known length."""

import time

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def _spin(NS: tl.constexpr):
    end = globaltimer() + NS
    while globaltimer() < end:
        pass


def spin(microseconds):
    _spin[(1,)](round(microseconds * 1000), num_warps=1)


def busy(microseconds):
    end = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < end:
        pass
