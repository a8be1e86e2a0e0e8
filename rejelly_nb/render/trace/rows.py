"""The rows of a trace, worded and measured for a template."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rejelly_nb.core.budget.totals import UsageStats
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import EMBED_PROGRESS
from rejelly_nb.core.llm.content import describe_document, documents_in, text_of
from rejelly_nb.core.values.wording import counted
from rejelly_nb.render.embeds import progress_text
from rejelly_nb.render.format import duration, keywords, literal, one_line
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.details import Block, blocks_of, users_attributes, warnings_of
from rejelly_nb.render.trace.memory import memory_change
from rejelly_nb.render.trace.outline import Node, folds, is_open

_KINDS = {
    "runWith": "agent",
    "agent": "agent",
    "generation": "generation",
    "turn": "turn",
    "embed": "turn",
    "tool:call": "tool",
}
_MAX_INDENT = 12


@dataclass(slots=True)
class Row:
    key: str
    kind: str  # "agent", "generation", "turn", "tool", "span" or "gap"
    label: str
    depth: int
    hint: str = ""
    status: str = "ok"
    flags: list[str] = field(default_factory=list)
    bar: tuple[float, float] = (0, 0)  # start and width, in percent
    time: str = ""
    usage: UsageStats | None = None
    blocks: list[Block] = field(default_factory=list)
    children: list["Row"] = field(default_factory=list)
    folds: bool = False
    open: bool = False

    def walk(self) -> Iterator["Row"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def indent(self) -> int:
        return min(self.depth, _MAX_INDENT)


@dataclass(frozen=True, slots=True)
class Clock:
    """The stretch of time that the waterfall spans."""

    start: float
    end: float

    def bar(self, span: Span) -> tuple[float, float]:
        whole = max(self.end - self.start, 1e-9)
        width = max(((span.end or self.end) - span.start) / whole * 100, 1.5)
        return round(min((span.start - self.start) / whole * 100, 100 - width), 1), round(width, 1)


def rows_of(nodes: list[Node], clock: Clock, limits: Limits, depth: int = 0) -> list[Row]:
    return [_row(node, clock, limits, depth) for node in nodes]


def _row(node: Node, clock: Clock, limits: Limits, depth: int) -> Row:
    if (span := node.span) is None:
        return Row("", "gap", f"{node.skipped:,} more", depth)
    row = Row(
        key=span.id,
        kind=_KINDS.get(span.kind, "span"),
        label=one_line(span.name, 60),
        depth=depth,
        hint=_hint(span, limits),
        status=span.status,
        flags=_flags(span),
        bar=clock.bar(span),
        time=duration((span.end or clock.end) - span.start),
        usage=span.usage,
        children=rows_of(node.children, clock, limits, depth + 1),
        folds=folds(span),
        open=is_open(span, limits),
    )
    if not row.folds and limits.blocks and (limits.opened is None or row.open):
        row.blocks = blocks_of(span, limits)
    return row


def _hint(span: Span, limits: Limits) -> str:
    """One line that says how it went, so that most rows need no unfolding."""
    data = span.data
    if span.status == "cancelled":
        return "stopped"
    if span.error and span.error not in limits.told and not _inherits_error(span):
        return one_line(span.error, 200)
    match span.kind:
        case "agent" | "tool:call" if "arguments" in data:
            return f"({keywords(data['arguments'])}){_result(span)}"
        case "generation":
            return _generation_hint(span)
        case "turn":
            return _turn_hint(span)
        case "embed" if progress := EMBED_PROGRESS.latest_in(span.events):
            size = data.get("dimensions")
            return progress_text(progress) + (f" → {counted(size, 'dimension')}" if size else "")
    return keywords(users_attributes(span))


def _inherits_error(span: Span) -> bool:
    """Whether a row below says the same. A tool call always says why it failed."""
    if span.kind == "tool:call":
        return False
    below = (row for kind in ("generation", "turn", "agent", "embed") for row in span.own(kind))
    return any(row.error == span.error for row in below)


def _result(span: Span) -> str:
    if "content" in span.data:
        content = span.data["content"]
        said = "; ".join([*map(describe_document, documents_in(content)), text_of(content)])
        return f" → {one_line(said.removesuffix('; '), 80) or 'image'}"
    return f" → {literal(span.data['value'])}" if span.data.get("value") is not None else ""


def _generation_hint(span: Span) -> str:
    outcome = {"return": "returned", "reborn": "reborn"}.get(span.data.get("outcome", ""), "")
    if changes := span.data.get("changes"):
        outcome = f"reborn({keywords(changes)})"
    memory = list(span.data.get("memory", {}).items())[:3]
    changed = [f"{key}: {memory_change(change, 30)}" for key, change in memory]
    return one_line(" · ".join(filter(None, [outcome, *changed])))


def _turn_hint(span: Span) -> str:
    if issues := span.data.get("issues"):
        return one_line("; ".join(issues))
    message = span.data.get("message", {})
    if calls := message.get("tool_calls"):
        return one_line("calls " + ", ".join(call["name"] for call in calls))
    return one_line(message.get("content", ""))


def _flags(span: Span) -> list[str]:
    flags = []
    if span.kind == "turn":
        if "issues" in span.data:
            flags.append("rejected")
        if (attempts := len(span.own("model:call"))) > 1:
            flags.append(counted(attempts, "attempt"))
    elif span.data.get("reused") and span.kind != "embed":  # its hint counts the reused texts
        flags.append("reused")
    if "cut_chars" in span.data:
        flags.append("cut")
    if warnings_of(span):
        flags.append("warning")
    return flags
