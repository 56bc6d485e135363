"""Optional dependencies, which load on use."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelgauge.errors import UnavailableError


@contextmanager
def requiring(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of a module that needs one of the package's extras."""
    try:
        yield
    except ImportError as error:
        raise UnavailableError(
            f'{purpose} needs the extra "{extra}" ({error}); '
            f'in a clone of kernelgauge, run: pip install ".[{extra}]"'
        ) from None
