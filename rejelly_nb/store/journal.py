"""What a job keeps in the store, so that it can be resumed."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from threading import RLock

from filelock import BaseFileLock, FileLock, Timeout

from rejelly_nb.core.budget.usage import Amount, UsageRecord
from rejelly_nb.core.events.bus import Event, log
from rejelly_nb.core.runtime.replay import Entry
from rejelly_nb.core.runtime.resume import FAILED, Resuming, is_old
from rejelly_nb.errors import ResumeError
from rejelly_nb.store.batches import owed_by
from rejelly_nb.store.database import Statement
from rejelly_nb.store.store import (
    Store,
    entry_statements,
    open_store,
    pruning_statement,
    read_entry,
    rejection_statement,
    run_statements,
    scratch_store,
    usage_statement,
)

_LOCK_POLL_SECONDS = 0.1
_TRACES_AT_ONCE = 32  # packing them in a row is twice as fast, as the code stays in the CPU's cache
_REMOVE_USAGE = "DELETE FROM usage WHERE rowid = ? AND time = ? AND run_id = ? AND estimated"


@dataclass(slots=True, eq=False)
class ProvisionalRow:
    """A call in flight, as the ledger has it in case the process is killed."""

    record: UsageRecord
    rowid: int | None = None


class Journal:
    """The writes of one open job. The `note_` methods buffer theirs until `commit` or `flush`."""

    def __init__(self, store: Store, job: str, reuse: bool) -> None:
        self.store, self.job, self.reuse = store, job, reuse
        self._lock = RLock()  # sync tools book usage from their threads
        self._next_commit: list[Statement] = []
        self._traces: list[tuple[Sequence[Event], bool]] = []
        self._provisional: list[ProvisionalRow] = []
        self._commits = 0
        self._spend: Callable[[], Statement] | None = None
        self._deletions = store.file.deletions
        self.resuming = Resuming(keeps=not reuse)

    def earlier_spend(self) -> tuple[Amount, Amount]:
        """What earlier runs of this job spent, and what they left unconfirmed."""
        query = "SELECT attempt, spent_nano_usd, held_nano_usd FROM jobs WHERE job = ?"
        # A run may be both in the file and in its fallback. The fallback's row is the later.
        runs = {attempt: spend for attempt, *spend in self.store.file.read(query, self.job)}
        spent = sum(spent for spent, _ in runs.values())
        return Amount(spent), Amount(sum(held for _, held in runs.values()))

    def follow_spend(self, read: Callable[[], tuple[int, int]]) -> None:
        """Store with every commit what a new run of this job has spent and has unconfirmed."""
        attempt = os.urandom(8).hex()
        self._spend = lambda: (
            "REPLACE INTO jobs VALUES (?, ?, ?, ?)",
            (self.job, attempt, *read()),
        )

    def note_usage(self, record: UsageRecord) -> None:
        with self._lock:
            self._next_commit.append(usage_statement(record))

    def note_rejection(self, time: float, request: str) -> None:
        self.note_statements([rejection_statement(time, request)])

    def note_sending(self, record: UsageRecord) -> ProvisionalRow:
        with self._lock:
            self._provisional.append(row := ProvisionalRow(record))
        return row

    def note_answered(self, row: ProvisionalRow) -> None:
        with self._lock:
            if row in self._provisional:
                self._provisional.remove(row)
            else:
                place = row.rowid, row.record["time"], row.record["run_id"]
                self._next_commit.append((_REMOVE_USAGE, place))

    @property
    def was_deleted(self) -> bool:
        return self.store.file.deletions != self._deletions

    def fault(self) -> str | None:
        """Why a later run would not find what this one commits, if it wouldn't."""
        self.store.file.close_if_deleted()
        return "it was deleted while the job ran" if self.was_deleted else self.store.file.fault

    def note_entry(self, salt: str, key: str, entry: Entry, job: str) -> None:
        with self._lock:
            self._next_commit += entry_statements(salt, key, entry, job)

    def note_statements(self, statements: Iterable[Statement]) -> None:
        with self._lock:
            self._next_commit += statements

    def note_run(self, events: Sequence[Event], is_row: bool) -> None:
        self._traces.append((events, is_row))
        if len(self._traces) >= _TRACES_AT_ONCE:
            self._note_traces()

    def _note_traces(self) -> None:
        with self._lock:
            traces, self._traces = self._traces, []
            for events, is_row in traces:
                self._next_commit += run_statements(events, is_row)
            if traces:
                self._next_commit.append(pruning_statement())

    def commit(self) -> None:
        with self._lock:
            due, self._next_commit = self._next_commit, []
            rows, self._provisional = self._provisional, []
            if self._spend:
                due.append(self._spend())
            if due or rows:
                added = [usage_statement(row.record) for row in rows]
                rowids = self.store.file.write(*due, *added)
                for row, rowid in zip(rows, rowids[len(due) :], strict=True):
                    row.rowid = rowid
            self._commits += 1

    def commit_soon(self) -> None:
        """Commit after the tasks that are ready, so that one commit serves them all.

        It is done by the time that the caller is back from an `asyncio.sleep(0)`.
        """
        asyncio.get_running_loop().call_soon(self._commit_unless_done, self._commits)

    def _commit_unless_done(self, commits: int) -> None:
        with self._lock:
            if self._commits == commits:
                self.commit()

    def flush(self) -> None:
        """Commit, with the traces too."""
        self._note_traces()
        self.commit()

    def has_replies(self, salt: str) -> bool:
        return bool(self.store.file.read("SELECT 1 FROM replies WHERE salt = ? LIMIT 1", salt))

    def resume(self, resume: bool | None, is_pilot: bool = False) -> None:
        """Go on as the user chose. With no choice, raise if the tool results may be out of date."""
        self.resuming = Resuming(bool(resume) or not self.reuse, is_pilot)
        if resume is False:
            self.finish()
        elif resume is None and not owed_by(self.store.file, self.job):  # a batch may take a day
            for _, entry in self._tool_results(self.job, self.job + "~"):
                if "time" not in entry:
                    raise ResumeError.since("an older version didn't record what its tools saw")
                if is_old(entry) and not entry.get("pilot"):
                    raise ResumeError.since("its tool results are over a day old")

    def begun_rows(self, arm: str) -> set[str]:
        """The salts of the rows that have tool results, other than a pilot's."""
        results = self._tool_results(self.job + arm, self.job + arm)
        return {salt for salt, entry in results if not entry.get("pilot")}

    def finished_rows(self, arm: str) -> set[str]:
        """The salts of the rows with tool results that ended `ok`."""
        query = "SELECT salt, entry FROM replies WHERE job != '' AND job = ? AND key = ?"
        ended = self.store.file.read(query, self.job + arm, FAILED)
        return {salt for salt, text in ended if read_entry(text) == {FAILED: False}}

    def _tool_results(self, first_job: str, last_job: str) -> Iterator[tuple[str, Entry]]:
        query = "SELECT salt, entry FROM replies WHERE job != '' AND job BETWEEN ? AND ?"
        for salt, text in self.store.file.read(query, first_job, last_job):
            entry = read_entry(text) or {}
            if entry.keys() & {"content", "value", "raised"} and not entry.get("reuse"):
                yield salt, entry

    def finish(self) -> None:
        """Close the job: its next run starts from no spend, and runs its tools again."""
        arms, self._spend = (self.job, self.job + "~"), None
        self.store.file.erase(
            ("DELETE FROM jobs WHERE job = ?", (self.job,)),
            ("DELETE FROM replies WHERE job != '' AND job BETWEEN ? AND ?", arms),
        )


@asynccontextmanager
async def open_journal(job: str, reuse: bool) -> AsyncIterator[Journal]:
    """Open and lock a job's journal. Without `reuse`, it is private and temporary."""
    if not reuse:
        journal = Journal(scratch_store(), os.urandom(16).hex(), reuse)
        try:
            yield journal
        finally:
            journal.finish()
        return
    store = open_store()
    store.file.try_again()
    store.file.write()  # makes the folder, and finds out whether it can be used
    if store.file.fault or store.file.path is None:
        yield Journal(store, job, reuse)
        return
    path = store.file.path.with_suffix(f".{job}.lock")
    lock = FileLock(path, mode=0o600, blocking=False)
    await _take(lock)
    journal = Journal(store, job, reuse)
    try:
        yield journal
    finally:
        if journal.fault() and journal.was_deleted:
            log.warning(
                "%s was deleted while a job ran. The replies and usage that it had are lost, and "
                "another run would pay for them again.",
                store.file.path,
            )
        with suppress(OSError):  # delete the lock file, or every job would leave one behind
            path.unlink()
        lock.release()


async def _take(lock: BaseFileLock) -> None:
    """Wait until no other run has this job: both would pay, and together pass the cap."""
    for tries in count():
        try:
            lock.acquire()
            return
        except Timeout:
            if not tries:
                log.warning(
                    "The same job is running elsewhere. Waiting for it, to reuse its replies."
                )
        except OSError:  # the folder can't be written, which the store itself will report
            return
        await asyncio.sleep(_LOCK_POLL_SECONDS)
