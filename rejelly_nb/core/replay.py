"""Recorded replies and tool results. Snapshots, `%replay` and reuse all come through here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rejelly_nb.core.secrets import scrub
from rejelly_nb.errors import SnapshotError

SNAPSHOT_VERSION = 1

Entry = dict[str, Any]
"""JSON. A reply has `message`, `finish_reason`, `usage` and `nano_usd`; a tool's has `content`."""


class ReplaySource(Protocol):
    """Where a run looks before it calls a model or a tool. Keys are relative to the run."""

    @property
    def serves_tools(self) -> bool:
        """Whether tools that say nothing about `reuse` are served."""

    def get(self, key: str) -> Entry | None: ...

    def put(self, key: str, entry: Entry) -> None: ...

    def discard(self, keys: Iterable[str]) -> None:
        """Forget replies that were all rejected."""


class SnapshotSource:
    """Serves a snapshot, and leaves it as it is."""

    serves_tools = True

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        match snapshot:
            case {"version": version, "entries": dict(entries)} if version == SNAPSHOT_VERSION:
                self._entries: dict[str, Entry] = entries
            case _:
                raise SnapshotError(
                    f"This is not a version {SNAPSHOT_VERSION} snapshot. "
                    "Make one with restore_snapshot(run) or dump_snapshot()."
                )

    def get(self, key: str) -> Entry | None:
        return self._entries.get(key)

    def put(self, key: str, entry: Entry) -> None:
        pass

    def discard(self, keys: Iterable[str]) -> None:
        pass


@dataclass(frozen=True, slots=True)
class Replay:
    """A source, and the prefix of the run that brought it. Inner runs add to the prefix."""

    source: ReplaySource
    prefix: str

    def get(self, key: str) -> Entry | None:
        return self.source.get(key.removeprefix(self.prefix))

    def put(self, key: str, entry: Entry) -> None:
        if scrub(entry) is entry:  # it can't be stored with a secret, nor served without
            self.source.put(key.removeprefix(self.prefix), entry)

    def discard(self, keys: Iterable[str]) -> None:
        self.source.discard([key.removeprefix(self.prefix) for key in keys])
