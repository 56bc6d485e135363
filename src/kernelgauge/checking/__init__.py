"""Tensors in, verdict out: input generation, comparison rules and memory guards."""
