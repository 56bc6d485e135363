"""The dataset's folder, which several tracing processes may share."""

from pathlib import Path

from filelock import FileLock

from kernelgauge.errors import InputError


def make_folder(root: Path) -> Path:
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{root}: can't be made ({error.strerror}); name a folder") from None
    return root


def tracers_lock(root: Path) -> FileLock:
    """Held from looking at what the dataset has until adding to it."""
    return FileLock(root / ".kernelgauge.tracing.lock")
