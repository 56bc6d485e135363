"""What a run leaves: the records that `--gauge-json` writes, and a baseline's folder.

That has `baseline.json`, which is the same records, and each array's bytes under their SHA-256.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from kernelgauge.dataset.writing import replace
from kernelgauge.errors import InputError, StorageError
from kernelgauge.formats import Measurement
from kernelgauge.formats.base import Model, versioned
from kernelgauge.formats.reading import parse
from kernelgauge.timing.comparing import Verdict as Speed

VERSION = 1
BEHAVIOR_MODE = "behavior mode"
"""A call's `once` where none is repeated."""

Mode = Literal["performance", "behavior"]
Sameness = Literal["same", "changed", "can't tell"]

_DIGEST = "^[0-9a-f]{64}$"

_INDEX = "baseline.json"


class Value(Model):
    """One array, number or other leaf of a result or an argument."""

    kind: Literal["exact", "float", "array", "opaque"]
    text: str
    """The value in short; of an array, its type, shape and kind of device."""
    digest: str | None = Field(default=None, pattern=_DIGEST)
    """The SHA-256 of an array's bytes, or of a value that is too long to show."""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    written: str | None = Field(default=None, pattern=_DIGEST)
    """Names a mask of the elements that the call changed, if it left others as they were."""


class Behavior(Model):
    inputs: dict[str, str] = {}
    """A fingerprint of each leaf of the arguments before the call."""
    arrays: tuple[str, ...] = ()
    """Which of the inputs are arrays."""
    result: dict[str, Value] = {}
    exception: str | None = None
    changes: dict[str, Value] = {}
    """The leaves of the arguments that differ after the call."""
    erratic: bool = False
    """A repeat of the call gave another result."""
    gradients: dict[str, Value] | None = None
    """By input, if they were taken. A backward pass that raises has one entry, without a name."""
    gradient_noise: dict[str, float] = {}
    """For each gradient that is mostly rounding error, the size of that error."""


class Timing(Model):
    measurement: Measurement
    """Without its samples."""
    samples: int
    hardware: str
    yardstick_ms: float | None = None
    """The time of a fixed Python loop between the samples, which shows the host's speed."""
    unrest: float = 0
    """Relative uncertainty of the host's time, from rounds that disagreed or a busy machine."""


class Verdict(Model):
    behavior: Sameness
    behavior_reason: str | None = None
    speed: Speed
    speed_reason: str | None = None
    ratio: float | None = None
    """The time over the baseline's."""


class Identity(Model):
    target: str
    test: str
    """With its parameters; or the fixture that tests share, or the file being imported."""
    site: str
    order: int
    """From 1, among this test's calls from this site."""
    place: str

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.target, self.test, self.site, self.order

    def __str__(self) -> str:
        file, _, line = self.place.rpartition(":")
        place = f"line {line}" if self.test.partition("::")[0] == file else self.place
        return f"{self.test}, {place}{f' #{self.order}' if self.order > 1 else ''}"


class GaugedCall(Identity):
    behavior: Behavior | None = None
    timing: Timing | None = None
    once: str | None = None
    """Why the call was not repeated."""
    fault: str | None = None
    """What kept the plugin from recording all of it."""
    verdict: Verdict | None = None


class Batch(Model):
    """What a process that runs tests has recorded since its last report."""

    calls: list[GaugedCall] = []
    found: list[str] = []
    errors: list[str] = []
    passed_over: list[tuple[str, str]] = []
    """For each call that was left alone, its target and why."""
    matches: list[tuple[str, str]] = []
    """Each target with a `*`, beside each function that it stands for."""
    shown: list[tuple[str, str, str, int]] = []
    """The keys of the calls that failed the test whose report this is."""


class Run(Model):
    version: Annotated[int, versioned(VERSION)]
    mode: Mode
    calls: list[GaugedCall]
    missing: list[Identity] = []
    """The baseline's calls that this run did not make."""
    new: list[Identity] = []
    failures: list[str] = []


def read_baseline(folder: Path) -> Run:
    try:
        return parse(Run, (folder / _INDEX).read_bytes(), str(folder / _INDEX))
    except OSError as error:
        raise InputError(
            f"{folder / _INDEX}: can't be read ({error.strerror}); "
            f"make a baseline first, with --gauge-save={folder}"
        ) from None


def read_array(folder: Path, digest: str) -> bytearray:
    path = _array_path(folder, digest)
    with contextlib.suppress(OSError):
        data = bytearray(path.read_bytes())
        if hashlib.sha256(data).hexdigest() == digest:
            return data
    raise InputError(f"{path} is missing or damaged; save the baseline again")


def write_array(folder: Path, digest: str, data: memoryview) -> None:
    """Leaves an earlier baseline in the folder whole: only the index says what belongs to it."""
    path = _array_path(folder, digest)
    with _storing(path):
        if not path.exists() or path.read_bytes() != data:
            write_whole(path, data)


def write_baseline(folder: Path, run: Run) -> None:
    write_whole(folder / _INDEX, run.model_dump_json(exclude_defaults=True).encode())
    drop_unused_arrays(folder, run)


def drop_unused_arrays(folder: Path, run: Run) -> None:
    behaviors = [call.behavior for call in run.calls if call.behavior]
    groups = [group for b in behaviors for group in (b.result, b.changes, b.gradients or {})]
    values = [value for group in groups for value in group.values()]
    used = {digest for value in values for digest in (value.digest, value.written)}
    for path in folder.glob("arrays/*.bin"):
        if re.fullmatch("[0-9a-f]{64}", path.stem) and path.stem not in used:
            path.unlink(missing_ok=True)


def prepare(folder: Path) -> None:
    """Fail before the tests run, and not after."""
    with _storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("Permission denied")


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """The file appears whole or not at all, even if several workers write it."""
    with _storing(path):
        path.parent.mkdir(exist_ok=True)
        replace(path, data)


@contextlib.contextmanager
def _storing(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"{path}: can't be written ({error.strerror or error}); "
            "free space, fix the permissions or choose another place"
        ) from None


def _array_path(folder: Path, digest: str) -> Path:
    return folder / "arrays" / f"{digest}.bin"
