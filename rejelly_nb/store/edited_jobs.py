"""Noticing that a new job is an open one with some rows edited, added or removed.

Running it afresh would repeat the tools of every finished row, to mend one that had failed.
"""

from collections.abc import Iterable

from rejelly_nb.errors import ResumeError
from rejelly_nb.store.journal import Journal

_COPY = "REPLACE INTO replies SELECT salt, key, ?, entry FROM replies WHERE job != '' AND job = ?"
_UNLINK = "DELETE FROM jobs WHERE job = ? AND attempt = ?"


def follow_edited_job(
    journal: Journal, family: str, salts: Iterable[str], resume: bool | None
) -> None:
    """Ask whether to take over such a job's tool results, or do as the user chose.

    Jobs of one agent and model have one `family`, which each notes as a run that spent nothing.
    """
    file = journal.store.file
    query = "SELECT job FROM jobs WHERE attempt = ? AND job != ?"
    others = [job for (job,) in file.read(query, family, journal.job)]
    if others and journal.reuse and not journal.begun_rows(""):
        rows = set(salts)
        for job in others:
            finished = Journal(journal.store, job, reuse=True).finished_rows("")
            if (shared := len(finished & rows)) * 2 > len(finished):
                _settle(journal, job, family, shared, resume)
    journal.note_statements([("REPLACE INTO jobs VALUES (?, ?, 0, 0)", (journal.job, family))])


def _settle(journal: Journal, earlier: str, family: str, shared: int, resume: bool | None) -> None:
    if resume is None:
        raise ResumeError.since(
            f"its rows have changed since, but its tools have already run for {shared:,} of these"
        )
    copy = [(_COPY, (journal.job, earlier))] if resume else []
    journal.store.file.write(*copy, (_UNLINK, (earlier, family)))
