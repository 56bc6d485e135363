"""One kernel, which negates 32 MB, as each framework launches it."""

import cupy
import jax
import torch
import triton
import triton.language as tl

COUNT = 8 << 20
BLOCK = 1024


@triton.jit
def _negate(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at))


def by_torch(x):
    return torch.neg(x)


def by_triton(x):
    out = torch.empty_like(x)
    _negate[(COUNT // BLOCK,)](x, out, BLOCK)
    return out


def by_cupy(x):
    return cupy.negative(x)


def by_jax(x):
    return jax.numpy.negative(x)


def _random():
    return torch.randn(COUNT, device="cuda")


CASES = {
    "torch": (by_torch, _random),
    "triton": (by_triton, _random),
    "cupy": (by_cupy, lambda: cupy.asarray(_random().cpu().numpy())),
    "jax": (by_jax, lambda: jax.device_put(_random().cpu().numpy())),
}
