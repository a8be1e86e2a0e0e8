"""What a conversation's transcript shows."""

from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.agents.chat import Chat, ChatTurn
from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import counted, format_usd
from rejelly_nb.render.format import one_line, pretty, usage_notes
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.view import RunGroup, View

_ROWS_OF_A_TRACE = 40
_TURNS_PER_TRACE = 5  # a trace takes about as much room as this many turns without one


@dataclass(frozen=True, slots=True)
class Entry:
    number: int
    message: str
    tools: str
    view: View


@dataclass(frozen=True, slots=True)
class Transcript:
    title: str
    turns: str
    total: UsageStats
    entries: list[Entry]
    left_out: int  # how many turns come before the entries
    notes: list[str]


def transcript(chat: Chat[Any], limits: Limits, keep_text: bool) -> Transcript:
    """The latest `limits.rows` turns, with the latest traces in any room that is left."""
    turns, total = chat.turns, chat.usage
    first = max(len(turns) - limits.rows, 0)
    traces = max((limits.rows - len(turns)) // _TURNS_PER_TRACE, 1)
    entries = [
        _entry(turn, number, limits, keep_text, traced=len(turns) - number < traces)
        for number, turn in enumerate(turns[first:], first + 1)
    ]
    limits.left_out |= first > 0 or len(turns) > traces
    notes = usage_notes(total) + _other_spending(turns, total)
    count = counted(len(turns), "turn")
    return Transcript(one_line(chat.agent.id, 60), count, total, entries, first, notes)


def _entry(turn: ChatTurn[Any], number: int, limits: Limits, text: bool, traced: bool) -> Entry:
    own = Limits(_ROWS_OF_A_TRACE, limits.chars, limits.image_size, room=limits.room)
    own.blocks = limits.blocks
    if not traced:
        own.only = frozenset()
    view = RunGroup([turn.run]).view(own, text)
    limits.room, limits.left_out = own.room, limits.left_out or own.left_out
    message = limits.clip(pretty(scrub(preview(turn.message)))) if text else ""
    tools = dict.fromkeys(call.name for call in turn.run.trace.find("tool:call"))
    return Entry(number, message, one_line(", ".join(tools), 80), view)


def _other_spending(turns: tuple[ChatTurn[Any], ...], total: UsageStats) -> list[str]:
    """Why the total is not the sum of the turns."""
    difference = total.nano_usd - sum(turn.run.usage.nano_usd for turn in turns)
    if difference > 0:
        return [f"the total includes {format_usd(difference)} for turns that failed or are gone"]
    return ["the total leaves out the turns from before it was forked"] if difference else []
