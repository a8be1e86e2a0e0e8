"""What a job keeps in the store for one of its rows."""

from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.runtime.replay import Entry
from rejelly_nb.core.runtime.resume import FAILED, WOULD_REPEAT, WOULD_SPEND, ResumedRow
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.store import StoredReplies, read_entry

_FORGET = "DELETE FROM replies WHERE salt = ? AND key = ? AND job = ?"


class RowReplies:
    """The stored replies and tool results of one row. `arm` sets apart the runs of `compare`.

    Each entry notes how far into its row it arrived, so that a reused row can still say how long
    it takes when it is not reused. The time that its `account` waited for a cap is left out.
    """

    serves_tools = True

    def __init__(
        self, journal: Journal, salt: str, arm: str, account: Account, rehearses: bool
    ) -> None:
        self._journal, self._salt, self._job = journal, salt, journal.job + arm
        self._began, self._account = perf_counter(), account
        resuming = journal.resuming
        self.resuming = replace(resuming, is_rehearsal=True) if rehearses else resuming
        self.would_repeat: str | None = None  # a tool that ran, and can't be served next time
        self.would_spend = False  # whether a rehearsal was stopped
        self._has_results = False
        self._new_errors: list[str] = []
        self.tools = ResumedRow(self, self.reload(), self.resuming)

    def reload(self) -> dict[str, Entry]:
        """All that is stored for the row by now, as `get` gives it."""
        self._stored = self._read()
        return {key: entry for key, (entry, _) in self._stored.items()}

    def _read(self) -> dict[str, tuple[Entry, float]]:
        query = "SELECT key, entry FROM replies WHERE salt = ? AND job IN ('', ?)"
        found = self._journal.store.file.read(query, self._salt, self._job)
        entries = {key: entry for key, text in found if (entry := read_entry(text))}
        return {key: (entry, entry.pop("row_seconds", 0)) for key, entry in entries.items()}

    @property
    def seconds(self) -> float:
        """The row's time so far, as if nothing had been reused."""
        return perf_counter() - self._account.waited_s - self._began

    def get(self, key: str) -> Entry | None:
        entry, row_seconds = self._stored.get(key, (None, 0))
        self._began -= max(0, row_seconds - self.seconds)
        return entry

    def put(self, key: str, entry: Entry) -> None:
        if key == WOULD_REPEAT:
            self.would_repeat = entry["tool"]
        elif key == WOULD_SPEND:
            self.would_spend = True
        elif not ("error" in entry and self.resuming.is_pilot):  # the full run tries it again
            self._store(key, entry)

    def _store(self, key: str, entry: Entry) -> None:
        timed = {**entry, "row_seconds": round(self.seconds, 4)}
        if "sees" in entry:
            self._has_results = True
            timed.setdefault("pilot", self.resuming.is_pilot)
        if is_error := "error" in entry:
            self._new_errors.append(key)
        lasts = self._journal.reuse and ("message" in entry or entry.get("reuse")) and not is_error
        self._journal.note_entry(self._salt, key, timed, "" if lasts else self._job)
        if "message" in entry:
            self._journal.commit_soon()
        else:  # losing a tool's result would repeat what the tool did
            self._journal.commit()

    def note_end(self, failed: bool) -> None:
        """A row that failed forgets its tools' errors, so that those calls are tried again.

        Only such a row has its changed tools run again under `resume=True`.
        """
        has_results = self._has_results or any("sees" in e for e, _ in self._stored.values())
        if has_results:
            self._journal.note_entry(self._salt, FAILED, {FAILED: failed}, self._job)
        if failed:
            earlier = [key for key, (entry, _) in self._stored.items() if "error" in entry]
            errors = [(_FORGET, (self._salt, key, self._job)) for key in earlier + self._new_errors]
            self._journal.note_statements(errors)
            if errors or has_results:
                self._journal.commit()

    def discard(self, keys: Iterable[str]) -> None:
        self._journal.commit()  # or else a reply that is waiting would be stored afterwards
        StoredReplies(self._journal.store.file, self._salt, True).discard(keys)
