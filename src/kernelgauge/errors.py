"""The exceptions that Kernelgauge raises. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class KernelgaugeError(Exception):
    """Base of every error that Kernelgauge raises on purpose."""


class InputError(KernelgaugeError, ValueError):
    """A file, flag or argument can't be used as given."""


class BuildError(KernelgaugeError, RuntimeError):
    """A solution's source does not yield a callable that fits its definition."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log
        """All that the compiler printed."""


class BuildTimeout(BuildError):
    """The compiler did not finish within the time limit."""


class UnavailableError(KernelgaugeError, RuntimeError):
    """This machine lacks something that the request needs."""


class StorageError(KernelgaugeError, OSError):
    """A dataset, a store or an output file could not be written. What it held before is intact."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for a name that is not among the known ones."""
    near = difflib.get_close_matches(name, list(known), 1)
    return f'did you mean "{near[0]}"?' if near else "check its name"
