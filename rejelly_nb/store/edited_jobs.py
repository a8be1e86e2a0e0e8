"""Noticing that a new job is an open one with some rows edited, added or removed.

Other rows make another job. Without this check, a user who mends the one row that failed would
repeat the tools of all the others.
"""

from collections.abc import Iterable

from rejelly_nb.errors import ResumeError
from rejelly_nb.store.journal import Journal

# A job's family is stored as one more of its runs, which spent nothing.
_JOIN_FAMILY = "REPLACE INTO jobs VALUES (?, ?, 0, 0)"
_LEAVE_FAMILY = "DELETE FROM jobs WHERE job = ? AND attempt = ?"
_OTHERS_IN_FAMILY = "SELECT job FROM jobs WHERE attempt = ? AND job != ?"
_ROWS_WITH_RESULTS = "SELECT DISTINCT salt FROM replies WHERE job != '' AND job = ?"
_COPY_ROW = (
    "REPLACE INTO replies SELECT salt, key, ?, entry FROM replies WHERE salt = ? AND job = ?"
)


def follow_edited_job(
    journal: Journal, family: str, salts: Iterable[str], resume: bool | None
) -> None:
    """Ask whether to take over such a job's tool results, or do as `resume` says.

    `family` is the same for all jobs of one agent and model, and `salts` are this job's rows.
    """
    others = journal.store.file.read(_OTHERS_IN_FAMILY, family, journal.job)
    if others and journal.reuse and not journal.begun_rows(""):
        rows = set(salts)
        for (earlier,) in others:
            _follow(journal, earlier, family, rows, resume)
    journal.note_statements([(_JOIN_FAMILY, (journal.job, family))])


def _follow(
    journal: Journal, earlier: str, family: str, rows: set[str], resume: bool | None
) -> None:
    """If `rows` has most of the earlier job's begun rows, ask. Either answer settles it."""
    file = journal.store.file
    shared = rows.intersection(salt for (salt,) in file.read(_ROWS_WITH_RESULTS, earlier))
    begun = Journal(journal.store, earlier, reuse=True).begun_rows("") if shared else set()
    if (repeated := len(begun & shared)) * 2 <= len(begun):
        return
    if resume is None:
        raise ResumeError(
            f"This agent's tools have already run for {repeated:,} of these rows, in a job that "
            "had some other rows and did not finish. Pass resume=True to keep those "
            "tool results, or resume=False to run the tools again for every row."
        )
    copies = [(_COPY_ROW, (journal.job, salt, earlier)) for salt in shared] if resume else []
    file.write(*copies, (_LEAVE_FAMILY, (earlier, family)))
