"""The accepted tasks and their results, in SQLite. What a method has written is on the disk.

A task is one submission. Identical submissions share one piece of work, which has the result.
"""

import logging
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kernelgauge.errors import InputError, KernelgaugeError, StorageError
from kernelgauge.serving.bodies import Outcome, Submission, Task

VERSION = 2

_log = logging.getLogger(__name__)
_GROWTH_BYTES = 1 << 30
_LEAST_FREE_BYTES = 64 << 20  # on a full disk, a small write can still fit in SQLite's log
_APPLICATION_ID = int.from_bytes(b"KGts", "big")
_SCHEMA = f"""
BEGIN;
CREATE TABLE work (
    number INTEGER PRIMARY KEY,
    key TEXT,
    status TEXT NOT NULL,
    starts INTEGER NOT NULL DEFAULT 0,
    definition TEXT NOT NULL,
    submission TEXT NOT NULL,
    outcome TEXT
);
CREATE INDEX work_by_key ON work (key);
CREATE INDEX work_by_status ON work (status);
CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    solution TEXT NOT NULL,
    work INTEGER NOT NULL REFERENCES work
) WITHOUT ROWID;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
# Tasks of version 1 have no time, and age from this moment.
_TO_VERSION_2 = """
BEGIN;
ALTER TABLE work ADD COLUMN finished_s REAL;
ALTER TABLE tasks ADD COLUMN is_cancelled INTEGER NOT NULL DEFAULT 0;
UPDATE work SET finished_s = strftime('%s') WHERE outcome IS NOT NULL;
CREATE INDEX work_by_age ON work (finished_s);
CREATE INDEX tasks_by_work ON tasks (work);
PRAGMA user_version = 2;
COMMIT;
"""
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
_TIME_TO_READ_S = 60
_UNFINISHED = "status IN ('pending', 'running')"
_COUNT_UNFINISHED = f"SELECT count(*) FROM work WHERE {_UNFINISHED}"


class QueueFull(KernelgaugeError):
    """Nothing was accepted, and the same request may succeed later."""


class UnknownTask(KernelgaugeError):
    """The store has no task with this id."""


@dataclass(frozen=True)
class Work:
    number: int
    starts: int
    """How often a server has died while this was running."""
    submission: str


class TaskStore:
    """For the threads of one process. Work that was running when it last closed is pending."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.files = [Path(f"{path}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")]
        self._warning_size = _GROWTH_BYTES
        self.fault: str | None = None
        """Why the last write failed, until one has succeeded."""
        self._file_lock = FileLock(f"{path}.lock", thread_local=False)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file_lock.acquire(blocking=False)
            path.touch(0o600)
            self._database = sqlite3.connect(path, check_same_thread=False)
            self._open()
        except Timeout:
            raise InputError(f"{path}: another server uses it; name another --store") from None
        except (OSError, sqlite3.Error, InputError) as error:
            self._file_lock.release()
            raise InputError(f"{path}: can't hold tasks ({error}); name another --store") from None

    def add(
        self, submission: Submission, key: str | None, most_unfinished: int, task_id: str = ""
    ) -> str:
        """Returns the task's id. Work with the same key is not done again.

        A `task_id` that the client chose stands for its latest submission. The id that is
        returned stands for this one for good.
        """
        own_id, solution = uuid.uuid4().hex, submission.solution
        own_id = f"{task_id}\x01{own_id}" if task_id else own_id
        with self._transaction() as database:
            query = "SELECT max(number) FROM work WHERE key = ?"
            if number := database.execute(query, [key]).fetchone()[0]:
                update = "UPDATE work SET finished_s = ? WHERE number = ? AND finished_s"
                database.execute(update, [time.time(), number])
            elif database.execute(_COUNT_UNFINISHED).fetchone()[0] >= most_unfinished:
                raise QueueFull(f"{most_unfinished} tasks are waiting; submit it again later")
            else:
                number = database.execute(
                    "INSERT INTO work (key, definition, submission, status) VALUES (?, ?, ?, ?)",
                    [key, solution.definition, submission.model_dump_json(), "pending"],
                ).lastrowid
            for name in filter(None, (own_id, task_id)):
                row = [name, solution.name, number]
                database.execute("REPLACE INTO tasks VALUES (?, ?, ?, 0)", row)
        return own_id

    def cancel(self, task_id: str) -> tuple[int, bool]:
        """Returns the number of its work, and whether another task still wants that."""
        with self._transaction() as database:
            query = (
                f"SELECT work FROM tasks JOIN work ON work = number WHERE id = ? AND {_UNFINISHED}"
            )
            if (found := database.execute(query, [task_id]).fetchone()) is None:
                raise UnknownTask(f"Task not found, or it has finished: {task_id}")
            database.execute(
                "UPDATE tasks SET is_cancelled = 1 WHERE work = ? AND id >= ? AND id < ?",
                [*found, task_id, f"{task_id}\x02"],
            )
            query = "SELECT 1 FROM tasks WHERE work = ? AND NOT is_cancelled"
            if database.execute(query, found).fetchone():
                return int(found[0]), True
            database.execute(
                "UPDATE work SET status = 'cancelled', key = NULL, finished_s = ? WHERE number = ?",
                [time.time(), *found],
            )
        return int(found[0]), False

    def expire(self, most_s: float | None, most_bytes: int | None) -> None:
        """Remove finished tasks, the oldest first. For size alone, none that has just finished."""
        oldest = (
            "SELECT number, finished_s FROM work WHERE finished_s > 0 ORDER BY finished_s LIMIT 1"
        )
        with self._transaction() as database:
            while found := database.execute(oldest).fetchone():
                age_s = time.time() - found[1]
                is_full = most_bytes and database.execute(_USED_BYTES).fetchone()[0] > most_bytes
                if not ((most_s and age_s > most_s) or (is_full and age_s > _TIME_TO_READ_S)):
                    break
                database.execute("DELETE FROM tasks WHERE work = ?", found[:1])
                database.execute("DELETE FROM work WHERE number = ?", found[:1])

    def oldest_pending(self) -> Work | None:
        found = self._execute(
            "SELECT number, starts, submission FROM work WHERE status = 'pending' "
            "ORDER BY number LIMIT 1"
        )
        return Work(*found) if found else None

    def begin(self, number: int) -> None:
        update = "UPDATE work SET status = 'running', starts = starts + 1 WHERE number = ?"
        self._execute(update, number)

    def finish(self, number: int, key: str | None, outcome: Outcome) -> None:
        """A failure has no key, so that the same submission is tried anew."""
        status, key = ("failed", None) if outcome.error else ("completed", key)
        with self._transaction() as database:
            database.execute(
                "UPDATE work SET status = ?, key = ?, outcome = ?, finished_s = ? "
                f"WHERE number = ? AND {_UNFINISHED}",
                [status, key, outcome.model_dump_json(), time.time(), number],
            )
            self._warn_of_growth()

    def task(self, task_id: str) -> Task:
        columns = "solution, definition, is_cancelled, status, outcome"
        name, definition, is_cancelled, status, text = self._row(task_id, columns)
        if is_cancelled:
            status, text = "cancelled", None
        outcome = Outcome.model_validate_json(text or "{}")
        for trace in outcome.traces or ():
            trace["solution"] = name  # the work may have been done under another
        return Task(
            task_id=task_id, status=status, definition=definition, solution=name, **dict(outcome)
        )

    def unfinished_work(self, task_ids: Sequence[str]) -> set[int]:
        rows = (
            self._row(task_id, f"number, {_UNFINISHED} AND NOT is_cancelled")
            for task_id in task_ids
        )
        return {int(number) for number, is_unfinished in rows if is_unfinished}

    def current_fault(self) -> str | None:
        """`fault`, which a test write clears if the store can be written again."""
        with suppress(StorageError, OSError):
            if self.fault and shutil.disk_usage(self._path).free >= _LEAST_FREE_BYTES:
                self._execute(f"PRAGMA user_version = {VERSION}")
                self.fault = None
        return self.fault

    def count_unfinished(self) -> int:
        return int(self._execute(_COUNT_UNFINISHED)[0])

    def close(self) -> None:
        """An orderly shutdown does not count as a crash for the running work."""
        try:
            self._execute(
                "UPDATE work SET status = 'pending', starts = starts - 1 WHERE status = 'running'"
            )
        finally:
            with self._lock:
                self._database.close()
                self._file_lock.release()

    def _open(self) -> None:
        database = self._database
        kind, version, tables = (
            database.execute(query).fetchone()[0]
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if tables and kind != _APPLICATION_ID:
            raise InputError("it is another program's database")
        if version > VERSION:
            raise InputError(
                f"it has version {version}, and this release reads {VERSION}: upgrade kernelgauge"
            )
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        if not tables:
            database.executescript(_SCHEMA)
        if version < 2:
            database.executescript(_TO_VERSION_2)
        with database:
            database.execute("UPDATE work SET status = 'pending' WHERE status = 'running'")

    def _warn_of_growth(self) -> None:
        """By default no result is dropped, since a client may not have read it yet."""
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        if (size := self._database.execute(query).fetchone()[0]) >= self._warning_size:
            self._warning_size = size + _GROWTH_BYTES
            _log.warning(
                "%s: has grown to %.1f GiB, as it keeps finished tasks; give --keep-hours or "
                "--keep-mb, or once their results are read, stop the server and move or delete it",
                self._path,
                size / 2**30,
            )

    def _row(self, task_id: str, columns: str) -> Any:
        query = f"SELECT {columns} FROM tasks JOIN work ON work = number WHERE id = ?"
        if (found := self._execute(query, task_id)) is None:
            raise UnknownTask(f"Task not found: {task_id}")
        return found

    def _execute(self, statement: str, *values: object) -> Any:
        """In a transaction of its own. Returns the first row, if there is one."""
        with self._transaction() as database:
            return database.execute(statement, values).fetchone()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                changes = self._database.total_changes
                with self._database:
                    yield self._database
                if self._database.total_changes > changes:
                    self.fault = None
        except sqlite3.Error as error:
            self.fault = f"{self._path}: can't be used ({error}); free space or fix the permissions"
            raise StorageError(self.fault) from error
