"""Every usage record of this process. Older ones wait in a temporary file, not in memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from operator import itemgetter
from threading import RLock
from typing import IO, Any

from pydantic_core import from_json

from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.values.json import dumps

BATCH = 2_000
FIELDS = tuple(UsageRecord.__annotations__)

# The attribute that names a job's row on its records, whatever runs the row opens inside itself.
ROW = "rejelly.row"

Batch = Mapping[str, Sequence[Any]]
"""Usage records by column: each field has one value per record."""

_values = itemgetter(*FIELDS)


def batch_of(records: Iterable[Mapping[str, Any]]) -> Batch:
    columns = list(zip(*map(_values, records), strict=True)) or [()] * len(FIELDS)
    return dict(zip(FIELDS, columns, strict=True))


class Ledger:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        self._recent: list[dict[str, Any]] = []
        self._file: IO[bytes] | None = None
        self._ends = [0]  # of the batches in the file

    def add(self, event: Event) -> None:
        with self._lock:
            self._recent.append(event.data)
            if len(self._recent) % BATCH == 0:
                with suppress(OSError):  # on a full disk they stay in memory
                    self._spill()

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
            yield from_json(data)
        yield recent


ledger = Ledger()
if hasattr(os, "register_at_fork"):  # a child would write into its parent's file
    os.register_at_fork(after_in_child=ledger.reset)
