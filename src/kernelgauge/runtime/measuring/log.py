"""What a measured program leaves for the command that has started it, in a temporary folder."""

import statistics
from collections import Counter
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
    outside_steps: list[str] = []
    """The definitions whose hits all lay in no step, so that no output need show their faults."""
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

    A kind that came once counts too, as a prompt of its own length must. It does not if it was
    the first step or a compiled one, and so mostly a warm-up, unless all are like that.
    """
    counts = Counter(step.kind for step in steps)
    warm = [s for s in steps if counts[s.kind] > 1 or not (s is steps[0] or s.is_compiled)]
    kinds: dict[str, list[float]] = {}
    for step in warm or steps[1:] or steps:
        kinds.setdefault(step.kind, []).append(step.time_ms)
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
