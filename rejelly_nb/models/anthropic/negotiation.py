"""Fitting a conversation to the Messages API, and learning from what a model refuses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rejelly_nb.core.llm.content import SEND_ITS_TEXT, join_content
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.values.json import dumps
from rejelly_nb.errors import ModelConfigError, ModelError
from rejelly_nb.models.anthropic.body import layout_of
from rejelly_nb.models.presets import RANGE_KEYWORDS, Dialect, SchemaMode
from rejelly_nb.models.remote.documents import first_document
from rejelly_nb.models.remote.negotiation import Negotiation, WireRequest
from rejelly_nb.models.remote.strict_schema import enforceable

# Other servers may ignore a response format, or stop calling tools when one is set.
ANY_MODEL = Dialect("messages", refused_keywords=RANGE_KEYWORDS | {"pattern"})
CLAUDE = replace(ANY_MODEL, schema_with_tools=True, shows_schema=True)
USUAL_OUTPUT_LIMIT = 64_000  # the API needs a limit, and every current model accepts this one

_LEAST_ROOM = 100
_FORCING_REFUSED = re.compile(r"tool_choice.*not supported|tool_choice forces", re.IGNORECASE)
_THOUGHT_REFUSED = re.compile(r"signature.*thinking|thinking.*(signature|be modified)", re.I)
_PROMPT_AND_WINDOW = re.compile(r"(\d+) \+ \d+ > (\d+)")


@dataclass
class MessagesNegotiation(Negotiation):
    output_limit: int | None = USUAL_OUTPUT_LIMIT
    # Hashes of the replies whose thinking is refused, because what came before them was changed.
    stale_thoughts: set[int] = field(default_factory=set)

    def request(
        self,
        model: str,
        messages: Sequence[Message],
        options: StreamOptions,
        settings: Mapping[str, Any],
        own_limit: int | None,
    ) -> WireRequest:
        if "system" in settings:
            raise ModelConfigError("`system` can't be a setting of a request. Use equip_system.")
        if self.endpoint.dialect is not CLAUDE and (held := first_document(messages)):
            raise ModelError(
                f"{model} may answer without reading the PDF ({held}), as llama-server and Ollama "
                f"ignore one on this API. {SEND_ITS_TEXT} If the model is Claude under another "
                "name, pass provider='anthropic'."
            )
        request = super().request(model, messages, options, settings, own_limit)
        if request.limit is None:
            request.limit, request.limit_is_ours = self.output_limit, True
        if request.limit and request.limit_is_ours:
            request.limit = min(request.limit, self.too_high_for(request) - 1)
        if "tool_choice" in self.without and _forces_a_call(request):
            # The runtime still checks that the call was made.
            choice, request.tool_choice = request.tool_choice, "auto"
            tool = "one of the tools" if choice == "required" else f"the tool {choice}"
            request.messages = [*request.messages, {"role": "user", "content": f"Call {tool} now."}]
        return request

    def _arrange(self, messages: Sequence[Message]) -> Sequence[Message]:
        if self.endpoint.dialect is not CLAUDE:  # then an image in a tool's result may be dropped
            messages = super()._arrange(messages)
        if self.stale_thoughts:
            messages = list(self._without_stale_thoughts(messages))
        if all(message["role"] != "system" for message in messages[1:] or messages):
            return messages
        system = join_content([m["content"] for m in messages if m["role"] == "system"])
        others = [message for message in messages if message["role"] != "system"]
        # The API takes one system prompt, and only beside other messages.
        return [{"role": "system" if others else "user", "content": system}, *others]

    def _without_stale_thoughts(self, messages: Sequence[Message]) -> Iterator[Message]:
        for message in messages:
            is_stale = self._thought_in(message) in self.stale_thoughts
            yield {**message, "extra": {}} if is_stale else message

    def _thought_in(self, message: Message) -> int | None:
        layout = layout_of(message, self.endpoint.origin)
        return hash(dumps(layout)) if layout else None

    def _best_mode(self, schema: bytes) -> SchemaMode:
        """The API enforces only closed schemas, and has no mode for JSON of any shape."""
        mode, refused = super()._best_mode(schema), self.endpoint.dialect.refused_keywords
        is_enforced = mode == "json_schema" and enforceable(schema, refused)["strict"]
        return mode if is_enforced else "prompt"

    def adjust(self, request: WireRequest, error_text: str) -> str | None:
        if _forces_a_call(request) and _FORCING_REFUSED.search(error_text):
            self.without |= {"tool_choice"}
            return "with its tool_choice put in words"
        if _THOUGHT_REFUSED.search(error_text):
            thoughts = set(filter(None, map(self._thought_in, request.messages)))
            self.stale_thoughts |= thoughts
            return "without its earlier thinking" if thoughts else None
        return super().adjust(request, error_text)

    def _least_overflow(self, limit: int, error_text: str) -> int | None:
        """A request can't leave its limit out, so we must find one that fits."""
        stated = _PROMPT_AND_WINDOW.search(error_text)
        room = int(stated[2]) - int(stated[1]) if stated else limit // 2
        return room + 1 if _LEAST_ROOM <= room < limit else None


def _forces_a_call(request: WireRequest) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")
