"""The store: the usage ledger, traces and reusable replies, kept between sessions."""

import atexit
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any, cast

from pydantic_core import from_json

from rejelly_nb.core.budget.lengths import WINDOW, ReplyLengths
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.collector import rare_collections
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.earlier import restore_earlier, to_json
from rejelly_nb.core.events.types import ChatLink
from rejelly_nb.core.runtime.replay import Entry, ReplaySource
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.values.json import clean_text, dumps
from rejelly_nb.errors import RunNotFoundError
from rejelly_nb.store.attachments import attach, detach
from rejelly_nb.store.database import Statement, StoreFile
from rejelly_nb.store.history import JSON_FIELDS, History
from rejelly_nb.store.redact import privacy, without_text
from rejelly_nb.store.spool import FIELDS

FILE_NAME = "store.sqlite"
MAX_TRACE_BYTES = 512 * 2**20

_LINK_SALT = "chat"  # the turns of conversations are rows of `replies`
_PLAIN_FIELDS = tuple(field for field in FIELDS if field not in JSON_FIELDS)
_plain_values = itemgetter(*_PLAIN_FIELDS)
_ADD_USAGE = (
    f"INSERT INTO usage ({', '.join(_PLAIN_FIELDS + JSON_FIELDS)})"
    f" VALUES ({', '.join('?' * len(FIELDS))})"
)
# The search starts from the newest row, and so is short.
_REJECT = (
    "UPDATE usage SET outcome = 'rejected' WHERE rowid = (SELECT rowid FROM usage"
    " WHERE time = ? AND request = ? ORDER BY rowid DESC LIMIT 1)"
)
# Only recent rows are searched, so that a large ledger doesn't delay a first call.
_READ_LENGTHS = (
    "SELECT completion_tokens FROM usage"
    " WHERE rowid > (SELECT max(rowid) FROM usage) - 50000 AND agent IS ?"
    " AND instr(details, ?) = 1"
    f" AND status = 'ok' AND NOT estimated ORDER BY rowid DESC LIMIT {WINDOW}"
)
_ADD_RUN = "REPLACE INTO runs VALUES ((SELECT coalesce(max(position), 0) FROM runs) + ?, ?, ?, ?)"
# An image or a PDF is a row of `runs`, so that it counts against their limit. It is written again
# once it is this much older than a trace that has it, so that the two are pruned at about one time.
_ATTACHMENT_LAG_SHARE = 1 / 16
_ADD_ATTACHMENT = (
    "REPLACE INTO runs SELECT newest + ?1, ?2, 1, ?3"
    " FROM (SELECT max(position) AS newest FROM runs)"
    " WHERE NOT EXISTS (SELECT 1 FROM runs WHERE id = ?2 AND position >= newest - ?4)"
)
_PRUNE_RUNS = "DELETE FROM runs WHERE position <= (SELECT max(position) FROM runs) - ?"


class Store:
    """One SQLite file. Its writes never raise: see `StoreFile`."""

    def __init__(self, path: Path | None) -> None:
        self.file = StoreFile(path)
        self._lengths = lru_cache(1_024)(self._read_lengths)

    def reply_lengths(self, record: UsageRecord) -> ReplyLengths:
        """What is known of the replies to calls like this one. The caller adds to it."""
        return self._lengths(record["agent"], dumps(record["details"]).decode()[:-1])

    def _read_lengths(self, agent: str | None, details: str) -> ReplyLengths:
        """Calls of one variant have `details` that begin with the same text, which is given."""
        newest_first = self.file.read(_READ_LENGTHS, agent and clean_text(agent), details)
        return ReplyLengths(length for (length,) in reversed(newest_first))

    def add_usage(self, record: UsageRecord) -> None:
        self.file.write(usage_statement(record))

    def reject(self, time: float, request: str) -> None:
        self.file.write(rejection_statement(time, request))

    def histories(self) -> list[History]:
        return [History(None, read) for read in self.file.readers()]

    def save_run(self, run: Run) -> None:
        self.file.write(*run_statements(run.events, is_row=False), pruning_statement())

    def load_run(self, id: str) -> Run:
        """Return the run whose id starts like this."""
        query = "SELECT id, events FROM runs WHERE id >= ? AND id < ? || '~' LIMIT 2"
        found = dict(self.file.read(query, clean_text(id), clean_text(id))) if id else {}
        if len(found) > 1:
            raise RunNotFoundError(f"Several run ids start with {id!r}. Give more of the id.")
        if not found:
            raise RunNotFoundError(
                f"There is no run {id!r} in {self.file.path}. Check the id and the working "
                f"directory. Only the newest {MAX_TRACE_BYTES >> 20} MB of traces are kept."
            )
        with rare_collections():
            run = self._unpack(*found.values())
        if run:
            return run
        raise RunNotFoundError(f"The trace of run {id} in {self.file.path} is damaged.")

    def raw_events(self, ids: Sequence[str]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        """The events of each of these runs that is here, as JSON. It is quicker than `load_run`."""
        query = f"SELECT id, events FROM runs WHERE id IN ({', '.join('?' * len(ids))})"
        for id, packed in self.file.read(query, *ids):
            with suppress(zlib.error):
                yield id, from_json(zlib.decompress(packed))

    def replay_source(self, salt: str = "", serves_tools: bool = True) -> ReplaySource:
        return StoredReplies(self.file, salt, serves_tools)

    def clear(self) -> None:
        """Remove replies and traces. The ledger stays, as does what open jobs have spent."""
        tables = ("replies", "runs", "batch_requests WHERE is_booked")
        self.file.erase(*((f"DELETE FROM {table}", ()) for table in tables))
        self.file.compact()

    def _attachment(self, id: str) -> bytes:
        if not (found := self.file.read("SELECT events FROM runs WHERE id = ?", id)):
            raise RunNotFoundError(
                f"An image or a PDF of this run is no longer in {self.file.path}. "
                f"Only the newest {MAX_TRACE_BYTES >> 20} MB of traces are kept."
            )
        return cast(bytes, found[-1][0])

    def _unpack(self, packed: bytes) -> Run | None:
        try:
            events = from_json(attach(zlib.decompress(packed), self._attachment))
            run = Run.from_events(map(Event.from_dict, events))
        except zlib.error:
            return None
        links = self.replay_source(_LINK_SALT)
        restore_earlier(run.events, lambda digest: cast(ChatLink | None, links.get(digest)))
        if run.kind == "job":
            for record in self._records_of_job(run.id):
                run.account.book(record)
        return run

    def _records_of_job(self, id: str) -> Iterator[UsageRecord]:
        for history in self.histories():
            for batch in history.batches("root_id = :id", id=id):
                for values in zip(*batch.values(), strict=True):
                    yield cast(UsageRecord, dict(zip(batch, values, strict=True)))


@dataclass(slots=True)
class StoredReplies:
    file: StoreFile
    salt: str
    serves_tools: bool

    def get(self, key: str) -> Entry | None:
        query = "SELECT entry FROM replies WHERE salt = ? AND key = ? AND job = ''"
        found = self.file.read(query, self.salt, key)
        return read_entry(found[-1][0]) if found else None

    def put(self, key: str, entry: Entry) -> None:
        self.file.write(*entry_statements(self.salt, key, entry))

    def discard(self, keys: Iterable[str]) -> None:
        query = "DELETE FROM replies WHERE salt = ? AND key = ?"
        self.file.erase(*((query, (self.salt, key)) for key in keys))


def read_entry(text: str) -> Entry | None:
    try:
        return cast(Entry, from_json(text))
    except ValueError:  # damaged, so it is asked for again
        return None


def usage_statement(record: Mapping[str, Any]) -> Statement:
    plain = from_json(dumps(_plain_values(record)))  # SQLite refuses a lone surrogate
    return _ADD_USAGE, [*plain, *(dumps(record[name]).decode() for name in JSON_FIELDS)]


def rejection_statement(time: float, request: str) -> Statement:
    return _REJECT, (time, request)


def entry_statements(salt: str, key: str, entry: Entry, job: str = "") -> list[Statement]:
    if not privacy.keep_text:
        return []
    return [("REPLACE INTO replies VALUES (?, ?, ?, ?)", (salt, key, job, dumps(entry).decode()))]


def run_statements(events: Sequence[Event], is_row: bool) -> list[Statement]:
    kept = events if privacy.keep_text else without_text(events)
    packer = zlib.compressobj(1, memLevel=4)  # quick to set up, as most traces are small
    trace, files = detach(dumps([event.to_dict() for event in kept]))
    packed = packer.compress(trace) + packer.flush()
    if len(packed) + sum(map(len, files.values())) > MAX_TRACE_BYTES:
        return []
    run = _ADD_RUN, (len(packed), events[0].data["run_id"], is_row, packed)
    lag = MAX_TRACE_BYTES * _ATTACHMENT_LAG_SHARE
    attachments = [(_ADD_ATTACHMENT, (len(data), id, data, lag)) for id, data in files.items()]
    return [*_link_statements(kept), run, *attachments]


def _link_statements(events: Sequence[Event]) -> Iterator[Statement]:
    """Each turn of a conversation is stored once, however many traces refer to it."""
    for earlier in [event.earlier for event in events if event.earlier]:
        for link in takewhile(lambda link: not link.is_stored, earlier.links()):
            link.is_stored = True
            yield from entry_statements(_LINK_SALT, link.digest, dict(to_json(link)))


def pruning_statement() -> Statement:
    """Drops the oldest traces, down to the limit. It goes after those that add some."""
    return _PRUNE_RUNS, (MAX_TRACE_BYTES,)


# The key includes the process id, since a connection must not be used or closed after a fork.
_stores: dict[tuple[int, str | None], Store] = {}


def open_store() -> Store:
    """Return the store of `REJELLY_HOME` or the working directory. Its first write makes it."""
    home = os.path.expanduser(os.environ.get("REJELLY_HOME") or ".rejelly")
    try:
        store = _shared(os.path.abspath(home))
    except FileNotFoundError:  # the working directory was deleted
        return scratch_store()
    store.file.close_if_deleted()
    return store


def scratch_store() -> Store:
    """Return a store that ends with the process."""
    return _shared(None)


def _shared(home: str | None) -> Store:
    if (key := (os.getpid(), home)) not in _stores:
        _stores.setdefault(key, Store(Path(home, FILE_NAME) if home else None))
    return _stores[key]


@atexit.register
def _close_all() -> None:
    for (process, _), store in _stores.items():
        if process == os.getpid():
            store.file.close()
