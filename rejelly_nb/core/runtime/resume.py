"""Going on with a job: which of a row's stored tool results still hold."""

from asyncio import CancelledError, current_task
from collections.abc import Mapping
from dataclasses import dataclass
from time import time
from weakref import proxy

from rejelly_nb.core.runtime.replay import Entry, ReplaySource
from rejelly_nb.core.values.secrets import unseal
from rejelly_nb.errors import ResumeError

MAX_AGE_SECONDS = 24 * 3600
FAILED = "failed"
"""The key of the entry that says whether a row with tool results ended in an error."""
WOULD_REPEAT = "would repeat"
"""The key under which a row names a tool that would run again if the row did."""
WOULD_SPEND = "would spend"
"""The key under which a row says that its rehearsal was stopped."""


@dataclass(frozen=True, slots=True)
class Resuming:
    """`keeps` is the user's `resume=True`. What a pilot stores is replaced without a question.

    A rehearsal of a row is served what is stored, and is stopped before it does anything new.
    """

    keeps: bool = False
    is_pilot: bool = False
    is_rehearsal: bool = False


class ResumedRow:
    """A row's tool results. Each has what its tool `sees`, its `time`, its `call` and its `tool`.

    `unchecked` has what each tool saw, until that is compared with what it sees now. Make it in the
    row's own task.
    """

    def __init__(self, source: ReplaySource, stored: Mapping[str, Entry], how: Resuming) -> None:
        # The source holds this, and a cycle would leave every row to the garbage collector.
        self._source: ReplaySource = proxy(source)
        self._how = how
        self._rehearsal = current_task() if how.is_rehearsal else None
        self._failed = stored.get(FAILED, {}).get(FAILED, False)
        results = {key: entry for key, entry in stored.items() if "sees" in entry}
        oldest_first = sorted(results, key=lambda key: results[key]["time"])
        self._keys = {results[key]["call"]: key for key in oldest_first}
        latest = [results[key] for key in reversed(self._keys.values())]
        self.unchecked: dict[str, dict[str, str]] = {
            entry["tool"]: entry["sees"]
            for entry in latest
            if "content" in entry and not (how.keeps or entry.get("pilot"))
        }

    def check(self, place: str, tool: str, sees: dict[str, str]) -> None:
        if (saw := self.unchecked[place]) != sees:
            raise _changed(f"tool {tool}", saw, sees)
        del self.unchecked[place]

    def result_of(self, key: str, call: str, tool: str, sees: dict[str, str]) -> Entry | None:
        """The result to serve, or None to run the tool."""
        entry = self._source.get(key := self._keys.get(call, key))
        if entry is None or not self.holds(key, f"tool {tool}", sees):
            return None
        opened = unseal(entry, key)
        if opened is None and not (self._how.keeps or entry.get("pilot")):
            raise ResumeError(
                f"This job was begun earlier, and a result of its tool {tool} holds a secret that "
                "is no longer set, or that only the tool knew. Secrets are never stored, so set it "
                "again if you can, or pass resume=True to repeat such calls."
            )
        return opened

    def holds(self, key: str, maker: str, sees: dict[str, str]) -> bool:
        """Whether the entry under this key may be served. Raises if the user has to choose."""
        entry = self._source.get(key) or {}
        if "sees" not in entry:  # an older one, which the user chose to keep
            return bool(entry)
        same = entry["sees"] == sees
        if self._how.keeps:
            holds = same or not self._failed
        elif entry.get("pilot"):
            holds = same and not is_old(entry)
        elif not (holds := same):
            raise _changed(maker, entry["sees"], sees)
        if holds and entry.get("pilot") and not self._how.is_pilot:  # the job now rests on it
            self._source.put(key, {**entry, "pilot": False})
        return holds

    def stop_if_rehearsing(self) -> None:
        """Call this before the row runs a tool, sends a request or starts a job."""
        if row := self._rehearsal:
            self._source.put(WOULD_SPEND, {})
            # With only one of its tasks stopped, the row might go on as if that had ended well.
            if row is not current_task() and not row.cancelling():
                row.cancel()
            raise CancelledError

    def note_unservable(self, tool: str) -> None:
        """Tell the job that a call of this tool has no result that could stand in for it."""
        self._source.put(WOULD_REPEAT, {"tool": tool})


def is_old(entry: Entry) -> bool:
    return bool(time() - entry["time"] > MAX_AGE_SECONDS)


def _changed(maker: str, saw: dict[str, str], sees: dict[str, str]) -> ResumeError:
    differing = (name for name in saw | sees if saw.get(name) != sees.get(name))
    names = list(dict.fromkeys(name.partition(" #")[0] for name in differing))
    return ResumeError.since(f"its {maker} has changed since, in {', '.join(names[:5])}")
