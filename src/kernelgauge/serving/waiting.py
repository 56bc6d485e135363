"""Requests that wait for tasks. They hold no thread, and their number is bounded."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from kernelgauge.serving.store import QueueFull, TaskStore


@dataclass(eq=False)
class _Waiter:
    pending: set[int]
    done: asyncio.Event = field(default_factory=asyncio.Event)


class WaitingRoom:
    """Only `finished` may be called from outside the event loop's thread."""

    def __init__(self, store: TaskStore, most: int) -> None:
        self._store, self._most = store, most
        self._waiters: set[_Waiter] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_open = True

    async def wait(
        self, task_ids: Sequence[str], timeout_s: float, hang_up: Callable[[], Awaitable[object]]
    ) -> None:
        """Until all of the tasks have finished, the time is up, or the client has gone."""
        self._loop = asyncio.get_running_loop()
        waiter = _Waiter(await asyncio.to_thread(self._store.unfinished_work, task_ids))
        if not (waiter.pending and timeout_s > 0 and self._is_open):
            return
        if len(self._waiters) >= self._most:
            raise QueueFull(
                f"{self._most} requests are waiting; wait for many tasks with POST /tasks/batch"
            )
        self._waiters.add(waiter)
        hung_up, deadline_s = asyncio.ensure_future(hang_up()), self._loop.time() + timeout_s
        hung_up.add_done_callback(lambda _: waiter.done.set())
        try:
            # Some may have finished before it was listed, and a wake-up may be for a twin task.
            while self._is_open and not hung_up.done():
                waiter.done.clear()
                waiter.pending = set()  # so that whatever ends during the query wakes it
                waiter.pending = await asyncio.to_thread(self._store.unfinished_work, task_ids)
                if not waiter.pending or self._loop.time() >= deadline_s:
                    break
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(waiter.done.wait(), deadline_s - self._loop.time())
        finally:
            self._waiters.remove(waiter)
            hung_up.cancel()

    def finished(self, number: int) -> None:
        if self._loop and self._is_open:
            self._loop.call_soon_threadsafe(self._mark_finished, number)

    def close(self) -> None:
        """Every request is answered now, with its tasks as they stand."""
        self._is_open = False
        for waiter in self._waiters:
            waiter.done.set()

    def _mark_finished(self, number: int) -> None:
        for waiter in self._waiters:
            waiter.pending.discard(number)
            if not waiter.pending:
                waiter.done.set()
