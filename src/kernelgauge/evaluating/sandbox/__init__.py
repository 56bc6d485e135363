"""Confines a solution's processes with Linux's own means. `entering.py` puts the parts together."""

from kernelgauge.evaluating.sandbox import landlock, syscalls


def offered() -> str:
    """This machine's means, in words. Raises UnavailableError if they won't do."""
    version, _ = landlock.version(), syscalls.library()
    return f"Landlock version {version}, and seccomp"
