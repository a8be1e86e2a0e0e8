"""What unfolds under a row: prompts, replies, arguments, results and errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from rejelly_nb import render
from rejelly_nb.core.events.sent import split_added
from rejelly_nb.core.events.spans import RESERVED_PREFIX
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.events.types import LOG, USAGE
from rejelly_nb.core.llm.content import describe_document, documents_in, text_of
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import counted, qualified_name
from rejelly_nb.render.format import duration, keywords, pretty
from rejelly_nb.render.limits import Limits
from rejelly_nb.render.trace.memory import memory_change

if TYPE_CHECKING:
    from rejelly_nb.render.markdown import Piece

_MAX_IMAGES = 12
_CHARS_PER_BLOCK = 50  # a view with less room for text has less room for blocks, too


@dataclass(frozen=True, slots=True)
class Block:
    label: str
    text: str = ""
    tone: str = ""  # "error", "warning", "quiet" or "added"
    images: tuple[str, ...] = ()
    is_markdown: bool = False

    @property
    def pieces(self) -> "tuple[Piece, ...]":
        return render.markdown_pieces(self.text) if self.is_markdown else ()


def answer_block(label: str, value: Any, limits: Limits, chars: int | None = None) -> Block:
    """Text is Markdown, unless it is shortened, which could cut a list or a code block in two."""
    text = limits.clip(pretty(value), chars)
    return Block(label, text, is_markdown=text is value)


def blocks_of(span: Span, limits: Limits) -> list[Block]:
    own = {"generation": _generation, "turn": _turn, "embed": _embed}.get(span.kind, _call)
    return [*own(span, limits), *_common(span, limits)]


def _bounded(blocks: Iterator[Block], limits: Limits) -> list[Block]:
    most = max(6, limits.chars // _CHARS_PER_BLOCK)
    shown = list(islice(blocks, most + 1))
    if len(shown) > most:
        shown[-1], limits.left_out = Block("…", "The rest is left out.", "quiet"), True
    return shown


def _value(label: str, value: Any, limits: Limits, tone: str = "") -> Block:
    return Block(label, limits.clip(pretty(value)), tone)


def _content(label: str, content: Any, limits: Limits, tone: str = "") -> Block:
    # PDFs come first, so that their names outlast the clipping of a long text.
    names = [f"[{describe_document(document)}]" for document in documents_in(content)]
    text, images = "\n".join([*names, text_of(content)]), list[str]()
    for part in content if isinstance(content, list) else ():
        if part["type"] != "image":
            continue
        url = part["image"]["url"]
        if not url.startswith("data:"):
            text += f"\n[image at {url}]"
        elif len(images) < _MAX_IMAGES and (shown := _thumbnail(url, limits)):
            images.append(shown)
        else:
            text, limits.left_out = f"{text}\n[image]", True
    return Block(label, limits.clip(text.strip("\n")), tone, tuple(images))


def _thumbnail(url: str, limits: Limits) -> str | None:
    key = url, limits.image_size
    if limits.image_size and key not in limits.thumbnails:
        limits.thumbnails[key] = render.thumbnail(*key)
    return limits.thumbnails.get(key)


def _message(label: str, message: Mapping[str, Any], limits: Limits) -> Iterator[Block]:
    if reasoning := message.get("reasoning"):
        yield _value("reasoning", reasoning, limits, "quiet")
    if label == "reply" and (text := message.get("content")) and isinstance(text, str):
        yield answer_block(label, text.strip("\n"), limits)
    elif message.get("content"):
        yield _content(label, message["content"], limits)
    if calls := message.get("tool_calls"):
        lines = (f"{call['name']}({call.get('arguments', '')})" for call in calls)
        yield _value("calls", "\n".join(lines), limits)


def _generation(span: Span, limits: Limits) -> Iterator[Block]:
    agent, data = span.parent, span.data
    if agent and data["generation"] == 1 and agent.data.get("arguments"):
        yield _value("arguments", agent.data["arguments"], limits)
    for turn in span.own("turn")[:1]:
        for message in turn.first_messages:
            if message["role"] in ("system", "user"):
                label = "system" if message["role"] == "system" else "instruction"
                yield _content(label, message["content"], limits)
        if tools := turn.given_setup.get("tools"):
            yield _value("tools", "\n".join(map(_tool_line, tools)), limits)
    prompts = span.own("promptAgent")
    if scope := data.get("scope") or (prompts and prompts[0].data.get("scope")):
        yield _value("scope", scope, limits)
    if prompts and (middleware := prompts[0].data.get("loop_middleware")):
        yield _value("middleware", middleware, limits)
    if memory := data.get("memory"):
        room = max(limits.chars // len(memory), 80)
        lines = (f"{key}: {memory_change(change, room)}" for key, change in memory.items())
        yield _value("memory", "\n".join(lines), limits)
    if data.get("outcome") == "reborn":
        yield _value("ended", f"reborn({keywords(data.get('changes'))})", limits)
    elif agent and data.get("outcome") == "return" and "value" in agent.data:
        yield _value("returned", agent.data["value"], limits)


def _tool_line(spec: Mapping[str, Any]) -> str:
    parameters = ", ".join(spec.get("parameters", {}).get("properties", ()))
    return f"{spec['name']}({parameters})  {spec.get('description', '')}".rstrip()


def _turn(span: Span, limits: Limits) -> Iterator[Block]:
    yield from _bounded(_sent(span, limits), limits)
    calls = span.own("model:call")
    for call in calls:
        if call.failed:
            yield _value(f"attempt {call.data['attempt']}", _with_causes(call), limits, "error")
    last = calls[-1] if calls else None
    live = last.live if last else None
    reply = span.data.get("message") or (last and last.data.get("partial"))
    if reply:
        yield from _message("reply", reply, limits)
    elif live:
        for block in _message("reply", streamed(live), limits):
            yield replace(block, tone=f"streaming {block.tone}")
    if issues := span.data.get("issues"):
        yield _value("rejected", "\n".join(issues), limits, "warning")
    yield _value("model", _call_facts(span, last), limits, "quiet")


def _sent(turn: Span, limits: Limits) -> Iterator[Block]:
    earlier = turn.tree.spans.get(turn.data.get("continues", ""))
    if not earlier and "chat" in turn.data and (count := turn.data["chat"]["messages"]):
        yield Block("sent", f"The conversation's {counted(count, 'earlier message')}.", "quiet")
    if "messages" in turn.changes or (earlier and "messages" in earlier.changes):
        yield from _changed_messages(turn, earlier, limits)
    else:
        if earlier:
            more = ", and then:" if turn.data.get("messages") else "."
            yield Block("sent", f"All that {_turn_name(earlier, turn)} sent{more}", "quiet")
        for message in turn.data.get("messages", ()):
            yield from _message(f"sent {message['role']}", message, limits)
    yield from _sent_setup(turn, earlier, limits)


def _turn_name(earlier: Span, turn: Span) -> str:
    generation = next(above for above in earlier.lineage() if above.kind == "generation")
    return earlier.name if generation in turn.lineage() else f"{earlier.name} of {generation.name}"


def _changed_messages(turn: Span, earlier: Span | None, limits: Limits) -> Iterator[Block]:
    """The messages as middleware and the adapter left them, with what they wrote set apart."""
    given = turn.given_messages
    before = set(map(id, earlier.messages if earlier else turn.earlier_messages))
    for is_old, messages in groupby(turn.messages, lambda message: id(message) in before):
        if is_old:
            if earlier:
                count = counted(len(list(messages)), "message")
                yield Block("sent", f"{count} that {_turn_name(earlier, turn)} sent.", "quiet")
            continue
        for message in messages:
            own, added = split_added(message, given)
            if own:
                yield from _message(f"sent {message['role']}", own, limits)
            if added:
                blocks = _message(f"added {message['role']}", added, limits)
                yield from (replace(block, tone="added") for block in blocks)


def _sent_setup(turn: Span, earlier: Span | None, limits: Limits) -> Iterator[Block]:
    setup, before = turn.setup, earlier.setup if earlier and turn.data["turn"] > 1 else {}
    if setup == before:
        return
    if not setup.get("tools") and turn.given_setup.get("tools"):
        yield Block("sent tools", "None: they were left out of this request.", "quiet")
    if tools := setup.get("tools"):
        lines = (dumps(tool).decode() for tool in tools)
        yield _value("sent tools", "\n".join(lines), limits, "quiet")
    others = {
        "schema": setup.get("schema"),
        "choice": setup.get("tool_choice"),
        "settings": setup.get("settings"),
    }
    for name, value in others.items():
        if value:
            yield _value(f"sent {name}", dumps(value).decode(), limits, "quiet")


def streamed(reply: Reply) -> dict[str, Any]:
    """A reply that is still arriving. It has not been through the trace's scrubbing."""
    return scrub(dict(reply.message()))


def _call_facts(turn: Span, call: Span | None) -> str:
    facts = [qualified_name(turn.data["provider"], turn.data["model"])]
    if usage := turn.data.get("usage"):
        names = {
            "prompt": "in",
            "cache_read": "cached",
            "cache_write": "written to the cache",
            "completion": "out",
            "reasoning": "reasoning",
        }
        counts = {word: usage.get(f"{name}_tokens") for name, word in names.items()}
        facts.append(", ".join(f"{count:,} {word}" for word, count in counts.items() if count))
    if call:
        waits = (record["ttft_s"] for record in USAGE.data_in(call.events))
        facts += [f"first token in {duration(wait)}" for wait in waits if wait]
        if mode := call.data.get("schema_mode"):
            facts.append(f"schema by {mode}")
        if served := call.data.get("served_as"):
            facts.append(f"served as {served}")
        if batch := call.data.get("batch"):
            facts.append(f"in batch {batch}")
    return " · ".join(filter(None, facts))


def _embed(span: Span, limits: Limits) -> Iterator[Block]:
    data, calls = span.data, span.own("model:call")
    if sample := data.get("sample"):
        more = [f"… and {rest:,} more"] if (rest := data["texts"] - len(sample)) else []
        yield _value("texts", "\n".join([*sample, *more]), limits)
    failed = (_value("request", _with_causes(c), limits, "error") for c in calls if c.failed)
    yield from _bounded(failed, limits)
    name = qualified_name(data["provider"], data["model"])
    yield _value("model", f"{name} · {counted(len(calls), 'request')}", limits, "quiet")


def _call(span: Span, limits: Limits) -> Iterator[Block]:
    data = span.data
    if data.get("arguments"):
        yield _value("arguments", data["arguments"], limits)
    if "content" in data and not span.error:
        yield _content("result", data["content"], limits)
    elif data.get("value") is not None:
        yield _value("result", data["value"], limits)
    if cut := data.get("cut_chars"):
        note = f"The model was not sent the last {counted(cut, 'character')}."
        yield Block("cut", note, "warning")


def _common(span: Span, limits: Limits) -> Iterator[Block]:
    if span.error and span.kind != "turn":
        yield _value("error", _with_causes(span), limits, "error")
    for warning in warnings_of(span)[:5]:
        yield _value("warning", warning, limits, "warning")
    if attributes := users_attributes(span):
        yield _value("attributes", attributes, limits)
    yield Block("span", span.id, "quiet")


def _with_causes(span: Span) -> str:
    return "\nCaused by ".join([span.error or "", *span.causes])


def users_attributes(span: Span) -> dict[str, Any]:
    return {k: v for k, v in span.attributes.items() if not k.startswith(RESERVED_PREFIX)}


def warnings_of(span: Span) -> list[str]:
    folded = [
        child for child in span.children if child.kind == "promptAgent" or span.kind == "embed"
    ]
    events = (event for source in (span, *folded) for event in source.events)
    return [logged.get("message", "") for logged in LOG.data_in(events)]
