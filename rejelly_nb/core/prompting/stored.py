"""A turn's reply as it is stored, and serving one that was."""

from operator import attrgetter
from typing import Any

from rejelly_nb.core.budget.usage import (
    BATCH_TIER,
    LONG_WRITES,
    TOKEN_FIELDS,
    Usage,
    UsageRecord,
    nano_usd,
)
from rejelly_nb.core.llm.adapter import ANY_BEHAVIOUR, ModelAdapter
from rejelly_nb.core.llm.content import text_of
from rejelly_nb.core.llm.events import Reasoning, Text, ToolCallChunk
from rejelly_nb.core.llm.messages import calls_of
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.core.prompting.chat_request import ChatRequest, request_maker
from rejelly_nb.core.prompting.streaming import TurnStream
from rejelly_nb.core.runtime.booking import book, new_record, saved_today
from rejelly_nb.core.runtime.replay import Entry, Replay
from rejelly_nb.core.runtime.request import Attempts
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.values.json import copy_json

_TERMS = (LONG_WRITES, "model", "tier", "extras")
_terms_of = attrgetter(*_TERMS)


def entry_of(reply: Reply, model: ModelAdapter, records: list[UsageRecord]) -> Entry:
    """There are several records if middleware made several requests."""
    first, *others = records
    tokens: dict[str, Any] = {name: first[name] for name in TOKEN_FIELDS}
    cost = None if first["costs"] is None else nano_usd(first["costs"])
    for record in others:
        for name in TOKEN_FIELDS:
            tokens[name] += record[name]
        costs = record["costs"]
        cost = None if cost is None or costs is None else cost + nano_usd(costs)
    if reply.usage and reply.usage.cost_usd is not None:
        tokens["cost_usd"] = reply.usage.cost_usd
    reason = reply.finish.reason if reply.finish else "stop"
    entry = {
        "message": reply.message(),
        "finish_reason": "tool_calls" if reply.calls else reason,
        "usage": tokens,
        "nano_usd": cost,
    }
    # These are apart from "usage", so that an older version can still read the entry.
    if reply.usage and any(terms := _terms_of(reply.usage)):
        entry["terms"] = {name: value for name, value in zip(_TERMS, terms, strict=True) if value}
    if others or first["model"] != model.id or first["provider"] != model.provider:
        entry["other_models"] = True
    return entry


def behaviour_in(run: OpenRun, model: ModelAdapter) -> str:
    """The model's `behaviour_digest`. It may read much data, so a run or a job takes it once."""
    while run.in_row and run.outer:
        run = run.outer
    taken_in, behaviour = vars(model).get("_behaviour", ("", ""))
    if taken_in != run.run.id and (behaviour := model.behaviour_digest()):
        vars(model)["_behaviour"] = run.run.id, behaviour
    return str(behaviour)


def key_with(address: str, behaviour: str) -> str:
    """The store keeps a reply for each behaviour. A snapshot has one, under the address alone."""
    return f"{address}~{behaviour}" if behaviour else address


def find_entry(
    replay: Replay, addresses: list[str], behaviour: str, limit: int | None
) -> tuple[str, Entry] | None:
    """The first stored reply that fits the user's limit, and its key.

    The first address leaves the limit out. A second is an older store's, which has it in.
    """
    for address in addresses:
        for key in dict.fromkeys([key_with(address, behaviour), address]):
            if not (entry := replay.get(key)):
                continue
            made_by = entry.get("behaviour", behaviour)  # older entries don't say, and serve any
            fits = not limit or address != addresses[0] or _tokens_written(entry) <= limit
            if fits and behaviour in (made_by, ANY_BEHAVIOUR):
                return key, copy_json(entry)
    return None


def _tokens_written(entry: Entry) -> int:
    return int(entry["usage"].get("completion_tokens", 0))


def serve(attempts: Attempts, model: ModelAdapter, entry: Entry, stream: TurnStream | None) -> None:
    """Book a stored reply at no cost, and play it to the stream's consumers."""
    usage, message = Usage(**entry["usage"], **entry.get("terms", {})), entry["message"]
    if usage.tier and BATCH_TIER in usage.tier and request_maker.get() is ChatRequest:
        usage.tier = None  # what is saved here is the usual price
    record = new_record(attempts.context, model, usage, attempts.turn)
    record["reused"], record["request"] = True, attempts.request
    if "tool_calls" in message:
        record["outcome"] = "tool_turn"
    paid, is_mixed = entry["nano_usd"], entry.get("other_models")
    record["saved_nano_usd"] = paid if is_mixed else saved_today(model, usage, paid)
    book(attempts.context, record)
    attempts.records.append(record)
    if stream:
        stream.start()
        if reasoning := message.get("reasoning"):
            stream.add(Reasoning(reasoning))
        if text := text_of(message["content"]):
            stream.add(Text(text))
        for index, made in enumerate(calls_of(message)):
            stream.add(ToolCallChunk(index, made.id, made.name, made.arguments))
        stream.add(usage)
