"""Usage records in order, with all but the latest in a temporary file to save memory."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import compress
from operator import itemgetter
from threading import RLock
from typing import IO, Any

from pydantic_core import from_json

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.runtime.run import ROW
from rejelly_nb.core.values.json import dumps

BATCH = 2_000
FIELDS = tuple(UsageRecord.__annotations__)


Batch = Mapping[str, Sequence[Any]]
"""Usage records by column: each field has one value per record."""

_values = itemgetter(*FIELDS)


def batch_of(records: Iterable[Mapping[str, Any]]) -> Batch:
    columns = list(zip(*map(_values, records), strict=True)) or [()] * len(FIELDS)
    return dict(zip(FIELDS, columns, strict=True))


def filtered(batch: Batch, wanted: Sequence[bool]) -> Batch:
    return {name: list(compress(values, wanted)) for name, values in batch.items()}


def row_ids(batch: Batch) -> list[str]:
    """For each record, the run of its job's row, or else its own run."""
    pairs = zip(batch["attributes"], batch["run_id"], strict=True)
    return [attributes.get(ROW, run_id) for attributes, run_id in pairs]


class Spool:
    """In the file, each batch follows a list of its runs' ids, so that a search can skip it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        self._recent: list[UsageRecord] = []
        self._file: IO[bytes] | None = None
        self._offsets: list[tuple[int, int, int]] = []  # of each batch's ids, records and end
        self._rejected: set[tuple[float, str]] = set()  # after they were written to the file

    def add(self, record: UsageRecord) -> None:
        with self._lock:
            self._recent.append(record)
            if len(self._recent) % BATCH == 0:
                with suppress(OSError):  # on a full disk they stay in memory
                    self._spill()

    def reject(self, time: float, request: str) -> None:
        """A record in memory has been changed in place, but one in the file can't be."""
        with self._lock:
            if not any(
                r["time"] == time and r["request"] == request for r in reversed(self._recent)
            ):
                self._rejected.add((time, request))

    def _spill(self) -> None:
        batch = batch_of(self._recent)
        ids, records = dumps(list({*row_ids(batch), *batch["root_id"]})), dumps(batch)
        start = self._offsets[-1][-1] if self._offsets else 0
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(start)
        self._file.writelines([ids, records])
        self._file.flush()
        self._offsets.append((start, start + len(ids), start + len(ids) + len(records)))
        self._recent = []

    def batches(self, ids: Set[str] | None = None) -> Iterator[Batch]:
        """The records so far, oldest first. With `ids`, a batch that has none may be left out."""
        with self._lock:
            offsets, recent = self._offsets.copy(), batch_of(self._recent)
        for start, middle, end in offsets:
            if ids is None or not ids.isdisjoint(self._read(start, middle)):
                yield self._corrected(self._read(middle, end))
        yield recent

    def _read(self, start: int, end: int) -> Any:
        assert self._file
        with self._lock:
            self._file.seek(start)
            data = self._file.read(end - start)
        return from_json(data)

    def _corrected(self, batch: dict[str, list[Any]]) -> Batch:
        if self._rejected:
            for row, booking in enumerate(zip(batch["time"], batch["request"], strict=True)):
                if booking in self._rejected:
                    batch["outcome"][row] = "rejected"
        return batch
