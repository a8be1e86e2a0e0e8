"""Usage records in order, with all but the latest in a temporary file to save memory."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from operator import itemgetter
from threading import RLock
from typing import IO, Any

from pydantic_core import from_json

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.values.json import dumps

BATCH = 2_000
FIELDS = tuple(UsageRecord.__annotations__)


Batch = Mapping[str, Sequence[Any]]
"""Usage records by column: each field has one value per record."""

_values = itemgetter(*FIELDS)


def batch_of(records: Iterable[Mapping[str, Any]]) -> Batch:
    columns = list(zip(*map(_values, records), strict=True)) or [()] * len(FIELDS)
    return dict(zip(FIELDS, columns, strict=True))


class Spool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        self._recent: list[UsageRecord] = []
        self._file: IO[bytes] | None = None
        self._ends = [0]  # the offset at which each batch in the file ends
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
        data = dumps(batch_of(self._recent))
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.seek(self._ends[-1])
        self._file.write(data)
        self._file.flush()
        self._ends, self._recent = [*self._ends, self._ends[-1] + len(data)], []

    def batches(self) -> Iterator[Batch]:
        """The records so far, oldest first."""
        with self._lock:
            file, ends, recent = self._file, self._ends, batch_of(self._recent)
        for start, end in pairwise(ends):
            assert file
            with self._lock:
                file.seek(start)
                data = file.read(end - start)
            yield self._corrected(from_json(data))
        yield recent

    def _corrected(self, batch: dict[str, list[Any]]) -> Batch:
        if self._rejected:
            for row, booking in enumerate(zip(batch["time"], batch["request"], strict=True)):
                if booking in self._rejected:
                    batch["outcome"][row] = "rejected"
        return batch
