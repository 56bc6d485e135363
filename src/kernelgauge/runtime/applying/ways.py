"""What becomes of each form of call, and how many calls went each way."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from kernelgauge.runtime.switch import MISS

_MOST_WAYS = 8192


@dataclass(slots=True)
class Way:
    """What becomes of a call: a solution runs, or it falls back for a reason."""

    definition: str
    outcome: str
    """The solution's name, or the reason."""
    is_hit: bool = False
    run: Callable[..., Any] = lambda *args: MISS
    is_certain: bool = True
    """Whatever the addresses and values, `run` won't return MISS, overlaps aside."""
    calls: int = 0


class Ways:
    """Untested sizes have no end, so all ways are forgotten now and then. Their counts are not."""

    def __init__(self, on_forgetting: Callable[[], None]) -> None:
        self._on_forgetting = on_forgetting
        self._ways: dict[Hashable, Way] = {}
        self._forgotten = Counter[tuple[str, bool, str]]()

    def get(self, key: Hashable) -> Way | None:
        return self._ways.get(key)

    def add(self, key: Hashable, way: Way) -> Way:
        if len(self._ways) >= _MOST_WAYS:
            self._on_forgetting()
            self._forgotten, self._ways = self._counts(), {}
        return self._ways.setdefault(key, way)

    def miss(self, definition: str, reason: str) -> Way:
        key = (definition, reason)
        return self._ways.get(key) or self._ways.setdefault(key, Way(definition, reason))

    def stats(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for (name, is_hit, outcome), calls in sorted((+self._counts()).items()):
            own = found.setdefault(name, {"hits": 0, "misses": 0, "solutions": {}, "reasons": {}})
            own["hits" if is_hit else "misses"] += calls
            own["solutions" if is_hit else "reasons"][outcome] = calls
        return found

    def _counts(self) -> Counter[tuple[str, bool, str]]:
        counts = self._forgotten.copy()
        for way in list(self._ways.values()):
            counts[way.definition, way.is_hit, way.outcome] += way.calls
        return counts
