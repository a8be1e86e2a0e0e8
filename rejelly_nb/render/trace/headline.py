"""What a view says above its trace: alerts, the answer, waits and the replies that stream."""

from collections import Counter
from time import time

from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.format import one_line, waiting_text
from rejelly_nb.render.jobs import Report
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.details import Block, answer_block, streamed

_SHOWN_STREAMS = 3
_LONGER_TEXT = 6  # a text answer is what people read, so it gets this many times the usual room
_STREAM_CHARS = 1_200
_MAX_FIELDS = 20
STATUS_WORDS = {
    "running": "Running",
    "ok": "Done",
    "error": "Failed",
    "cancelled": "Stopped",
    "over_budget": "Over budget",
}


def chat_turn(root: Span) -> int | None:
    calls = root.children
    return calls[0].data["chat"]["turn"] if len(calls) == 1 and "chat" in calls[0].data else None


def alerts_of(roots: list[Span], reports: list[Report], statuses: Counter[str]) -> list[str]:
    alerts = []
    if statuses.total() > 1:
        troubled = ("error", "over_budget", "cancelled")
        alerts += [f"{statuses[s]:,} {STATUS_WORDS[s].lower()}" for s in troubled if statuses[s]]
    in_rows = sum(report["failed_tools"] for span, report in reports if not span.parent)
    if failed := in_rows + sum(len(root.tree.failed_tools) for root in roots):
        alerts.append(f"{counted(failed, 'tool call')} failed")
    if any(map(_missed_its_snapshot, roots)):
        alerts.append("Nothing could be replayed, so every request was sent")
    return alerts


def _missed_its_snapshot(root: Span) -> bool:
    if not root.data.get("snapshot"):
        return False
    answered = [r for r in root.records if r["type"] == "model" and r["status"] == "ok"]
    return bool(answered) and not any(record["reused"] for record in answered)


def answer_of(root: Span, is_job: bool, raised: str | None, limits: Limits) -> list[Block]:
    chars = max(limits.chars, 400)
    if root.failed:
        # A job's summary names the cap that stopped it, so that error isn't shown again either.
        is_told = root.error == raised or (is_job and root.status == "over_budget")
        return [] if is_told else [Block("", limits.clip(root.error or "", chars), "error")]
    if is_job or (value := root.data.get("value")) is None:
        return []
    if isinstance(value, dict) and 0 < len(value) <= _MAX_FIELDS:
        room = max(chars // len(value), 200)
        return [answer_block(one_line(k, 40), v, limits, room) for k, v in value.items()]
    if isinstance(value, str) and (limits.blocks or chat_turn(root)):
        chars = max(chars, limits.chars * _LONGER_TEXT)
    return [answer_block("", value, limits, chars)]


def waits_in(roots: list[Span]) -> list[Block]:
    """What requests are waiting for, and how much longer."""
    now, blocks = time(), []
    for event in (event for root in roots for event in root.tree.waits.values()):
        if (left := event.timestamp + event.data["seconds"] - now) > 0:
            text = f"Waiting {waiting_text(left, event.data['reason'])}"
            blocks.append(Block(one_line(event.agent_id or "", 40), text, "warning"))
    return blocks[:_SHOWN_STREAMS]


def streams_in(roots: list[Span]) -> list[Block]:
    """The end of each reply that is arriving now."""
    calls = [call for root in roots for call in root.tree.streaming.values()]
    begun = [(call, live) for call in calls if (live := call.live) and live.chars]
    blocks = []
    for call, reply in begun[:_SHOWN_STREAMS]:
        message = streamed(reply)
        asked = (f"{made['name']}({made['arguments']})" for made in message.get("tool_calls", ()))
        said = message["content"] or "\n".join(asked)
        text = said or message.get("reasoning", "")
        label, tone = one_line(call.agent_id or "", 40), "streaming" if said else "streaming quiet"
        blocks.append(Block(label, _tail(text), tone, is_markdown=bool(message["content"])))
    return blocks


def _tail(text: str) -> str:
    """The end of a text. If that begins inside a block of code, the block is opened again."""
    if len(text) <= _STREAM_CHARS:
        return text
    fence = "```\n" if text.count("```", 0, -_STREAM_CHARS) % 2 else ""
    return f"{fence}…{text[-_STREAM_CHARS:]}"
