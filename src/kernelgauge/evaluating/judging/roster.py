"""A judge's candidate processes: the one at work, the spares, and those that are finished.

Making or ending a CUDA context takes longer than a whole evaluation. Both happen during a
solution's first call, which is not timed, and are over before anything is.
"""

import socket

from kernelgauge.evaluating.arena import Arena
from kernelgauge.evaluating.judging.candidate_handle import CandidateHandle
from kernelgauge.evaluating.judging.stopwatch import stopwatch


class Roster:
    def __init__(self, requests: socket.socket, arena: Arena, most_spares: int) -> None:
        self._requests, self._arena, self._most_spares = requests, arena, most_spares
        self._spares: list[CandidateHandle] = []
        self._finished: list[CandidateHandle] = []
        self._ending: list[CandidateHandle] = []
        self.current: CandidateHandle | None = None

    @stopwatch.stage("processes")
    def hire(self) -> CandidateHandle:
        """A process that has run no solution's code."""
        self.settle()
        candidate = (
            self._spares.pop() if self._spares else CandidateHandle(self._requests, self._arena)
        )
        candidate.wait_until_ready()
        self.current = candidate
        return candidate

    def retire(self) -> None:
        """Set the current process aside. It is idle, and stays paused until it is ended."""
        self._kill_finished()
        if self.current is not None:
            self.current.pause()
            self._finished.append(self.current)
            self.current = None

    def dismiss(self, spares_too: bool = False) -> None:
        """End every process that has run a solution's code, and wait for that."""
        self.retire()
        if spares_too:
            self._finished, self._spares = self._finished + self._spares, []
        self._kill_finished()
        self.settle()

    @stopwatch.stage("processes")
    def work_ahead(self, needed: int) -> None:
        """Spares start together, which is quicker than one by one."""
        if not self._spares:
            count = min(needed, self._most_spares)
            self._spares = [self._start() for _ in range(count)]
        self._kill_finished()

    @stopwatch.stage("processes")
    def settle(self) -> None:
        """Wait until no context is being made or ended."""
        while self._ending:
            self._ending.pop().process.close()
        self._spares = [spare for spare in self._spares if spare.is_alive()]

    def _start(self) -> CandidateHandle:
        return CandidateHandle(self._requests, self._arena)

    def _kill_finished(self) -> None:
        while self._finished:
            self._ending.append(self._finished.pop())
            self._ending[-1].process.kill()
