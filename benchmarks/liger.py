"""Do Liger's training kernels pass, forward and backward, and does a fault in each backward fail?

    python benchmarks/liger.py Liger-Kernel/src [--only rope] [--baseline compile]

Each operator has one reference file, with three sizes and two dtypes. A fault is one edit to a copy
of Liger's module. Exits 1 if a verdict is wrong.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from targets import report

import kernelgauge

HEAD = """import torch
DTYPES = torch.float32, torch.bfloat16
CASES = [dict(size=size, dtype=dtype) for size in {sizes} for dtype in DTYPES]
"""
RMS_NORM = """
def get_inputs(size, dtype):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in (size, size[-1:])]
def run(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
"""
SWIGLU = """
def get_inputs(size, dtype):
    return [torch.randn(size, dtype=dtype, requires_grad=True) for _ in range(2)]
def run(gate, up):
    return torch.nn.functional.silu(gate) * up
"""
ROPE = """
def get_inputs(size, dtype):
    batch, heads, tokens, dim = size
    q, k = (torch.randn(batch, n, tokens, dim, dtype=dtype) for n in (heads, heads // 4))
    angles = torch.arange(tokens)[:, None] * 1e4 ** -(torch.arange(0, dim, 2) / dim)
    angles = angles.repeat(1, 1, 2)
    return [q.requires_grad_(), k.requires_grad_(), angles.cos().to(dtype), angles.sin().to(dtype)]
def run(q, k, cos, sin):
    def rotated(x):
        left, right = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-right, left], -1) * sin[:, None]
    return rotated(q), rotated(k)
AS_GIVEN = ["cos", "sin"]  # Liger reads one half of each, since the halves are equal
"""
CROSS_ENTROPY = """
def get_inputs(size, dtype):
    target = torch.randint(size[1], size[:1])
    target[::5] = -100
    return [torch.randn(size, dtype=dtype, requires_grad=True), target]
def run(logits, target):
    return torch.nn.functional.cross_entropy(logits, target)
"""


class Operator(NamedTuple):
    reference: str
    sizes: list
    call: str
    fault: tuple[str, str]
    """A pattern in the module, and what takes its place."""


OPERATORS = {
    "rms_norm": Operator(  # the gradient through the norm itself is dropped
        RMS_NORM,
        [(7, 123), (512, 2048), (2048, 4096)],
        "LigerRMSNormFunction.apply(*inputs, 1e-6)",
        (r"dX_row \+= ", "dX_row += 0 * "),
    ),
    "swiglu": Operator(  # the sigmoid's slope is dropped
        SWIGLU,
        [(7, 123), (512, 2048), (1024, 11008)],
        "LigerSiLUMulFunction.apply(*inputs)",
        (r"silu_a \* \(1 - sig_a\) \+ ", ""),
    ),
    "rope": Operator(  # the gradient is turned the same way as the values
        ROPE,
        [(1, 8, 7, 64), (2, 8, 128, 64), (2, 32, 1024, 128)],
        "LigerRopeFunction.apply(*inputs)",
        (r"BACKWARD_PASS=True", "BACKWARD_PASS=False"),
    ),
    "cross_entropy": Operator(  # the loss's own gradient is taken for 1
        CROSS_ENTROPY,
        [(7, 123), (256, 4096), (512, 32000)],
        "LigerCrossEntropyFunction.apply(*inputs, None)[0]",
        (r"_input = cross_entropy_backward\(.*", "pass"),
    ),
}


def write_files(folder, name, operator, source, count):
    """The reference, the kernel, and the kernel with the fault."""
    run = f"\n\ndef run(*inputs):\n    return {operator.call}\n"
    first = "import torch.distributed.tensor\n"  # SwiGLU counts on that being imported
    faulty, edits = re.subn(*operator.fault, (source / f"liger_kernel/ops/{name}.py").read_text())
    assert edits, f"{name}.py has no {operator.fault[0]}"
    texts = {
        "reference": HEAD.format(sizes=operator.sizes[:count]) + operator.reference,
        "kernel": f"{first}from liger_kernel.ops.{name} import *{run}",
        "faulty": first + faulty + run,
    }
    for kind, text in texts.items():
        (path := folder / f"{name}_{kind}.py").write_text(text)
        yield path


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--only", nargs="+", choices=OPERATORS, default=[*OPERATORS])
    parser.add_argument("--sizes", type=int, default=3, help="how many, from the smallest")
    parser.add_argument("--baseline", choices=["compile"])
    arguments, targets, futures = parser.parse_args(), {}, {}
    sys.path.insert(0, str(arguments.source.resolve()))
    checker = kernelgauge.Checker(baseline=arguments.baseline)
    with tempfile.TemporaryDirectory() as scratch, checker:
        for name in arguments.only:
            files = Path(scratch), name, OPERATORS[name], arguments.source, arguments.sizes
            reference, *kernels = write_files(*files)
            futures[name] = [checker.submit(kernel, reference) for kernel in kernels]
        for name, pair in futures.items():
            right, faulty = (future.result() for future in pair)
            print(right, f"With the fault: {faulty.reason}\n", sep="\n", flush=True)
            cases = 2 * arguments.sizes
            passed = sum(bool(t.evaluation.kernelgauge.backward) for t in right.traces)
            caught = sum(
                t.evaluation.status.value == "INCORRECT_NUMERICAL"
                and t.evaluation.kernelgauge.phase == "backward"
                for t in faulty.traces
            )
            targets[f"{name} passes both ways in {passed} of {cases} cases"] = passed == cases
            targets[f"{name}'s fault fails in {caught} of {cases}"] = caught == cases
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
