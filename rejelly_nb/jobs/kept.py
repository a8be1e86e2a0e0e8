"""Keeping a finished row's answer, where running the row again would repeat one of its tools."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property
from time import time
from typing import Any, NamedTuple

from pydantic import BaseModel

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.usage import TOKEN_FIELDS, Usage
from rejelly_nb.core.events.types import AGENT, LOG, TOOL_CALL, USAGE, LogData
from rejelly_nb.core.middleware import Middleware
from rejelly_nb.core.prompting.tool_reuse import resumed_row
from rejelly_nb.core.runtime.booking import book_saving, saved_today, saving_of
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.replay import Entry, Replay
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.tools.fingerprint import Fingerprint, watching_call
from rejelly_nb.core.tools.returned import restored, whole_entry_for
from rejelly_nb.core.values.convert import COLLECTIONS, dataclass_fields
from rejelly_nb.core.values.json import dumps, is_numpy_scalar
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import MASK, scrub
from rejelly_nb.errors import ResumeError
from rejelly_nb.jobs.arguments import Arguments
from rejelly_nb.jobs.options import model_of, with_model
from rejelly_nb.store.row_replies import RowReplies

_KEY = "answer"
_LOST: Entry = {"value": None, "lost": True}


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
            **self._entry_for(run),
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
        if "lost" in entry or (answer := restored(self._agent.handler, entry)) is None:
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
        model = model_of(self._agent)
        if model is None or (saving["provider"], saving["model"]) != (model.provider, model.id):
            return saving
        usage = Usage(**{name: saving[name] for name in TOKEN_FIELDS})
        return saving | {"saved_nano_usd": saved_today(model, usage, saving["saved_nano_usd"])}

    @cached_property
    def _sees(self) -> Fingerprint:
        context, agent = in_run("map_agent"), with_model(self._agent, model_of(self._agent))
        with watching_call(context.run.root, whole=True) as watch:
            return watch.fingerprint(
                _AgentAsTool(agent, agent.config.middleware), context.scope, context.run.providers
            )

    def _entry_for(self, run: Run) -> Entry:
        with suppress(RecursionError):  # the answer contains itself
            if not (_has_unknown_secret(run) or _holds_iterator(run.value)):
                return whole_entry_for(self._agent.handler, _without_numpy(run.value)) or _LOST
        return _LOST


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


def _without_numpy(value: Any) -> Any:
    """A result's frame doesn't tell NumPy's numbers from Python's."""
    if type(value) is dict:
        return {key: _without_numpy(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_without_numpy, value))
    return value.item() if is_numpy_scalar(value) else value
