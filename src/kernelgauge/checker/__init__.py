"""Checking kernels as their authors have them: `check`, `Checker`, and the command of that name."""
