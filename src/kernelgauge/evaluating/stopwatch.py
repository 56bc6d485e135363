"""Where a judge's time goes, which `--log-level DEBUG` shows for each evaluation."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Stage = Literal[
    "waiting for the device",
    "processes",
    "loading",
    "reference",
    "first call",
    "calls",
    "checking",
    "confirming",
    "hard inputs",
    "speed of light",
    "other",
]


class Stopwatch:
    """Each moment counts once, for the innermost stage."""

    def __init__(self) -> None:
        self._spent_s: dict[str, float] = defaultdict(float)
        self._stage: Stage = "other"
        self._since = time.perf_counter()

    @contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    def restart(self) -> dict[str, float]:
        """The seconds of each stage since the last restart."""
        self._switch(self._stage)
        spent_s, self._spent_s = dict(self._spent_s), defaultdict(float)
        return spent_s

    def _switch(self, stage: Stage) -> Stage:
        now, outer = time.perf_counter(), self._stage
        self._spent_s[outer] += now - self._since
        self._stage, self._since = stage, now
        return outer


stopwatch = Stopwatch()
"""A judge is a process of its own, with one job at a time."""
