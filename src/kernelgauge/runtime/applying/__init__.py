"""Runs the chosen kernels in place of a model's own calls."""
