"""A trace's requests as digests: enough to tell which part of one changed, without its text."""

from typing import Any, NotRequired, TypedDict

from rejelly_nb.core.events.tree import Span, SpanTree
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.wording import qualified_name


class Outline(TypedDict):
    """`messages` are those that follow the turn that it `continues`."""

    agent: str | None
    arguments: str
    generation: int
    turn: int
    model: str
    setup: dict[str, str]
    messages: list[str]
    continues: int | None
    answered: bool
    earlier: NotRequired[str]  # the digest of a conversation's earlier messages


def outline_requests(tree: SpanTree) -> dict[str, Outline]:
    """An outline of each turn, by the id of its span. They refer to each other by position."""
    turns = [span for span in tree.spans.values() if span.kind == "turn"]
    positions = {turn.id: position for position, turn in enumerate(turns)}
    return {turn.id: _outline(turn, positions) for turn in turns}


def _outline(turn: Span, positions: dict[str, int]) -> Outline:
    above = {span.kind: span.data for span in reversed(list(turn.lineage()))}
    setup = turn.given_setup
    parts = {
        "answer's type": setup.get("schema"),
        "tool choice": setup.get("tool_choice"),
        **{f"tool {tool['name']}": tool for tool in setup.get("tools", ())},
        **{f"setting {name}": value for name, value in setup.get("settings", {}).items()},
    }
    outline = Outline(
        agent=turn.agent_id,
        arguments=_digest(above["agent"].get("arguments") if "agent" in above else None),
        generation=above["generation"]["generation"] if "generation" in above else 1,
        turn=turn.data["turn"],
        model=qualified_name(turn.data["provider"], turn.data["model"]),
        setup={name: _digest(part) for name, part in parts.items() if part is not None},
        messages=list(map(_digest, turn.data.get("messages", ()))),
        continues=positions.get(turn.data.get("continues", "")),
        answered="key" in turn.data,
    )
    if "chat" in turn.data and (earlier := turn.data["chat"].get("digest")):
        outline["earlier"] = earlier
    return outline


def _digest(value: Any) -> str:
    return digest(dumps(value))[:12]
