"""Keeping a finished row's answer, where running the row again would repeat one of its tools."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property
from operator import attrgetter
from time import time
from typing import Any, NamedTuple, get_type_hints

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.usage import TOKEN_FIELDS, Usage, nano_usd
from rejelly_nb.core.events.types import AGENT, LOG, TOOL_CALL, USAGE, LogData
from rejelly_nb.core.llm.adapter import cost_of
from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.prompting.tool_reuse import resumed_row
from rejelly_nb.core.runtime.booking import book_saving, saving_of
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.replay import Entry, Replay
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.runtime.run_with import enclosing_model
from rejelly_nb.core.tools.fingerprint import Fingerprint, watching_call
from rejelly_nb.core.values.convert import COLLECTIONS, dataclass_fields
from rejelly_nb.core.values.functions import cached_by_spelling, innermost
from rejelly_nb.core.values.json import copy_json, dumps
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import MASK, scrub
from rejelly_nb.errors import ResumeError
from rejelly_nb.jobs.arguments import Arguments
from rejelly_nb.store.row_replies import RowReplies

_KEY = "answer"
_LOST: Entry = {"value": None, "type": "lost"}
_adapter = cached_by_spelling(TypeAdapter)


class Kept(NamedTuple):
    value: Any
    tool_errors: int


class _AgentAsTool(NamedTuple):
    handler: Agent[..., Any]
    middleware: tuple[Middleware, ...]


class KeptAnswers:
    """An answer is stored and checked as if its row were one call of a tool, the agent."""

    def __init__(self, agent: Agent[..., Any]) -> None:
        self._agent = agent

    def keep(self, replies: RowReplies, run: Run, arguments: Arguments, tool_errors: int) -> None:
        if tool_errors and replies.resuming.is_pilot:  # the full run tries that tool again
            return
        _learn_secrets(arguments.typed)
        records = [record for record in USAGE.data_in(run.events) if record["status"] == "ok"]
        entry = {
            **(_LOST if _has_unknown_secret(run) else self._entry_for(run.value)),
            "run_id": run.id,
            "usage": list(map(saving_of, records)),
            "tool_errors": tool_errors,
            "tool": replies.would_repeat,
            "sees": self._sees,
            "call": _KEY,
            "time": time(),
        }
        Replay(replies, 0).put(_KEY, entry)

    def serve(self, replies: RowReplies, arguments: Arguments) -> Kept | None:
        """The row's kept answer, if it holds. Its work is booked on the row's run, as saved."""
        if (sealed := replies.get(_KEY)) is None:
            return None
        _learn_secrets(arguments.typed)
        entry = Replay(replies, 0).get(_KEY) or sealed | _LOST
        if not replies.tools.holds(_KEY, f"agent {self._agent.id}", self._sees):
            return None
        if (answer := self._restored(entry)) is None:
            if replies.resuming.keeps or entry["pilot"]:
                return None
            raise ResumeError(
                f"This job was begun earlier, and going on would run its tool {entry['tool']} "
                "again in finished rows, as their answers can't be stored. Pass resume=True to go "
                "on all the same. To prevent this, give the agent a return type that pydantic "
                "can read from JSON, and keep secrets out of its answer."
            )
        context = in_run("map_agent")
        for saving in entry["usage"]:
            book_saving(context, self._at_todays_price(saving))
        why = f"The answer of run {entry['run_id']} was kept, so as not to repeat {entry['tool']}."
        context.run.span.emit(LOG, LogData(level="info", message=why))
        return Kept(answer[0], entry["tool_errors"])

    def _at_todays_price(self, saving: dict[str, Any]) -> dict[str, Any]:
        """We can only ask the agent's own model, as those of its sub-agents aren't known here."""
        if (chosen := self._agent.config.model or enclosing_model()) is None:
            return saving
        model = in_run("map_agent").run.resolve(chosen)
        if (saving["provider"], saving["model"]) != (model.provider, model.id):
            return saving
        costs = cost_of(model, Usage(**{name: saving[name] for name in TOKEN_FIELDS}))
        return saving if costs is None else saving | {"saved_nano_usd": nano_usd(costs)}

    @cached_property
    def _sees(self) -> Fingerprint:
        context, config = in_run("map_agent"), self._agent.config
        agent = self._agent.fork(model=config.model or enclosing_model())
        with watching_call(context.run.root, whole=True) as watch:
            return watch.fingerprint(
                _AgentAsTool(agent, config.middleware), context.scope, context.run.providers
            )

    def _entry_for(self, value: Any) -> Entry:
        """JSON from which the same value can be made again. Failing that, the entry says so."""
        for entry in _ways_to_store(value):
            with suppress(Exception):  # `==` may be anything
                again = self._restored(entry)
                if again and again[0] == value and repr(again[0]) == repr(value):
                    return entry
        return _LOST

    def _restored(self, entry: Entry) -> tuple[Any] | None:
        """The value in a tuple, since it may be None itself."""
        with suppress(Exception):  # the type is gone, or the JSON no longer fits it
            match entry["type"]:
                case "lost":
                    return None
                case "json":
                    return (copy_json(entry["value"]),)
                case "declared":
                    kind = get_type_hints(innermost(self._agent.handler))["return"]
                case name:
                    kind = _loaded_class(name)
            return (_adapter(kind).validate_json(dumps(entry["value"]), by_name=True),)
        return None


def note_tools_in_outer_row(run: Run) -> None:
    """A job forgets its tool results when it finishes, so a row around it would repeat them."""
    row = resumed_row(in_run("map_agent").run.replay)
    if row and (calls := TOOL_CALL.start.data_in(run.events)):
        row.note_unservable(calls[0]["name"])


def _learn_secrets(arguments: Mapping[str, Any]) -> None:
    """Calling the agent does this too, but a row may be served instead, or run on a worker."""
    preview(arguments)


def _has_unknown_secret(run: Run) -> bool:
    """Whether the trace masks more of the answer than this process could seal."""
    traced = [call.get("value") for call in AGENT.end.data_in(run.events)[-1:]]
    here, mask = scrub(preview(run.value)), MASK.encode()
    return dumps(traced).count(mask) > dumps(here).count(mask)


def _holds_iterator(value: Any) -> bool:
    if isinstance(value, BaseModel):
        value = dict(iter(value))
    elif is_dataclass(value):
        value = dataclass_fields(value)
    if isinstance(value, Mapping):
        return any(map(_holds_iterator, value.values()))
    if isinstance(value, COLLECTIONS):
        return any(map(_holds_iterator, value))
    return isinstance(value, Iterator)


def _ways_to_store(value: Any) -> Iterator[Entry]:
    try:
        if _holds_iterator(value):  # encoding it would use it up
            return
        plain = to_jsonable_python(value, by_alias=False)
    except Exception:  # a user's serializer may raise anything
        return
    for kind in ("json", "declared", f"{type(value).__module__}:{type(value).__qualname__}"):
        yield {"value": plain, "type": kind}


def _loaded_class(name: str) -> Any:
    """Nothing is imported, as a store may come from someone else."""
    module, _, qualified = name.partition(":")
    return attrgetter(qualified)(sys.modules[module])
