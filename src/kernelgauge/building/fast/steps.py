"""The steps of a fast build. Each is cached by content, and so is a step's failure."""

import functools
import importlib.metadata
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernelgauge.building import cache, toolchain
from kernelgauge.building.fast.tokens import Declined
from kernelgauge.building.recipe import environment_versions, torch_abi
from kernelgauge.building.running import run
from kernelgauge.building.time_limit import TimeLimit
from kernelgauge.errors import BuildError
from kernelgauge.formats.base import digest

INCLUDE = Path(__file__).parent / "include"
FEWER_COLLECTIONS = "--param=ggc-min-heapsize=1000000"
"""A collection walks all of a precompiled header, which takes GCC longer than the compile."""

_FAILURE = "declined.txt"
_MOST_AT_ONCE = 6


class CompileFailed(Declined):
    def __init__(self, reason: str, log: str) -> None:
        super().__init__(reason)
        self.log = log


class Steps:
    """Those of one build, or of one preparation."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s, self._stop = limit_s, threading.Event()

    def run(self, command: Sequence[str], folder: Path, limit_s: float | None = None) -> str:
        try:
            return run([command], folder, TimeLimit(limit_s or self._limit_s, self._stop))
        except BuildError as error:
            reason = f"{Path(command[0]).name} failed on the fast path: {error}"
            raise CompileFailed(reason, error.log) from None

    def together(self, *steps: Callable[[], Any], most: int = _MOST_AT_ONCE) -> list[Any]:
        """Their results. The first one's error goes first."""
        with ThreadPoolExecutor(most) as pool:
            try:
                return list(pool.map(lambda step: step(), steps))
            except (KeyboardInterrupt, SystemExit, TimeoutError):
                self._stop.set()  # or leaving the pool would wait for the compilers
                raise

    def object_of(self, source: str, command: Sequence[str], versions: object) -> Path:
        def make(folder: Path) -> None:
            (folder / "half").write_text(source, encoding="utf-8", errors="surrogateescape")
            self.run([*command, "-c", "half", "-o", "half.o"], folder)

        return made("objects", [source, command, versions, our_headers()], make) / "half.o"


def key_of(parts: object) -> str:
    return digest([parts, _installed(), environment_versions([str(parts)])])[:32]


def made(
    kind: str,
    parts: object,
    make: Callable[[Path], None],
    is_fresh: Callable[[Path], bool] = Path.is_dir,
) -> Path:
    """The cache's entry for these parts. Raises Declined if `make` did, now or earlier."""

    def make_or_note(folder: Path) -> None:
        try:
            make(folder)
        except Declined as error:
            log = error.log if isinstance(error, CompileFailed) else ""
            reason = re.sub(r"\s+", " ", str(error))
            (folder / _FAILURE).write_text(f"{reason}\n{log}", errors="replace")

    def serves(folder: Path) -> bool:
        return (folder / _FAILURE).exists() or is_fresh(folder)

    folder = cache.entry(kind, key_of(parts), make_or_note, serves)
    if (folder / _FAILURE).exists():
        reason, _, log = (folder / _FAILURE).read_text(errors="replace").partition("\n")
        raise CompileFailed(reason, log)
    return folder


@functools.cache
def _installed() -> str:
    """What every step may depend on besides its command: the bindings' headers."""
    tvm_ffi = [found.version for found in importlib.metadata.distributions(name="apache-tvm-ffi")]
    torch = toolchain.torch()
    return digest([torch_abi(), torch.commit, str(torch.folder), tvm_ffi])


@functools.cache
def our_headers(*names: str) -> str:
    """For the key of a step that reads these files of INCLUDE, or any of them."""
    files = [INCLUDE / name for name in names] or sorted(INCLUDE.glob("*.*"))
    return digest([file.read_text("utf-8") for file in files])
