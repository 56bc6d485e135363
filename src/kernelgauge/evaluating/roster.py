"""A judge's candidate processes: the one at work, a spare, and those that are finished.

Making or ending a CUDA context takes longer than a whole evaluation. Both happen during a
solution's first call, which is not timed, and are over before anything is.
"""

import socket

from kernelgauge.evaluating.remote import Remote


class Roster:
    def __init__(self, requests: socket.socket, arena_descriptor: int) -> None:
        self._requests, self._descriptor = requests, arena_descriptor
        self._finished: list[Remote] = []
        self._ending: list[Remote] = []
        self._spare: Remote | None = None
        self.current: Remote | None = None

    def hire(self) -> Remote:
        """A process that has run no solution's code."""
        self.settle()
        spare, self._spare = self._spare, None
        remote = spare or Remote(self._requests, self._descriptor)
        remote.wait_until_ready()
        self.current = remote
        return remote

    def retire(self) -> None:
        """Set the current process aside. It is idle, and stays paused until it is ended."""
        if self.current is not None:
            self.current.pause()
            self._finished.append(self.current)
            self.current = None

    def dismiss(self) -> None:
        """End every process that has run a solution's code, and wait for that."""
        self.retire()
        while self._finished:
            self._finished.pop().process.close()
        self.settle()

    def work_ahead(self) -> None:
        if self._spare is None:
            self._spare = Remote(self._requests, self._descriptor)
        for remote in self._finished:
            remote.process.kill()
        self._ending, self._finished = self._ending + self._finished, []

    def settle(self) -> None:
        """Wait until no context is being made or ended."""
        while self._ending:
            self._ending.pop().process.close()
        if self._spare is not None and not self._spare.is_alive():
            self._spare = None
