"""The folder that `kernelgauge trace` and `apply` put on a program's PYTHONPATH."""
