"""Recorded replies and tool results. Snapshots, `%replay` and reuse all come through here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from rejelly_nb.core.values.secrets import seal, unseal
from rejelly_nb.errors import SnapshotError

SNAPSHOT_VERSION = 1

Entry = dict[str, Any]
"""JSON. A reply has `message`, `finish_reason`, `usage` and `nano_usd`; a tool's has `content`."""

RESULT_FIELDS = ("content", "cut_chars", "value", "typed")
"""What a tool gave: content for a model, or a value for `call_tool`."""


class ReplaySource(Protocol):
    """Where a run looks before it calls a model or a tool. Keys are relative to the run."""

    @property
    def serves_tools(self) -> bool:
        """Whether to replay the results of tools that don't set `reuse`."""

    def get(self, key: str) -> Entry | None: ...

    def put(self, key: str, entry: Entry) -> None: ...

    def discard(self, keys: Iterable[str]) -> None:
        """Forget replies that were all rejected."""


class SnapshotSource:
    """Serves a snapshot, and leaves it as it is."""

    serves_tools = True

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        match snapshot:
            case {"version": version, "entries": dict(entries)} if (
                version == SNAPSHOT_VERSION and all(map(_is_entry, entries.values()))
            ):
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


def _is_entry(entry: object) -> bool:
    match entry:
        case {"message": {"content": _}, "finish_reason": str(), "usage": dict(), "nano_usd": _}:
            return True
        case {"content": str() | list()} | {"value": _}:
            return True
    return False


def relative_key(key: str, depth: int) -> str:
    """The key relative to the run at this depth, without the segments of enclosing runs."""
    return key.split("/", depth)[-1]


@dataclass(frozen=True, slots=True)
class Replay:
    """A replay source, and the depth of the run that it was given to."""

    source: ReplaySource
    depth: int

    def get(self, key: str) -> Entry | None:
        entry = self.source.get(key := relative_key(key, self.depth))
        return entry and unseal(entry, key)

    def put(self, key: str, entry: Entry) -> None:
        key = relative_key(key, self.depth)
        self.source.put(key, seal(entry, key))

    def discard(self, keys: Iterable[str]) -> None:
        self.source.discard([relative_key(key, self.depth) for key in keys])
