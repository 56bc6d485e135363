"""What a machine compiles once: torch's precompiled headers, and the binder."""

from collections.abc import Callable
from pathlib import Path

from kernelgauge.building import cache, toolchain
from kernelgauge.building.fast.flags import Flags
from kernelgauge.building.fast.steps import INCLUDE, Steps, key_of, made, our_headers
from kernelgauge.building.running import TIME_LIMIT_S

TENSORS, SLIM, BINDER = "torch/types.h", "kernelgauge_slim.h", "binder.cpp"
_READS = {TENSORS: [SLIM], SLIM: [SLIM], BINDER: [SLIM, BINDER, "kernelgauge_module.h"]}
_HEADER = "precompiled.h"


class Prepared:
    """One of TENSORS, SLIM and BINDER, for one compiler and one set of code-changing flags."""

    def __init__(self, source: str, flags: Flags) -> None:
        self.source, self._compiler = source, flags.host_compiler.path
        # A header precompiled with -O2 serves every level but -O0.
        level = "-O0" if flags.optimisation == "-O0" else "-O2"
        self.flags = [*filter(None, [flags.standard]), level, "-fPIC", *flags.code]
        self._parts = [
            source,
            self.flags,
            flags.host_compiler.release,
            our_headers(*_READS[source]),
        ]

    def is_due(self) -> bool:
        """Whether it is made, or another build has wanted it before. Notes that one does now."""
        roots = (cache.cache_root(), *cache.read_only_roots)
        if any((root / "headers" / key_of(self._parts)).exists() for root in roots):
            return True
        first: list[Path] = []
        made("objects", ["wanted", self._parts], first.append)
        return not first

    def file(self, steps: Steps) -> Path:
        """The header to include, or the object to link. Waits if another process is making it."""
        if self.source == BINDER:
            return made("headers", self._parts, self._making(steps, self._binder)) / "binder.o"
        return made("headers", self._parts, self._making(steps, self._header)) / _HEADER

    def _making(self, steps: Steps, ending: Callable[[Path], list[str]]) -> Callable[[Path], None]:
        def make(folder: Path) -> None:
            searched = [flag for at in toolchain.torch_headers() for flag in ("-isystem", str(at))]
            searched += [f"-I{INCLUDE}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
            command = [self._compiler, *self.flags, *searched, "-w", *ending(folder)]
            steps.run(command, folder, TIME_LIMIT_S)  # not the solution's time

        return make

    def _binder(self, folder: Path) -> list[str]:
        return ["-x", "c++", "-c", str(INCLUDE / BINDER), "-o", "binder.o"]

    def _header(self, folder: Path) -> list[str]:
        (folder / _HEADER).write_text(f"#include <{self.source}>\n")
        return ["-x", "c++-header", _HEADER, "-o", f"{_HEADER}.gch"]
