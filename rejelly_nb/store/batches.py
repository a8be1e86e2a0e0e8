"""What the store knows of the batches that were sent, so that another process can pick them up."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from time import time
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout

from rejelly_nb.core.budget.usage import Amount, UsageRecord
from rejelly_nb.core.values.json import dumps, parse_json
from rejelly_nb.store.database import Statement, StoreFile

KEPT_SECONDS = 29 * 24 * 3600  # how long both providers keep a batch's results

_ORIGIN = ("agent", "path", "generation", "turn", "prompt_version", "prompt_tokens")
_UNBOOKED = "FROM batch_requests r WHERE r.token = batches.token AND NOT is_booked"


@dataclass(slots=True)
class StoredBatch:
    """`token` is our name for it, and `id` the provider's. `name` is that of its job's run.

    Should the id never be recorded, the batch is found by its `file`, or among those made since
    `newest_before`, which is a time on the server's own clock.
    """

    token: str
    job: str
    name: str
    model: str
    url: str
    api: str
    size: int
    sent_at: float = 0
    newest_before: float = 0
    file: str | None = None
    id: str | None = None


class StoredRequest(NamedTuple):
    """`bound` is a cap's limit on the reply. `origin` is JSON, for booking it without its row."""

    token: str
    key: str
    salt: str
    bound: int | None
    held_nano_usd: int
    held_tokens: int
    origin: str
    is_booked: bool = False

    @property
    def held(self) -> Amount:
        return Amount(self.held_nano_usd, self.held_tokens, 1)


def origin_of(record: UsageRecord) -> str:
    return dumps([cast(dict[str, Any], record)[name] for name in _ORIGIN]).decode()


def read_origin(origin: str) -> dict[str, Any]:
    return dict(zip(_ORIGIN, parse_json(origin.encode()), strict=True))


def batches_out(file: StoreFile) -> list[StoredBatch]:
    """The batches of all jobs that have requests which are not yet booked, oldest first."""
    query = f"SELECT * FROM batches WHERE EXISTS (SELECT 1 {_UNBOOKED}) ORDER BY sent_at"
    return [StoredBatch(*row) for row in file.read(query)]


def batches_with(file: StoreFile, key: str) -> list[StoredBatch]:
    query = "SELECT batches.* FROM batch_requests JOIN batches USING (token) WHERE key = ?"
    return [StoredBatch(*row) for row in file.read(query, key)]


def requests_of(file: StoreFile, token: str) -> list[StoredRequest]:
    found = file.read("SELECT * FROM batch_requests WHERE token = ?", token)
    return list(map(StoredRequest._make, found))


def owed_by(file: StoreFile, job: str) -> dict[str, Amount]:
    """The most that each of a job's batches can still add to what is booked, by its token."""
    query = (
        "SELECT token, sum(held_nano_usd), sum(held_tokens), count(*)"
        " FROM batches CROSS JOIN batch_requests USING (token)"
        " WHERE job = ? AND NOT is_booked GROUP BY token"
    )
    found = [] if file.fault else file.read(query, job)  # it may be stuck in an older format
    return {token: Amount(*amount) for token, *amount in found}


def rows_out(
    file: StoreFile, batch: StoredBatch, salts: Container[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The salt and origin of each request that the batch still has out for these rows."""
    query = "SELECT salt, origin FROM batch_requests WHERE token = ? AND NOT is_booked"
    found = file.read(query, batch.token)
    return ((salt, read_origin(origin)) for salt, origin in found if salt in salts)


def saving(batch: StoredBatch, requests: Iterable[StoredRequest] = ()) -> list[Statement]:
    add = "INSERT INTO batch_requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
    own = "REPLACE INTO batches VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(batch)
    return [own, *((add, request) for request in requests)]


def marking_booked(request: StoredRequest) -> Statement:
    return "UPDATE batch_requests SET is_booked = 1 WHERE token = ? AND key = ?", request[:2]


def forgetting(request: StoredRequest) -> Statement:
    return "DELETE FROM batch_requests WHERE token = ? AND key = ?", request[:2]


def forgetting_all(token: str) -> Statement:
    return "DELETE FROM batch_requests WHERE token = ?", (token,)


def charging(job: str, token: str, amount: int) -> Statement:
    """Adds to what another job has spent, as if one of its own runs had booked it."""
    return (
        "INSERT INTO jobs VALUES (?, ?, ?, 0) ON CONFLICT (job, attempt)"
        " DO UPDATE SET spent_nano_usd = spent_nano_usd + excluded.spent_nano_usd",
        (job, token, amount),
    )


def tidying() -> list[Statement]:
    """Drops the batches that nothing more can be got from."""
    old = "SELECT token FROM batches WHERE sent_at < ?"
    return [
        (
            f"DELETE FROM batch_requests WHERE token IN ({old}) AND is_booked",
            (time() - KEPT_SECONDS,),
        ),
        (
            "DELETE FROM batches WHERE NOT EXISTS"
            " (SELECT 1 FROM batch_requests r WHERE r.token = batches.token)",
            (),
        ),
    ]


class BatchLock:
    """Only one run at a time follows a batch, since two would both book it."""

    def __init__(self, store_path: Path, token: str) -> None:
        self._path = store_path.with_suffix(f".{token}.lock")
        self._lock = FileLock(self._path, mode=0o600, blocking=False, thread_local=False)

    def take(self) -> bool:
        with suppress(Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def release(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                self._path.unlink()
            self._lock.release()
