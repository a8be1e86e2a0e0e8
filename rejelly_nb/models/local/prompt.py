"""Tools and schemas for a model that knows of neither: a plain chat, and a grammar for the reply.

This wording scored best on the default model. Measure any change with
tests/benchmarks/local_model.py, since a single word affects a model this small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rejelly_nb.core.llm.content import SEND_ITS_TEXT, documents_in, text_of
from rejelly_nb.core.llm.events import ModelEvent, Sent, Text, ToolCallChunk
from rejelly_nb.core.llm.messages import Message, to_message
from rejelly_nb.core.llm.options import StreamOptions, ToolSpec
from rejelly_nb.errors import ModelError
from rejelly_nb.models.local.grammar import CALL_MARK, make_grammar

_EXAMPLE_CALLS = (
    ("user", "Who wrote Emma?"),
    ("assistant", CALL_MARK + 'find_author {"title": "Emma"}'),
    ("user", "Convert 30 USD to EUR."),
    ("assistant", CALL_MARK + 'convert {"amount": 30, "to": "EUR"}'),
)


@dataclass(frozen=True, slots=True)
class LocalPrompt:
    """`turns` are (role, text), `sampling` holds defaults, and the rest is for the trace."""

    turns: list[tuple[str, str]]
    grammar: str | None
    may_call: bool
    sampling: dict[str, Any]
    notes: dict[str, Any]
    sent: Sent


def make_prompt(
    messages: Sequence[Message], options: StreamOptions, force_tool: bool
) -> LocalPrompt:
    choice = _tool_choice(messages, options, force_tool)
    tools = [tool for tool in options.tools if choice in ("auto", "required", tool["name"])]
    may_answer = choice in ("auto", "none")
    system = [_text(message) for message in messages if message["role"] == "system"]
    turns = _turns(messages, show_arguments=bool(tools))
    if tools:
        system.append(_describe_tools(tools, may_answer))
        turns = [*_EXAMPLE_CALLS, *turns]
    if options.schema and may_answer:
        system.append("Answer in JSON.")  # quoting the schema or its keys makes answers worse
    if system:
        turns.insert(0, ("system", " ".join(system)))
    notes = {"schema_mode": "grammar"} if options.schema else {}
    if options.tools:
        notes["tool_choice"] = choice
    # Without a penalty, lists and strings loop. With one, a tool's result is copied badly.
    sampling = {"repetition_penalty": 1.1} if options.schema and not options.tools else {}
    grammar = make_grammar(tools, options.schema, may_answer)
    kept = StreamOptions(options.schema if may_answer else None, tools, choice if tools else None)
    sent = Sent([to_message({"role": role, "content": text}) for role, text in turns], kept)
    return LocalPrompt(turns, grammar, bool(tools), sampling, notes, sent)


def _tool_choice(messages: Sequence[Message], options: StreamOptions, force_tool: bool) -> str:
    if not options.tools:
        return "none"
    if options.tool_choice and options.tool_choice != "auto":
        return options.tool_choice
    if options.answer_now or (force_tool and _has_called(messages, options)):
        return "none"
    return "required" if force_tool else "auto"


def _has_called(messages: Sequence[Message], options: StreamOptions) -> bool:
    """Whether a tool was already called for this question, so that a retry won't call it again."""
    last = messages[-1]
    return last["role"] == "tool" or _text(last) in options.corrections


def _describe_tools(tools: Sequence[ToolSpec], may_answer: bool) -> str:
    lines = [
        f"{tool['name']}({', '.join(tool['parameters'].get('properties', ()))}): "
        f"{tool['description']}"
        for tool in tools
    ]
    ask = "Reply with a function call" + (" if you need one, else answer." if may_answer else ".")
    return "\n".join(["You can call these functions:", *lines, ask])


def _turns(messages: Sequence[Message], show_arguments: bool) -> list[tuple[str, str]]:
    """Append tool results to the user's turn, and omit the calls, which the model would repeat."""
    turns: list[tuple[str, list[str]]] = []
    calls: dict[str, str] = {}
    for message in messages:
        role, text = message["role"], _text(message)
        if made := message.get("tool_calls"):
            show_arguments |= len(calls) + len(made) > 1
            for call in made:
                name = call["name"]
                calls[call["id"]] = f"{name} {call['arguments']}" if show_arguments else name
        elif role == "tool":
            if not turns or turns[-1][0] != "user":
                turns.append(("user", []))
            result = f"The result of {calls[message['tool_call_id']]} is: {text}"
            turns[-1][1].append(f"{result}\nAnswer with this result.")
        elif role != "system":
            turns.append((role, [text]))
    return [(role, "\n\n".join(texts)) for role, texts in turns]


def _text(message: Message) -> str:
    content = message["content"]
    if documents := documents_in(content):
        raise ModelError(
            f"A local model reads only text, but a {message['role']} message holds the PDF "
            f"{documents[0]['name']}. {SEND_ITS_TEXT}"
        )
    if not isinstance(content, str) and any(part["type"] == "image" for part in content):
        raise ModelError(
            f"A local model reads only text, but a {message['role']} message holds an image. "
            "Leave it out, or use a model that can see, such as openai:gpt-6-luna."
        )
    return text_of(content)


def read_reply(events: Iterator[ModelEvent], prompt: LocalPrompt) -> Iterator[ModelEvent]:
    """Pass the events on, except that the text of a call becomes a call."""
    first = next(events)
    if not (prompt.may_call and isinstance(first, Text) and first.delta.startswith(CALL_MARK)):
        yield first
        yield from events
        return
    head: str | None = ""
    for event in chain([first], events):
        if not isinstance(event, Text):
            yield event
        elif head is None:
            yield ToolCallChunk(0, arguments=event.delta)
        elif " " in (head := head + event.delta):
            name, _, arguments = head.removeprefix(CALL_MARK).partition(" ")
            yield ToolCallChunk(0, name=name, arguments=arguments)
            head = None
