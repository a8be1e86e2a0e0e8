"""Building a request that a server accepts, and adjusting it when the server rejects it."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rejelly_nb.core.llm.content import Part, documents_in, join_content, text_of
from rejelly_nb.core.llm.events import Sent
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions, ToolSpec
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.models.http.endpoint import Endpoint
from rejelly_nb.models.http.wording import OVERFLOW
from rejelly_nb.models.presets import Api, SchemaMode
from rejelly_nb.models.remote.allowance import Allowance
from rejelly_nb.models.remote.prefixes import Marks
from rejelly_nb.models.remote.strict_schema import enforceable

_WEAKER: dict[SchemaMode, SchemaMode] = {"json_schema": "json_object", "json_object": "prompt"}
_OTHER_LIMIT_FIELD = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
# The fields that a request can do without, and how a server's error names each.
_OPTIONAL_FIELDS = {
    "stream": re.compile("verified to stream|streaming is not supported", re.IGNORECASE),
    "stream_options": re.compile("stream_options|include_usage"),
    "include": re.compile(r"encrypted.content is not supported|\(include\)", re.IGNORECASE),
    "reasoning_content": re.compile("reasoning_content"),
    "cache marks": re.compile("cache_control|prompt_cache_(options|breakpoint)"),
}
_FORMAT_REFUSED = re.compile(
    r"response.?format|text\.format|output.(format|config)|json.(mode|object)|grammar|structured"
    r"|schema(?! for function)|response.mime.type",
    re.IGNORECASE,
)
_FIELD_REFUSED = re.compile("unsupported|not supported|not permitted|unrecognized|unknown", re.I)
_LIMIT_NAMED = re.compile(r"max_?(completion_|output_?|new_)?tokens", re.IGNORECASE)
_NEEDS_RESPONSES = re.compile(r"(use|only supported in) (/?v1/responses|the responses api)", re.I)
_API_REFUSED = re.compile(r"not supported|unsupported|(unknown|unrecognized) (param|request)", re.I)
_LEAST_OUTPUT_LIMIT = 256
_OVERFLOWS_KEPT = 10_000


@dataclass(slots=True)
class WireRequest:
    """`json_schema` is set when the server is to enforce one; `limit` bounds the reply.

    `marks` says where the prompt is to be cached. If it is None, that is left to the server.
    """

    model: str
    endpoint: Endpoint
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    tool_choice: str | None
    settings: Mapping[str, Any]
    limit_field: str
    without: frozenset[str]
    api: Api = "chat"
    limit: int | None = None
    limit_is_ours: bool = False
    limit_is_allowance: bool = False
    schema_json: bytes = b""
    schema_mode: SchemaMode | None = None
    json_schema: dict[str, Any] | None = None
    marks: Marks | None = None

    def as_sent(self) -> Sent:
        schema = self.json_schema and self.json_schema["schema"]
        choice = self.tool_choice if self.tools else None
        return Sent(self.messages, StreamOptions(schema, self.tools, choice))


@dataclass(slots=True)
class Negotiation:
    """What one server has turned out to accept for one model."""

    endpoint: Endpoint
    forced_mode: SchemaMode | None
    limit_field: str
    without: frozenset[str] = frozenset()
    schema_modes: dict[bytes, SchemaMode] = field(default_factory=dict)
    output_limit: int | None = None
    # For recent prompts, a token limit of ours that is more than the context window has room for.
    overflowing: dict[str, int] = field(default_factory=dict)
    allowance: Allowance | None = None
    reached: bool = False
    api: Api | None = None  # if it is not the dialect's
    answered: int = 0

    def request(
        self,
        model: str,
        messages: Sequence[Message],
        options: StreamOptions,
        settings: Mapping[str, Any],
        own_limit: int | None,
    ) -> WireRequest:
        tools, choice = options.tools, options.tool_choice
        messages = self._arrange(messages)
        request = WireRequest(
            model, self.endpoint, messages, tools, choice, settings, self.limit_field, self.without
        )
        request.api = self.api or self.endpoint.dialect.api
        if options.schema:
            self._ask_for_schema(request, options)
        request.limit = own_limit
        if (bound := options.max_tokens) and (own_limit is None or bound < own_limit):
            request.limit, request.limit_is_ours = bound, True
            if self.too_high_for(request) <= bound:
                request.limit, request.limit_is_ours = own_limit, False
            elif self.allowance and not self.allowance.has_expired:
                request.limit = min(bound, self.allowance.longest_reply(_prompt_size(request)))
                request.limit_is_allowance = request.limit < bound
        return request

    def switch_api(self, request: WireRequest, status: int | None, error_text: str) -> str | None:
        """Learn that the model needs the server's other API, like `adjust`."""
        if request.api == "chat" and _NEEDS_RESPONSES.search(error_text):
            self.api = "responses"
            return "to the Responses API"
        fallback = self.endpoint.dialect.fallback_api
        is_refused = status == 404 or (status == 400 and _API_REFUSED.search(error_text))
        # Once the server has asked for an API, we don't leave it.
        if fallback and is_refused and request.api != fallback and self.api in (None, fallback):
            self.api = fallback
            return "to Chat Completions"
        return None

    def _arrange(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages in an order that the API takes: the same object, if they already are."""
        if any(m["role"] == "tool" and not isinstance(m["content"], str) for m in messages):
            return list(_with_text_only_tools(messages))
        return messages

    def too_high_for(self, request: WireRequest) -> int:
        """The lowest limit that the context window is known to have no room for."""
        if not self.overflowing:
            return sys.maxsize
        return self.overflowing.get(_fingerprint(request), sys.maxsize)

    def fit_allowance(self, request: WireRequest, error_text: str) -> str | None:
        """Learn from a refusal of our limit by the user's plan or balance, like `adjust`."""
        if not (request.limit and request.limit_is_ours):
            return None
        size = _prompt_size(request)
        if (allowance := Allowance.stated_in(error_text, size, request.limit)) is None:
            return None
        self.allowance = allowance
        return f"for at most {allowance.longest_reply(size):,} tokens"

    def _ask_for_schema(self, request: WireRequest, options: StreamOptions) -> None:
        dialect, schema = self.endpoint.dialect, dumps(options.schema)
        mode = self._best_mode(schema)
        if request.tools and mode != "prompt" and not dialect.schema_with_tools:
            choice = request.tool_choice or "auto"
            if choice == "none" or (choice == "auto" and options.answer_now):
                request.tools = ()
            else:
                mode = "prompt"
        request.schema_json, request.schema_mode = schema, mode
        if mode == "json_schema":
            request.json_schema = enforceable(schema, dialect.refused_keywords)
        # After an answer that missed the schema, assume that the server ignores the format.
        if mode != "json_schema" or not self._shows_schema() or options.answer_now:
            request.messages = _with_schema(request.messages, schema, bool(request.tools))

    def _best_mode(self, schema: bytes) -> SchemaMode:
        return self.forced_mode or self.schema_modes.get(schema, self.endpoint.dialect.schema_mode)

    def _shows_schema(self) -> bool:
        """Whether the model sees the schema. A user who chose the mode is trusted to know.

        Self-hosted servers are the exception, as they enforce a schema and never show it.
        """
        vouched = self.forced_mode == "json_schema" and not self.endpoint.preset.self_hosted
        return vouched or self.endpoint.dialect.shows_schema

    def adjust(self, request: WireRequest, error_text: str) -> str | None:
        """Learn from a refusal of the request. Returns what the next one will do differently."""
        for name, pattern in _OPTIONAL_FIELDS.items():
            if name not in request.without and pattern.search(error_text):
                self.without |= {name}
                return f"without {name}"
        if request.limit and (change := self._adjust_limit(request, request.limit, error_text)):
            return change
        weaker = request.schema_mode and not self.forced_mode and _WEAKER.get(request.schema_mode)
        if weaker and _FORMAT_REFUSED.search(error_text) and not OVERFLOW.search(error_text):
            self.schema_modes[request.schema_json] = weaker
            return f"in schema mode {weaker}"
        return None

    def _adjust_limit(self, request: WireRequest, limit: int, error_text: str) -> str | None:
        other = _OTHER_LIMIT_FIELD[request.limit_field]
        # Some servers take the newer field and ignore it, so it is used only when asked for.
        may_swap = other == "max_tokens" or other in error_text
        if may_swap and request.limit_field in error_text and _FIELD_REFUSED.search(error_text):
            if request.limit_field != self.endpoint.dialect.limit_field:
                return None
            self.limit_field = other
            return f"with {other}"
        numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d{1,9}\b", error_text)]
        if not request.limit_is_ours or not (limit in numbers or _LIMIT_NAMED.search(error_text)):
            return None
        if OVERFLOW.search(error_text):
            # The context window has less room left than our limit, so it is safe to send no limit.
            if not (least := self._least_overflow(limit, error_text)):
                return None
            self.overflowing[_fingerprint(request)] = min(least, self.too_high_for(request))
            if len(self.overflowing) > _OVERFLOWS_KEPT:
                del self.overflowing[next(iter(self.overflowing))]
            return "bounded by the context window"
        stated = [number for number in numbers if _LEAST_OUTPUT_LIMIT <= number < limit]
        if (lower := max(stated, default=limit // 2)) < _LEAST_OUTPUT_LIMIT:
            return None
        self.output_limit = lower
        return f"for at most {lower:,} tokens"

    def _least_overflow(self, limit: int, error_text: str) -> int | None:
        """The lowest limit not to try again on this prompt, or None if there is no other to try."""
        return limit


def _prompt_size(request: WireRequest) -> int:
    options = StreamOptions(request.json_schema, request.tools)
    return prompt_tokens(request.messages, options, worst=False)


def _fingerprint(request: WireRequest) -> str:
    return digest(dumps([request.messages, request.tools]))


def _with_schema(messages: Sequence[Message], schema: bytes, has_tools: bool) -> list[Message]:
    """Add the schema to the system message, since many chat templates allow only one."""
    when = "When you need no more tools, answer" if has_tools else "Answer"
    ask = f"{when} with JSON alone, an instance of this schema:\n{schema.decode()}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": ask}, *messages]
    content = join_content([messages[0]["content"], ask])
    return [{"role": "system", "content": content}, *messages[1:]]


def _with_text_only_tools(messages: Sequence[Message]) -> Iterator[Message]:
    """Move tools' images and PDFs to a user message, after all the results of that turn."""
    moved: list[Part] = []
    for message in messages:
        is_tool = message["role"] == "tool"
        if moved and not is_tool:
            yield {"role": "user", "content": moved}
            moved = []
        if is_tool and not isinstance(content := message["content"], str):
            text = text_of(content)
            if shown := [part for part in content if part["type"] != "text"]:
                label = f"From the tool call {message['tool_call_id']}:"
                moved += [{"type": "text", "text": label}, *shown]
                what = "files" if documents_in(content) else "images"
                text = f"{text}\n[Its {what} follow in the next user message.]".lstrip()
            message = {**message, "content": text}
        yield message
    if moved:
        yield {"role": "user", "content": moved}
