"""What the kernels in this folder compute."""

import torch


def run(x, y, a):
    return a * x + y


def get_inputs():
    return [torch.randn(1 << 18), torch.randn(1 << 18), 2.0]
