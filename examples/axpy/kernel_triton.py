import triton
import triton.language as tl


@triton.jit
def axpy(x, y, a, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, a * tl.load(x + at, inside) + tl.load(y + at, inside), inside)


def run(x, y, a, out):
    axpy[(triton.cdiv(len(x), 1024),)](x, y, a, out, len(x), 1024)
