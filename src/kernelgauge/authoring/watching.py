"""Waits for a save."""

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from kernelgauge.errors import InputError

_POLL_S = 0.03

State = dict[Path, tuple[int, int, int]]


def state_of(files: Callable[[], Iterable[Path]]) -> State:
    """Polling sees saves by renaming, and those on network disks, which notifications miss."""
    state = {}
    with contextlib.suppress(InputError):  # an editor may be half-way through saving
        for file in files():
            with contextlib.suppress(OSError):
                status = file.stat()
                state[file] = (status.st_mtime_ns, status.st_size, status.st_ino)
    return state


def wait_for_change(files: Callable[[], Iterable[Path]], since: State) -> None:
    """Returns once the files differ from `since` and have stopped changing."""
    last = since
    while (now := state_of(files)) == since or now != last:
        last = now
        time.sleep(_POLL_S)
