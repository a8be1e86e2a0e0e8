"""What a job keeps in the store for one of its rows."""

from collections.abc import Iterable
from time import perf_counter

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.runtime.replay import Entry
from rejelly_nb.core.runtime.resume import FAILED, WOULD_REPEAT, ResumedRow
from rejelly_nb.store.journal import Journal
from rejelly_nb.store.store import StoredReplies, read_entry


class RowReplies:
    """The stored replies and tool results of one row. `arm` sets apart the runs of `compare`.

    Each entry notes how far into its row it arrived, so that a reused row can still say how long
    it takes when it is not reused. The time that its `account` waited for a cap is left out.
    """

    serves_tools = True

    def __init__(self, journal: Journal, salt: str, arm: str, account: Account) -> None:
        self._journal, self._salt, self._job = journal, salt, journal.job + arm
        self._began, self._account = perf_counter(), account
        self.resuming = journal.resuming
        self.would_repeat: str | None = None  # a tool that ran, and can't be served next time
        self._has_results = False
        self._errors: dict[str, Entry] = {}  # kept only if the row ends well despite them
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
            return
        lasts = self._journal.reuse and ("message" in entry or entry.get("reuse"))
        timed = {**entry, "row_seconds": round(self.seconds, 4)}
        if "sees" in entry:
            self._has_results = True
            timed.setdefault("pilot", self.resuming.is_pilot)
        if "error" in entry:
            self._errors[key] = timed
        else:
            job = "" if lasts else self._job
            self._journal.note_entry(self._salt, key, timed, job)
            if "message" in entry:
                self._journal.commit_soon()
            else:  # losing a tool's result would repeat what the tool did
                self._journal.commit()

    def note_end(self, failed: bool) -> None:
        """Only a row that failed has its changed tools run again under `resume=True`."""
        has_results = self._has_results or any("sees" in e for e, _ in self._stored.values())
        errors = {} if failed or self.resuming.is_pilot else self._errors
        if has_results:
            self._journal.note_entry(self._salt, FAILED, {FAILED: failed}, self._job)
        for key, entry in errors.items():
            self._journal.note_entry(self._salt, key, entry, self._job)
        if errors or (has_results and failed):
            self._journal.commit()

    def discard(self, keys: Iterable[str]) -> None:
        self._journal.commit()  # or else a reply that is waiting would be stored afterwards
        StoredReplies(self._journal.store.file, self._salt, True).discard(keys)
