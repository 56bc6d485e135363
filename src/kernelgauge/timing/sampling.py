"""Calls in, samples out: the records that all clocks share, and the CPU's sampler."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kernelgauge.formats import Cache, Clock
from kernelgauge.gc_pause import collector_paused
from kernelgauge.timing.crowding import page_faults, watch_waiting

_GATE_SLACK_NS = 3_000_000
_LONGEST_GATE_NS = 250_000_000
_EXPIRIES_ALLOWED = 2
_LONG_CALL_NS = 200_000


@dataclass
class Gating:
    """What has been learnt about gating one callable."""

    host_ns: int | None = None
    expiries: int = 0

    def limit_ns(self) -> int:
        """How long the gate may hold the next call; 0 leaves the call ungated.

        A first call compiles and loads modules, which waits for the GPU. So does a call that
        synchronises or fills the launch queue: it shows by running out the gate twice in a row.
        """
        if self.host_ns is None or self.expiries >= _EXPIRIES_ALLOWED:
            return 0
        return min(_GATE_SLACK_NS + 3 * self.host_ns, _LONGEST_GATE_NS)

    def learn(self, host_ns: int, held: bool) -> None:
        if self.host_ns is None:  # a first call's time may be mostly compiling
            self.host_ns = min(host_ns, _GATE_SLACK_NS)
        elif held:
            self.host_ns, self.expiries = host_ns, 0
        elif self.limit_ns():  # perhaps only slow, so the next gate allows for this call's time
            self.host_ns, self.expiries = host_ns, self.expiries + 1


@dataclass
class Call:
    run: Callable[[], Any]
    gating: Gating
    before: Callable[[], None] = lambda: None
    """Runs behind the gate and ahead of the eviction, untimed."""
    after: Callable[[Any], int | None] = lambda result: 0
    """Gets the result at once, untimed. Returns how many launches it made, if it knows."""
    reset: Callable[[], None] = lambda: None
    """Runs ahead of the gate, untimed, and so may take long or wait for the GPU."""


@dataclass
class Sample:
    """One call. The three instants are on the machine's monotonic clock, shared by processes."""

    called_ns: int
    returned_ns: int
    finished_ns: int
    clock: Clock | None
    """None if the call was not timed, or its records were lost."""
    device_ns: int | None = None
    gated: bool = False
    clock_share: float = 1.0
    waiting_share: float = 0.0
    """On the CPU, how much of its batch's time a thread waited for a core."""
    page_faults: int = 0
    """On the CPU, and only in long calls."""
    unjoined: bool = False
    """Work went on after the call had returned and its stream had moved on."""
    kernels: dict[str, tuple[int, int]] = field(default_factory=dict)
    parts: list["Sample"] = field(default_factory=list)
    """The forward and the backward pass, if this stands for a training step."""

    @classmethod
    def of_parts(cls, parts: Sequence["Sample"]) -> "Sample":
        first, last = parts[0], parts[-1]
        return cls(
            first.called_ns,
            first.called_ns + sum(part.host_ns for part in parts),
            last.finished_ns,
            last.clock,
            sum(part.device_ns or 0 for part in parts) or None,
            all(part.gated for part in parts),
            min(part.clock_share for part in parts),
            unjoined=any(part.unjoined for part in parts),
            parts=[*parts],
        )

    @property
    def host_ns(self) -> int:
        return self.returned_ns - self.called_ns

    @property
    def latency_ns(self) -> int:
        return self.device_ns or self.host_ns


class Sampler(Protocol):
    cache: Cache
    warnings: list[str]

    def run(self, calls: Sequence[Call], timed: bool = True) -> list[Sample]:
        """Make each call once, in order. Untimed calls skip the cost of the clock."""


class CpuSampler:
    """Times by the host's clock. The CPU's caches are left as they are."""

    def __init__(self, now: Callable[[], int] = time.perf_counter_ns) -> None:
        self._now = now  # bound before any solution can replace it
        self.cache: Cache = "warm"
        self.warnings: list[str] = []
        self._is_long = False

    def run(self, calls: Sequence[Call], timed: bool = True) -> list[Sample]:
        with collector_paused():
            if not timed:
                return [self._sample(call, None) for call in calls]
            waiting = watch_waiting()
            samples = [self._sample(call, "host") for call in calls]
        share = waiting()
        for sample in samples:
            sample.waiting_share = share
        return samples

    def _sample(self, call: Call, clock: Clock | None) -> Sample:
        now, run = self._now, call.run
        call.reset()
        call.before()
        faults_before = page_faults() if self._is_long else 0  # it would disturb a short call
        called_ns = now()
        result = run()
        returned_ns = now()
        faults = page_faults() - faults_before if self._is_long else 0
        self._is_long = returned_ns - called_ns >= _LONG_CALL_NS
        call.after(result)
        return Sample(called_ns, returned_ns, returned_ns, clock, page_faults=faults)
