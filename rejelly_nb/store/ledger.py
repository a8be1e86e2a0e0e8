"""The one place to ask what was used, whether the records are in memory, spooled or stored."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from rejelly_nb import store
from rejelly_nb.core.budget.totals import Tally, UsageStats
from rejelly_nb.core.budget.usage import ADDED_IN_FORMAT_2, UsageRecord
from rejelly_nb.core.events.types import USAGE
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.store.history import ROW_ID
from rejelly_nb.store.spool import Batch, Spool, batch_of, filtered, row_ids

UsageByPath = Mapping[str, UsageStats]
"""What each agent used itself, by its path, such as `planner/critic`."""

_IdsIn = Callable[[Batch], Sequence[str]]


class Ledger:
    """`count` grows with every record, so a view can tell whether there is anything new."""

    def __init__(self) -> None:
        self.count = 0
        self._spool = Spool()
        self._totals: defaultdict[str, Tally] = defaultdict(Tally)
        if hasattr(os, "register_at_fork"):  # a child would write into its parent's file
            os.register_at_fork(after_in_child=self._spool.reset)

    def add(self, record: UsageRecord) -> None:
        self._spool.add(record)
        self._totals[record["path"]].add(record)
        self.count += 1

    def reject(self, time: float, request: str) -> None:
        self._spool.reject(time, request)

    def totals(self, runs: Iterable[Run] | None = None) -> UsageByPath:
        """The totals of these runs, or of all that this process has used."""
        if runs is None:
            return {path: tally.read() for path, tally in list(self._totals.items())}
        totals: defaultdict[str, UsageStats] = defaultdict(UsageStats)
        for run in runs:
            if run.kind != "job":
                for record in USAGE.data_in(run.events):
                    totals[record["path"]].add(record)
            elif (usage := run.usage).count:
                totals[run.name] = usage
        return totals

    def records(self) -> Iterator[Batch]:
        """Those of this process, oldest first."""
        return self._spool.batches()

    def records_of_runs(self, runs: Sequence[Run]) -> Iterator[Batch]:
        # Deduplicate by identity, since an inner run shares its events with the runs around it.
        events = {id(event): event for run in runs if run.kind != "job" for event in run.events}
        yield batch_of(map(in_format_2, USAGE.data_in(events.values())))
        job_ids = {run.id for run in runs if run.kind == "job"}
        yield from self._search(job_ids, itemgetter("root_id"), "root_id")

    def records_of_rows(self, run_ids: Iterable[str]) -> Iterator[Batch]:
        return self._search(set(run_ids), row_ids, ROW_ID)

    def _search(self, ids: set[str], ids_in: _IdsIn, id_sql: str) -> Iterator[Batch]:
        """The records with these ids. The store is asked for those that this process lacks."""
        missing = set(ids)
        for batch in _having(ids, ids_in, self._spool.batches(ids) if ids else ()):
            missing.difference_update(ids_in(batch))
            yield batch
        for history in store.open_store().histories() if missing else ():
            yield from _having(missing, ids_in, history.batches_around(id_sql, missing))


def _having(ids: set[str], ids_in: _IdsIn, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if any(wanted := [id in ids for id in ids_in(batch)]):
            yield filtered(batch, wanted)


def in_format_2(record: UsageRecord) -> Mapping[str, Any]:
    """Of an older record's outcome, only a failure is known."""
    if "outcome" in record:
        return record
    outcome = None if record["status"] == "ok" else "failed"
    return dict.fromkeys(ADDED_IN_FORMAT_2) | {**record, "outcome": outcome}


ledger = Ledger()
