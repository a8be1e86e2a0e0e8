"""A diff of two runs, line by line, for a template."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from rejelly_nb.core.events.types import TOOL_CALL, TURN
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.render.format import cost_text, one_line, pretty, tokens_text
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.overlap import shared_ends, shared_start
from rejelly_nb.tracing.diff import Change, RunDiff, usage_if_live

_CONTEXT_LINES = 2
_MAX_COMPARED = 2_000  # lines or words; difflib is quadratic
_WORD = re.compile(r"\w+|\s+|.", re.DOTALL)

Pieces = list[tuple[str, bool]]  # text, and whether it is what changed
_GAP = (" ", [("…", False)])


@dataclass(frozen=True, slots=True)
class Hunk:
    where: str
    field: str
    lines: list[tuple[str, Pieces]]  # the sign is "+", "-" or " "


@dataclass(frozen=True, slots=True)
class DiffView:
    title: str
    facts: list[str]
    hunks: list[Hunk]
    left_out: int


def diff_view(diff: RunDiff, limits: Limits, text: bool) -> DiffView:
    was, now = (usage_if_live(run) for run in (diff.before, diff.after))
    tokens = f"{tokens_text(was) or 0} → {tokens_text(now) or 0} tokens"
    cost = f"{cost_text(was) or '$0'} → {cost_text(now) or '$0'}"
    if change := now.total_tokens - was.total_tokens:
        tokens += f" ({change:+,})"
    if (change := now.nano_usd - was.nano_usd) and not (was.unpriced or now.unpriced):
        cost += f" ({'+' if change > 0 else '-'}{format_usd(abs(change))})"
    changes = [change for change in diff.changes if change.field not in ("tokens", "cost")]
    hunks = [
        Hunk(one_line(change.where, 80), change.field, _lines(change, limits) if text else [])
        for change in changes[: limits.rows // 4]
    ]
    title = " → ".join(dict.fromkeys(one_line(run.name, 40) for run in (diff.before, diff.after)))
    return DiffView(title, [tokens, cost, *_replayed(diff)], hunks, len(changes) - len(hunks))


def _replayed(diff: RunDiff) -> list[str]:
    events = (event for run in (diff.before, diff.after) for event in run.events)
    reused = {event.type for event in events if event.data.get("reused")}
    notes = {TURN.end.name: "as if no reply were reused", TOOL_CALL.end.name: "tools were replayed"}
    return [note for kind, note in notes.items() if kind in reused]


def _lines(change: Change, limits: Limits) -> list[tuple[str, Pieces]]:
    old, new = ([] if v is None else pretty(v).split("\n") for v in (change.before, change.after))
    start = shared_start(old, new) - _CONTEXT_LINES
    old, new = (side[max(start, 0) :] for side in (old, new))
    uncompared = old[_MAX_COMPARED:] != new[_MAX_COMPARED:]
    old, new = old[:_MAX_COMPARED], new[:_MAX_COMPARED]
    lines: list[tuple[str, Pieces]] = []
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        if lines:
            lines.append(_GAP)
        for operation, i, i_end, j, j_end in group:
            if operation == "equal":
                lines += [(" ", [(one_line(line, 200), False)]) for line in old[i:i_end]]
            else:
                lines += _replaced("\n".join(old[i:i_end]), "\n".join(new[j:j_end]), operation)
    clipped = [(sign, _clip(pieces, limits)) for sign, pieces in lines[: limits.rows]]
    return [*clipped, _GAP] if uncompared or len(lines) > len(clipped) else clipped


def _replaced(old: str, new: str, operation: str) -> list[tuple[str, Pieces]]:
    if operation != "replace":
        return [("-", [(old, False)])] if operation == "delete" else [("+", [(new, False)])]
    a, b = _WORD.findall(old), _WORD.findall(new)
    start, end = shared_ends(a, b)
    middles = a[start : len(a) - end], b[start : len(b) - end]
    operations = [("replace", 0, len(middles[0]), 0, len(middles[1]))]
    if max(map(len, middles)) <= _MAX_COMPARED:
        operations = list(SequenceMatcher(str.isspace, *middles).get_opcodes())
    head, tail = ("".join(a[:start]), False), ("".join(a[len(a) - end :]), False)
    removed = [("".join(middles[0][i:k]), op != "equal") for op, i, k, _, _ in operations]
    added = [("".join(middles[1][j:k]), op != "equal") for op, _, _, j, k in operations]
    return [("-", [head, *removed, tail]), ("+", [head, *added, tail])]


def _clip(pieces: Pieces, limits: Limits) -> Pieces:
    """Cut short a text with many changes, since each one adds a tag to the page."""
    pieces, most = [piece for piece in pieces if piece[0]], max(limits.chars // 10, 8)
    shown = [(limits.clip(text, min(limits.chars, 600)), mark) for text, mark in pieces[:most]]
    return [*shown, (" …", False)] if len(pieces) > most else shown
