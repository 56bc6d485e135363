"""What the fork server imports and computes once, so that its children need not."""

import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType

from kernelgauge.building import cache
from kernelgauge.errors import UnavailableError
from kernelgauge.formats.base import digest

# Any launch imports these, and a process that has imported more is not reused.
_WITH_TRITON = (
    "triton.testing",
    "numpy.ma",  # by our autotuning's quantiles
    "triton.tools.tensor_descriptor",
    "triton.experimental.gluon.nvidia.hopper",
)


def preload(package: str) -> None:
    """Only ever a saving: whoever needs a package that fails here imports it again, and says so."""
    with contextlib.suppress(ImportError, OSError):
        module = importlib.import_module(package)
        if package == "triton":
            for name in _WITH_TRITON:
                importlib.import_module(name)
            keep_triton_key(module)


def keep_triton_key(triton: ModuleType) -> None:
    """Before a process's first launch Triton hashes its own files, which takes a third of a second.
    The hash is cached until one of them is touched.
    """
    parts = (module for name, module in sys.modules.items() if name.startswith("triton."))
    if not (holders := [vars(module) for module in parts if "triton_key" in vars(module)]):
        return
    compute, root = holders[0]["triton_key"], Path(triton.__path__[0])
    files = sorted(file for file in root.rglob("*") if file.suffix in (".py", ".so"))
    # Names the cached file. Not by mtime, which is the same for all files of some images.
    fingerprint = digest([(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files)])

    def make(folder: Path) -> None:
        (folder / fingerprint).write_text(compute())

    try:
        folder = cache.entry(
            "triton", digest(str(root))[:32], make, lambda at: (at / fingerprint).exists()
        )
        key = (folder / fingerprint).read_text()
    except (UnavailableError, OSError):  # the cache is read-only, or has just been cleared
        key = compute()
    for holder in holders:
        holder["triton_key"] = lambda: key
