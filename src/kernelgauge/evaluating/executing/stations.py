"""What the executor needs of a place to evaluate in: this machine, or a Ray cluster."""

from collections.abc import Sequence
from typing import Protocol

from kernelgauge.evaluating.messages import Compile, Compiled, Derive, Derived, Hello, Job, Report


class Station(Protocol):
    """One device with its judge. Each method raises Lost once the station is gone."""

    name: str
    host: str
    """Stations on one host share its cores and its build cache."""
    build_slots: int
    """How many builds its host can take at once. Known after `hello`."""

    def hello(self) -> Hello:
        """Waits until the judge is ready. Raises UnavailableError if the device can't be used."""

    def ping(self) -> None: ...

    def compile(self, order: Compile) -> Compiled:
        """May be called from many threads, also during `evaluate`."""

    def evaluate(self, job: Job) -> Report: ...

    def derive(self, order: Derive, limit_s: float) -> Derived: ...


class Site(Protocol):
    patience_s: float | None
    """How long to wait for a missing station. None if all must start, and none comes later."""

    def new_stations(self) -> Sequence[Station]:
        """At first all of them, then those that have joined or replace a lost one."""

    def expect_triton(self) -> None: ...

    def close(self) -> None: ...
