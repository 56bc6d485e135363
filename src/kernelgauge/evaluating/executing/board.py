"""Decides what each station does next, for any number of runs at once. No threads, no clock.

A solution is built in one place, and its stints go to the stations there. Another place builds
it too only when it would otherwise stand idle.
"""

import queue
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgauge.evaluating.ahead.orders import needs_building, order_for
from kernelgauge.evaluating.executing.dispatch import Dispatcher
from kernelgauge.evaluating.executing.stations import Station
from kernelgauge.evaluating.messages import Compile, Compiled, Hello, Job
from kernelgauge.evaluating.plan import Skip
from kernelgauge.formats import Trace

MOST_LOSSES = 3
Place = tuple[str, str | None]
"""A host and a GPU architecture: all that one build serves."""


@dataclass(eq=False)
class Seat:
    """A station that is ready."""

    station: Station
    hello: Hello
    is_busy: bool = False

    @property
    def place(self) -> Place:
        return self.station.host, self.hello.architecture


class Run:
    def __init__(self, jobs: Sequence[Job], dispatcher: Dispatcher, stay_warm: bool) -> None:
        self.dispatcher, self.stay_warm = dispatcher, stay_warm
        self.results: queue.SimpleQueue[Trace | Skip | Exception] = queue.SimpleQueue()
        self.losses: Counter[str] = Counter()
        """By solution hash, the stations that were lost while they worked on it."""
        self.builds: dict[str, dict[Place, Compiled | None]] = {}
        """By solution hash. None while the build is under way."""
        self.jobs: dict[str, list[Job]] = {}
        """By solution hash."""
        for job in jobs:
            self.jobs.setdefault(job.solution_hash, []).append(job)
        self._has_one_job = len(jobs) == 1
        self._compiled: dict[bool, set[str]] = {}

    def to_build(self, seat: Seat) -> set[str]:
        """The hashes of the solutions that need a build before this seat can take them."""
        on_gpu = seat.hello.architecture is not None
        if on_gpu not in self._compiled:
            self._compiled[on_gpu] = {
                key
                for key, jobs in self.jobs.items()
                if needs_building(jobs[0], on_gpu, self._has_one_job)
            }
        return self._compiled[on_gpu]

    def outcome(self, seat: Seat, job: Job) -> Compiled | None:
        return self.builds.get(job.solution_hash, {}).get(seat.place)

    def is_ready(self, seat: Seat, job: Job) -> bool:
        return (
            job.solution_hash not in self.to_build(seat)
            or self.outcome(seat, job) is not None
            or self.gives_up_on(job)
        )

    def gives_up_on(self, job: Job) -> bool:
        return self.losses[job.solution_hash] >= MOST_LOSSES


@dataclass(frozen=True)
class Building:
    seat: Seat
    run: Run
    key: str
    order: Compile


@dataclass(frozen=True)
class Stint:
    seat: Seat
    run: Run
    jobs: list[Job]


class Board:
    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self.runs: list[Run] = []
        """The oldest goes first."""
        self._building: Counter[str] = Counter()

    def add_run(self, jobs: Sequence[Job], budget_bytes: int, stay_warm: bool) -> Run:
        idle = sum(not seat.is_busy for seat in self.seats)
        run = Run(jobs, Dispatcher(jobs, max(1, idle), budget_bytes, stay_warm), stay_warm)
        self.runs.append(run)
        return run

    def assign(self) -> list[Building | Stint]:
        """All that can start now. Each is in hand until it is passed to `built` or `judged`."""
        return [*self._first_builds(), *self._stints(), *self._second_builds()]

    def built(self, building: Building, outcome: Compiled | None) -> None:
        """With no outcome, the build is owed again."""
        self._building[building.seat.station.host] -= 1
        places = building.run.builds[building.key]
        if outcome is None or not any(seat.place == building.seat.place for seat in self.seats):
            places.pop(building.seat.place, None)
        else:
            places[building.seat.place] = outcome

    def judged(self, stint: Stint, undone: Sequence[Job]) -> None:
        stint.seat.is_busy = False
        stint.run.dispatcher.give_back(undone)

    def remove(self, seat: Seat) -> None:
        self.seats = [other for other in self.seats if other is not seat]
        if not any(other.place == seat.place for other in self.seats):
            for places in (places for run in self.runs for places in run.builds.values()):
                places.pop(seat.place, None)

    def _first_builds(self) -> Iterator[Building]:
        """Hosts take turns, the least loaded first."""
        one_each = {seat.place: seat for seat in sorted(self.seats, key=lambda s: not s.is_busy)}
        seats = [seat for seat in one_each.values() if self._can_build(seat)]
        for run in self.runs:
            for job in run.dispatcher.waiting() if any(map(run.to_build, seats)) else ():
                if run.builds.get(job.solution_hash):
                    continue
                if able := [seat for seat in seats if not run.is_ready(seat, job)]:
                    yield self._build(min(able, key=self._load), run, job)
                    seats = [seat for seat in seats if self._can_build(seat)]

    def _stints(self) -> Iterator[Stint]:
        for seat in self.seats:
            # Compilers would slow down a kernel that is timed on the CPU.
            if seat.is_busy or (not seat.hello.architecture and self._building[seat.station.host]):
                continue
            for run in self.runs:
                if jobs := self._next_stint(seat, run):
                    seat.is_busy = True
                    yield Stint(seat, run, jobs)
                    break

    def _second_builds(self) -> Iterator[Building]:
        for seat in self.seats:
            if seat.is_busy or self._building[seat.station.host] or not self._can_build(seat):
                continue
            elsewhere = (
                (run, job)
                for run in self.runs
                if run.builds
                for job in reversed(run.dispatcher.waiting())
                if not run.is_ready(seat, job)
                and Compiled() in run.builds.get(job.solution_hash, {}).values()
            )
            if found := next(elsewhere, None):
                yield self._build(seat, *found)

    def _next_stint(self, seat: Seat, run: Run) -> list[Job]:
        jobs = run.dispatcher.next_stint(seat, lambda job: run.is_ready(seat, job))
        left = sum(other.dispatcher.count_waiting() for other in self.runs) if jobs else 0
        for job in jobs:
            job.compiled, job.stints_ahead = run.outcome(seat, job), -(-left // len(self.seats))
            job.expect_more = run.stay_warm and job is jobs[-1] and left < len(self.seats)
        return jobs

    def _can_build(self, seat: Seat) -> bool:
        host = seat.station.host
        return self._building[host] < seat.station.build_slots and not any(
            other.is_busy and other.place == (host, None) for other in self.seats
        )

    def _load(self, seat: Seat) -> tuple[float, bool]:
        return self._building[seat.station.host] / seat.station.build_slots, seat.is_busy

    def _build(self, seat: Seat, run: Run, job: Job) -> Building:
        self._building[seat.station.host] += 1
        run.builds.setdefault(job.solution_hash, {})[seat.place] = None
        order = order_for(run.jobs[job.solution_hash], seat.hello)
        return Building(seat, run, job.solution_hash, order)
