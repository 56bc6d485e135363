"""What a measured program leaves for the command that has started it, in a temporary folder."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from kernelgauge.formats import DType
from kernelgauge.formats.base import Model

_WARM_UP_CALLS = 3
"""torch.compile with CUDA graphs compiles in the first, records in the second, and then replays."""


class Step(Model):
    kind: str
    """What was called, with the shape of its first tensor."""
    time_ms: float
    tokens: str
    """A digest of its integer inputs."""
    outputs: list[str] | None = None
    """Their names, if they were kept."""
    is_compiled: bool = False


class Work(Model):
    read_bytes: int
    written_bytes: int
    flops: int
    dtypes: list[DType]


class Call(Model):
    """One call of a module within a step."""

    target: str
    size: str
    parent: int | None
    own_ms: float = 0
    """In the device's operators, without those of the modules that it calls."""
    compiled_ms: float | None = None
    """With those, if it is compiled by itself."""
    work: Work | None = None
    is_captured: bool = False
    obstacle: str | None = None
    """Why no kernel can take its place, in words that follow "it"."""


class Profile(Model):
    """Of one kind of step."""

    count: int = 0
    calls: list[Call] = []
    """Each comes after the one that made it. Empty if the step was not profiled."""
    is_compiled: bool = False


class Log(Model):
    rank: int
    steps: list[Step] = []
    gpu: int | None = None
    peak_bytes: int = 0
    hits: dict[str, int] = {}
    """By definition."""
    tolerance: float = 0
    """How far rounding alone may move this model's outputs."""
    profiles: dict[str, Profile] = {}
    problems: list[str] = []


def read_log(folder: Path) -> tuple[Log, Path] | None:
    """That of the first rank's busiest process, with the folder of its outputs."""
    logs = [(Log.model_validate_json(p.read_bytes()), p.parent) for p in folder.glob("*/log.json")]
    return min(logs, key=lambda each: (each[0].rank, -len(each[0].steps)), default=None)


def typical_times(steps: Sequence[Step]) -> dict[str, tuple[int, float]]:
    """For each kind of step, how many there were and their usual time once they were warm.

    A kind that came once may have spent its time compiling, and counts only if most are like that.
    """
    kinds: dict[str, list[float]] = {}
    for step in steps:
        kinds.setdefault(step.kind, []).append(step.time_ms)
    repeated = {kind: times for kind, times in kinds.items() if len(times) > 1}
    if 2 * sum(map(len, repeated.values())) >= len(steps):
        kinds = repeated
    elif len(kinds) > 1 and steps[0].kind not in repeated:
        del kinds[steps[0].kind]
    return {
        kind: (
            len(times),
            _middle_mean(times[min(_WARM_UP_CALLS, (len(times) + 1) // 2, len(times) - 1) :]),
        )
        for kind, times in kinds.items()
    }


def _middle_mean(times: list[float]) -> float:
    """Without the fastest and the slowest quarter."""
    cut = (len(times) + 1) // 4
    return statistics.fmean(sorted(times)[cut : len(times) - cut])
