"""Tracing a running model, and putting the winning kernels into it."""
