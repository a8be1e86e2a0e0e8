"""Saying why a snapshot had no reply for a request."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any

from rejelly_nb.core.events.outlines import Outline, outline_requests
from rejelly_nb.core.events.tree import Span, SpanTree
from rejelly_nb.core.llm.content import text_of
from rejelly_nb.core.runtime.run_with import OpenRun

_place = itemgetter("agent", "generation", "turn")
_UNSEEN = (
    "its prompt is as recorded, so the model's middleware or headers changed, or the arguments of "
    "an agent above it, or it is made more often than it was"
)


def explain_miss(run: OpenRun, span_id: str) -> str | None:
    """What changed in this turn's request. None if the run has no snapshot."""
    holder: OpenRun | None = run
    while holder and holder.options.source is None:
        holder = holder.outer
    if holder is None or (snapshot := holder.options.snapshot) is None:
        return None
    tree = SpanTree(run.run.events)
    turn, outlines = tree.spans[span_id], outline_requests(tree)
    now = outlines[span_id]
    where = f"turn {now['turn']} of {now['agent']}"
    reason = _reason(snapshot, now, _digests(now, list(outlines.values())), turn)
    return f"The snapshot has no reply for {where}: {reason}."


def _reason(snapshot: Mapping[str, Any], now: Outline, digests: list[str], turn: Span) -> str:
    if (recorded := snapshot.get("requests")) is None:
        return "it is too old to say what changed"
    peers = [then for then in recorded if _place(then) == _place(now)]
    if not peers:
        return f"the recorded run never got to that turn in generation {now['generation']}"
    peers = [then for then in peers if then["arguments"] == now["arguments"]] or peers
    differences = (
        [*_setup_changes(then, now), *_message_change(_digests(then, recorded), digests, turn)]
        for then in peers
    )
    if changes := min(differences, key=len):
        return "; ".join(changes)
    if peers[0]["arguments"] != now["arguments"]:
        return "the agent's arguments changed"
    if not any(then["answered"] for then in peers):
        return "its reply was not recorded, as the request failed or the snapshot ends before it"
    return _UNSEEN


def _digests(outline: Outline | None, outlines: Sequence[Outline]) -> list[str]:
    pieces = []
    while outline:
        pieces.append(outline["messages"])
        outline = None if outline["continues"] is None else outlines[outline["continues"]]
    return [each for piece in reversed(pieces) for each in piece]


def _setup_changes(then: Outline, now: Outline) -> Iterator[str]:
    if then["model"] != now["model"]:
        yield f"the model was {then['model']}, and is {now['model']}"
    if then.get("earlier") != now.get("earlier"):
        yield "the conversation's earlier messages changed"
    for name in {**then["setup"], **now["setup"]}:
        if name not in then["setup"]:
            yield f"the {name} is new"
        elif name not in now["setup"]:
            yield f"the {name} is gone"
        elif then["setup"][name] != now["setup"][name]:
            yield f"the {name} changed"


def _message_change(then: Sequence[str], now: Sequence[str], turn: Span) -> Iterator[str]:
    index = next((n for n, (a, b) in enumerate(zip_longest(then, now)) if a != b), None)
    if index == len(now):
        yield f"it had {len(then)} messages, and has {len(now)}"
    elif index is not None:
        message = turn.own_messages[index]
        text = text_of(message["content"])
        yield f"message {index + 1} ({message['role']}) changed, and is now {text!r:.300}"
