"""Waits for a save."""

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from kernelgauge.dataset.imported_code import content_hash, provenance_of
from kernelgauge.errors import InputError
from kernelgauge.formats import Trace

_POLL_S, _REST = 0.03, 3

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


def wait_for_change(
    files: Callable[[], Iterable[Path]], since: State, results: Iterable[Trace] = ()
) -> None:
    """Returns once the files differ from `since` and have stopped changing. The user's code that
    was imported for these results is watched too.
    """
    known = (provenance_of(trace.evaluation.kernelgauge) for trace in results if trace.evaluation)
    imported = {Path(file.path): file.sha256 for each in known if each for file in each.imports}
    # One that was saved during the check is left out, so that it counts as changed.
    states = state_of(lambda: imported).items()
    last = since = {at: stat for at, stat in states if content_hash(at) == imported[at]} | since
    while True:
        started = time.monotonic()
        if (now := state_of(lambda: [*imported, *files()])) != since and now == last:
            return
        last = now
        # Listing a large package's files takes long, and must not keep a core busy.
        time.sleep(max(_POLL_S, _REST * (time.monotonic() - started)))
