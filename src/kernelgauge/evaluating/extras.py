"""Optional dependencies, which load on use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from kernelgauge.errors import UnavailableError

_NEEDS_PYTHON_3_11 = ("mcp", "ray")


@contextmanager
def requiring(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of a module that needs one of the package's extras."""
    try:
        yield
    except ImportError as error:
        is_too_old = extra in _NEEDS_PYTHON_3_11 and sys.version_info < (3, 11)
        python = "with Python 3.11 or later, " if is_too_old else ""
        raise UnavailableError(
            f'{purpose} needs the extra "{extra}" ({error}); '
            f'{python}in a clone of kernelgauge, run: pip install ".[{extra}]"'
        ) from None
