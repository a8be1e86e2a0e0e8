"""One turn: a request, and its reply, which comes from the model or is replayed."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

from rejelly_nb.core.agents.missing_await import check_messages
from rejelly_nb.core.events.spans import OpenSpan
from rejelly_nb.core.events.types import TURN, TurnEnd, TurnStart
from rejelly_nb.core.llm.adapter import own_limit
from rejelly_nb.core.llm.answer import AnswerType, answer_type
from rejelly_nb.core.llm.content import text_of
from rejelly_nb.core.llm.earlier import with_earlier
from rejelly_nb.core.llm.messages import FixedMessages, Message, ToolCall, calls_of, to_message
from rejelly_nb.core.llm.options import StreamOptions, without_limit
from rejelly_nb.core.prompting.model_call import ModelCall
from rejelly_nb.core.prompting.policy import PromptRuntime, check_runtime
from rejelly_nb.core.prompting.sent import settings_of
from rejelly_nb.core.prompting.snapshot_miss import explain_miss
from rejelly_nb.core.prompting.stored import behaviour_in, entry_of, find_entry, key_with, serve
from rejelly_nb.core.prompting.streaming import TurnStream
from rejelly_nb.core.prompting.tool_reuse import check_tools, resumed_row
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.core.runtime.request import Attempts
from rejelly_nb.core.values.convert import to_plain
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.errors import RealModelForbiddenError, TurnBudgetExceededError

_AFTER_A_MISS = "Undo the change, or record the snapshot again."


@dataclass(slots=True)
class Turn:
    """A model's reply. `key` is its replay key."""

    message: Message
    text: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: str
    key: str


async def execute_turn(
    runtime: PromptRuntime,
    *,
    tool_choice: str | None = None,
    additional_options: Mapping[str, Any] | None = None,
    schema: Any = None,
    will_resend: bool = False,
) -> Turn:
    """Send the runtime's messages, using one step. No tool runs, and nothing is validated.

    `tool_choice` is "auto", "none", "required" or the name of a tool. `will_resend` says that
    these messages will be sent again with more after them, so that the server should cache them.

        turn = await execute_turn(runtime, tool_choice="search")
    """
    answer = to_answer_type(schema)
    options = make_options(runtime, answer, tool_choice, additional_options)
    options.will_resend = will_resend
    use_step(runtime)
    turn = await take_turn(runtime, options, answer)
    return replace(turn, message=to_message(turn.message))


def to_answer_type(schema: Any) -> AnswerType | None:
    return None if schema is None or schema is str else answer_type(schema)


def make_options(
    runtime: PromptRuntime,
    answer: AnswerType | None,
    tool_choice: str | None,
    additional_options: Mapping[str, Any] | None,
) -> StreamOptions:
    check_runtime(runtime)
    tools = runtime.tools_by_name
    if tool_choice is not None:
        choices = ["auto", "none", *(["required"] if tools else []), *tools]
        if tool_choice not in choices:
            raise ValueError(f"tool_choice must be one of {choices}, not {tool_choice!r}.")
    specs = [definition.interface.spec for definition in tools.values()]
    schema, corrections = answer.schema if answer else None, runtime.prompt.corrections
    return StreamOptions(
        schema, specs, tool_choice, additional_options or {}, corrections=corrections
    )


def use_step(runtime: PromptRuntime) -> None:
    check_messages(runtime.context(), runtime.history.messages)
    runtime.history.check_sendable()
    prompt = runtime.prompt
    if prompt.used_turn_steps >= prompt.max_turn_steps:
        raise TurnBudgetExceededError(
            f"The policy has used all {prompt.max_turn_steps} of its turns. Raise max_turn_steps."
        )
    prompt.used_turn_steps += 1


async def take_turn(
    runtime: PromptRuntime, options: StreamOptions, answer: AnswerType | None
) -> Turn:
    """The trace holds the turn's message too, so a user's code must get a copy."""
    context, prompt, model = runtime.context(), runtime.prompt, runtime.adapter
    number = prompt.turns = prompt.turns + 1
    setup, limit = _setup_of(runtime, options, answer, True), own_limit(model, options)
    unlimited = _setup_of(runtime, options, answer, False) if limit else setup
    keys, behaviour = _keys_of(context, runtime, unlimited, setup), behaviour_in(context.run, model)
    stream = TurnStream(prompt.draft.streams, number - 1, answer) if prompt.draft.streams else None
    attempts = Attempts(context, number)
    attempts.address, attempts.digests = keys[0], runtime.history.digests
    attempts.request = attempts.digests[-1][:12] + _short_digest(setup, behaviour)
    span = OpenSpan(TURN, TurnStart(turn=number, provider=model.provider, model=model.id))
    _describe_request(span, runtime, options, setup)
    with span:
        if prompt.exchange:
            span.start.earlier = prompt.exchange.earlier
        found = None
        if replay := context.run.replay:
            if (row := resumed_row(replay)) and row.unchecked:
                check_tools(context, replay, row, runtime.tools_by_name.values())
            found = find_entry(replay, keys, behaviour, limit)
            if row and not found:
                row.stop_if_rehearsing()
        if found:
            key, entry = found
            serve(attempts, model, entry, stream)
            span.result["reused"], message = True, to_message(entry["message"])
        else:
            call = ModelCall(
                attempts, model, *_to_send(runtime, options, setup), stream, prompt.traced
            )
            try:
                reply = await call.send()
            except RealModelForbiddenError as error:
                _blame_snapshot(error, context, span.trace.span_id)
                raise
            key, entry = key_with(keys[0], behaviour), entry_of(reply, model, attempts.records)
            entry["behaviour"], message = behaviour, entry["message"]
            if replay:
                replay.put(key, entry)
        span.result.update(cast(TurnEnd, entry))
        span.result["key"] = key.partition("~")[0]
        attempts.notify()
    # A job commits in the loop's next pass, so the reply is stored before the agent has it.
    if replay and not found:
        await asyncio.sleep(0)
    turn = Turn(
        message, text_of(message["content"]), calls_of(message), entry["finish_reason"], key
    )
    if prompt.exchange:
        prompt.exchange.note_reply(runtime.history.messages, setup, message, prompt.corrections)
    if not turn.tool_calls:
        prompt.answers.append((turn.text, attempts.records))
    if stream:
        stream.finish(turn.text, turn.tool_calls, turn.finish_reason)
    return turn


def _keys_of(context: Context, runtime: PromptRuntime, unlimited: bytes, setup: bytes) -> list[str]:
    """A reply is stored under a key without its limit. Older stores have keys with the limit."""
    exchange = runtime.prompt.exchange
    history = ((exchange.earlier.digest if exchange else "") + runtime.history.digests[-1]).encode()
    key = context.address_of(history + unlimited)
    return [key] if unlimited == setup else [key, context.address_of(history + setup)]


def _blame_snapshot(error: RealModelForbiddenError, context: Context, span_id: str) -> None:
    if miss := explain_miss(context.run, span_id):
        error.args = (f"{miss} Real models are forbidden. {_AFTER_A_MISS}",)


def _to_send(
    runtime: PromptRuntime, options: StreamOptions, setup: bytes
) -> tuple[Sequence[Message], StreamOptions]:
    """A policy is written for one message, so a conversation's earlier ones are added only here."""
    own, exchange = runtime.history.messages, runtime.prompt.exchange
    if exchange is None:
        return own, options
    if not runtime.prompt.corrections and exchange.will_resend(own, setup):
        options = replace(options, will_resend=True)
    return FixedMessages(with_earlier(own, exchange.earlier.messages())), options


def _setup_of(
    runtime: PromptRuntime, options: StreamOptions, answer: AnswerType | None, with_limit: bool
) -> bytes:
    """All that shapes a reply besides the messages."""
    model = runtime.adapter
    extra = options.additional_options if with_limit else without_limit(options.additional_options)
    return dumps(
        [
            *model.fingerprint(with_limit),
            [definition.interface.spec_digest for definition in runtime.tools_by_name.values()],
            answer and answer.digest,
            options.tool_choice,
            sorted(to_plain(extra).items()) if extra else None,
        ]
    )


@lru_cache(maxsize=256)
def _short_digest(setup: bytes, behaviour: str) -> str:
    return digest(setup + behaviour.encode())[:8]


def _describe_request(
    span: OpenSpan[TurnStart, TurnEnd], runtime: PromptRuntime, options: StreamOptions, setup: bytes
) -> None:
    """Trace only the messages and setup that no earlier turn has, to keep the trace small."""
    data, traced, digests = span.data, runtime.prompt.traced, runtime.history.digests
    kept = len(digests)
    while kept and digests[kept - 1] not in traced:
        kept -= 1
    data["messages"] = list(runtime.history.messages[kept:])
    if exchange := runtime.prompt.exchange:
        data["chat"] = exchange.place
    if kept:
        data["continues"] = traced[digests[kept - 1]]
    traced.setdefault(digests[-1], span.trace.span_id)
    same_setup = traced.setdefault(setup, span.trace.span_id)
    if same_setup != span.trace.span_id:
        data["setup_as"] = same_setup
        return
    data["setup"] = {
        "tools": options.tools,
        "schema": options.schema,
        "tool_choice": options.tool_choice,
        "settings": settings_of(runtime.adapter, options),
    }
