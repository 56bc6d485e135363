"""What runs on a node: one local worker, and the blobs that were sent to it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from kernelgauge import __version__
from kernelgauge.backends import selecting
from kernelgauge.building import cache
from kernelgauge.errors import UnavailableError
from kernelgauge.evaluating.messages import (
    Assignment,
    Compile,
    Compiled,
    Derive,
    Derived,
    Hello,
    Report,
)
from kernelgauge.evaluating.processes.launching import ForkServer
from kernelgauge.evaluating.worker import LocalWorker

_BLOB = "blob.safetensors"


class Actor:
    """Its fork server, and all that this started, end when it does."""

    def __init__(self) -> None:
        self._draft: IO[bytes] | None = None

    def start(self, name: str, on_gpu: bool, version: str) -> tuple[Hello, int]:
        """The judge's greeting, and how many builds the node can take at once."""
        if version != __version__:
            raise UnavailableError(f"{name} has kernelgauge {__version__}; install {version} there")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if on_gpu else ""
        if on_gpu and (not visible or "," in visible):
            raise UnavailableError(
                f"Ray gave {name} no GPU of its own; "
                "start it without RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
            )
        server = ForkServer()
        self._worker = LocalWorker(server, name, selecting("cuda", visible))
        if on_gpu:
            server.preload("triton")
        return self._worker.hello(), self._worker.build_slots

    def ping(self) -> None:
        self._worker.ping()

    def compile(self, order: Compile) -> Compiled:
        return self._worker.compile(order)

    def evaluate(self, assignment: Assignment) -> Report:
        return self._worker.evaluate(assignment)

    def derive(self, order: Derive, limit_s: float) -> Derived:
        return self._worker.derive(order, limit_s)

    def find_blob(self, key: str) -> str | None:
        folder = cache.find("blobs", key)
        return str(folder / _BLOB) if folder else None

    def add_piece(self, piece: bytes, is_first: bool) -> None:
        with cache.writable():
            if is_first or self._draft is None:
                cache.cache_root().mkdir(parents=True, exist_ok=True)
                # It has no name, so a transfer that breaks off leaves nothing behind.
                self._draft = tempfile.TemporaryFile(dir=cache.cache_root())  # noqa: SIM115
            self._draft.write(piece)

    def keep_blob(self, key: str) -> str:
        """Put the pieces into the cache, and return the file's path."""
        draft, self._draft = self._draft, None
        assert draft is not None, "the pieces come first"

        def fill(folder: Path) -> None:
            draft.seek(0)
            with (folder / _BLOB).open("wb") as file:
                shutil.copyfileobj(draft, file)

        with draft:
            return str(cache.entry("blobs", key, fill) / _BLOB)
