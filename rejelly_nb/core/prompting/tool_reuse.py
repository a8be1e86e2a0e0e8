"""Whether a recorded result may stand in for a tool call, and recording one that may."""

from asyncio import Task
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from time import time
from typing import Any

from rejelly_nb.core.runtime.booking import book_saving, saving_of
from rejelly_nb.core.runtime.context import Context, lineage
from rejelly_nb.core.runtime.effects import Effects, note_unrepeatable
from rejelly_nb.core.runtime.replay import Entry, Replay, relative_key
from rejelly_nb.core.runtime.resume import ResumedRow
from rejelly_nb.core.tools.agent_variables import state_of_locals
from rejelly_nb.core.tools.definition import Tool
from rejelly_nb.core.tools.fingerprint import Fingerprint, fingerprint_if_pure, watching_call
from rejelly_nb.core.values.contents import UNREAD
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import UncheckedToolError

_ARGUMENTS = "its arguments"
_NOTHING_TO_DO = nullcontext()


class Recording:
    """One call of a tool. `call` identifies it as `key` does, but whatever the tool's code."""

    def __init__(
        self, outer: Context, definition: Tool, key: str, call: Callable[[], bytes]
    ) -> None:
        self._outer, self._definition, self._key = outer, definition, key
        self._replay = replay = outer.run.replay
        self._row = resumed_row(replay)
        # A partial's key changes with its arguments, even where the tool itself changed them.
        self._is_partial = isinstance(definition.handler, partial) and definition.reuse is None
        needs_call = self._row or self._is_partial
        self._call = outer.address_of(b"any version " + call()) if needs_call else ""
        self._sees: Fingerprint = {}
        self._if_pure = fingerprint_if_pure(definition)
        self._locals = self._agent_locals()
        self._effects = Effects(lineage(outer.invocation)) if self._row else None

    def watched(self, arguments: Mapping[str, Any] | None = None) -> AbstractContextManager[None]:
        """Take the fingerprint, with any `arguments` that the key holds only a preview of."""
        outer, reuse = self._outer, self._definition.reuse
        if reuse is False or (reuse and not arguments):
            return _NOTHING_TO_DO
        is_given_more = arguments or outer.scope or outer.run.providers
        if self._if_pure and not is_given_more:
            self._sees = self._if_pure
            return _NOTHING_TO_DO
        return self._watch(arguments)

    @contextmanager
    def _watch(self, arguments: Mapping[str, Any] | None) -> Iterator[None]:
        outer, reuse = self._outer, self._definition.reuse
        with watching_call(outer.run.root, whole=self._may_serve()) as watch:
            if reuse is None:
                self._sees = watch.fingerprint(self._definition, outer.scope, outer.run.providers)
            if arguments:
                self._sees[_ARGUMENTS] = watch.digest(arguments)
            yield

    def running(self) -> AbstractContextManager[None]:
        """In a job, collect what the tool does to its agents."""
        if not (self._row and self._effects):
            return _NOTHING_TO_DO
        self._row.stop_if_rehearsing()
        return self._effects.collected()

    def serve(self, entry: Entry) -> dict[str, str]:
        """Do to the agents what the tool did, and return the marks for its trace."""
        if not self._effects or (effects := entry.get("effects")) is None:
            return {} if "error" in entry else self.marks()
        self._outer.used_hooks = True
        self._effects.write_again(effects["memory"])
        for saving in effects["usage"]:
            book_saving(self._outer, saving)
        return {}

    def find(self) -> Entry | None:
        if not (self._replay and self._may_serve()):
            return None
        if self._row and self._definition.reuse is None:
            key, call = self._relative(self._key), self._relative(self._call)
            return self._row.result_of(key, call, self._definition.name, self._sees)
        entry = self._replay.get(self._key)
        if entry is None and self._is_partial:
            entry = self._replay.get(self._call)
        return entry if entry and self._fits(entry.get("fingerprint")) else None

    def _may_serve(self) -> bool:
        replay, reuse = self._replay, self._definition.reuse
        return bool(replay and (replay.source.serves_tools if reuse is None else reuse))

    def _fits(self, recorded: str | None) -> bool:
        if recorded is None or not self._sees:  # older records have no fingerprint
            return True
        if self._definition.reuse:  # it may have been recorded before the tool said so
            return recorded.rpartition("/")[2] in (self._sees[_ARGUMENTS], UNREAD)
        if UNREAD in recorded:
            name = self._definition.name
            raise UncheckedToolError(
                f"The tool {name} reads more data than an ordinary run keeps track of, so its "
                f"recorded result may be out of date. Equip tool({name}, reuse=True) to serve "
                f"that result, or tool({name}, reuse=False) to run it again."
            )
        return recorded == self._fingerprint()

    def marks(self) -> dict[str, str]:
        """What a trace needs, for a snapshot to serve the result."""
        marks = {"key": self._key}
        if self._is_partial:
            marks["other_key"] = self._call
        if self._sees:
            marks["fingerprint"] = self._fingerprint()
        return marks

    def keep(self, result: Entry | None, used_hooks: bool) -> dict[str, str]:
        """Store the result if it may be served again, and return the marks for its trace."""
        reuse = self._definition.reuse
        if reuse is False or self._locals != self._agent_locals():
            note_unrepeatable(None if reuse is False else self._outer.invocation)
            return self._not_kept()
        if result is None:
            return self._not_kept()
        has_effects = used_hooks and reuse is None
        only_for_job = has_effects or "error" in result
        if only_for_job and not self._row:
            return {}
        if has_effects and (effects := self._effects):
            if not effects.are_whole:
                return self._not_kept()
            usage = [saving_of(each) for each in effects.usage if each["status"] == "ok"]
            result = {**result, "effects": {"memory": effects.memory, "usage": usage}}
        marks = {} if only_for_job else self.marks()
        if self._replay and reuse:
            self._replay.put(self._key, {**result, **marks, "reuse": True})
        elif self._replay and self._row:
            place = _place_of(self._replay, self._outer, self._definition)
            call = self._relative(self._call)
            notes = {"sees": self._sees, "time": time(), "call": call, "tool": place}
            self._replay.put(self._key, result | notes)
        elif self._replay:
            self._replay.put(self._key, result | marks)
        return marks

    def _not_kept(self) -> dict[str, str]:
        if self._row and self._definition.reuse is not False:
            self._row.note_unservable(self._definition.name)
        return {}

    def _agent_locals(self) -> list[object]:
        outer = self._outer
        if self._if_pure or not outer.invocation or self._definition.reuse is not None:
            return []
        agents = [each.handler for each in lineage(outer.invocation)]
        provided = outer.run.providers.values()
        return state_of_locals(self._definition.handler, agents, _tasks_of(outer), provided)

    def _fingerprint(self) -> str:
        return _digest_of(*self._sees.items())

    def _relative(self, key: str) -> str:
        return relative_key(key, self._replay.depth if self._replay else 0)


def check_tools(context: Context, replay: Replay, row: ResumedRow, tools: Iterable[Tool]) -> None:
    """Stop a resumed row before it asks its model anything, if its tools have changed."""
    for definition in tools:
        place = _place_of(replay, context, definition)
        if definition.reuse is None and place in row.unchecked:
            with watching_call(context.run.root, whole=True) as watch:
                sees = watch.fingerprint(definition, context.scope, context.run.providers)
                row.check(place, definition.name, sees)


@lru_cache(maxsize=256)
def _digest_of(*parts: tuple[str, str]) -> str:
    """One digest for it all, so that a trace that is shared gives no single value away."""
    sees = dict(parts)
    arguments = sees.pop(_ARGUMENTS, None)
    whole = UNREAD if UNREAD in sees.values() else digest(dumps(sees))
    return f"{whole}/{arguments}" if arguments else whole


def _tasks_of(context: Context | None) -> Iterator[Task[Any]]:
    while context:
        if context.task:
            yield context.task
        context = context.parent


def resumed_row(replay: Replay | None) -> ResumedRow | None:
    return getattr(replay.source, "tools", None) if replay else None


def _place_of(replay: Replay, context: Context, definition: Tool) -> str:
    return f"{relative_key(context.address, replay.depth)} {definition.name}"
