"""Tracing how a request differs from its turn, once middleware and the adapter have changed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rejelly_nb.core.events.sent import to_pieces
from rejelly_nb.core.events.types import SentData, TurnSetup
from rejelly_nb.core.llm.adapter import ModelAdapter
from rejelly_nb.core.llm.messages import Message, to_message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.prompting.chat_request import ChatRequest
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.preview import preview
from rejelly_nb.errors import RejellyError

_LAST_CHANGED = "last changed request"


@dataclass(slots=True)
class SentTracer:
    """`messages` and `options` are the turn's own. For `traced`, see `Invocation.traced`."""

    model: ModelAdapter
    messages: Sequence[Message]
    options: StreamOptions
    traced: dict[str | bytes, Any]

    def close(self, request: ChatRequest, error: BaseException | None) -> None:
        """Close the request, with any changes to it in its span."""
        try:
            if request.reply.sent or request.model is not self.model:
                self._describe(request)
        finally:
            request.close(error)

    def _describe(self, request: ChatRequest) -> None:
        sent, span_id = request.reply.sent, request.span.trace.span_id
        data: SentData = {}
        messages = sent.messages if sent else request.messages
        if messages is not self.messages and list(messages) != list(self.messages):
            earlier_id, earlier = self.traced.get(_LAST_CHANGED, ("", ()))
            messages = _checked(list(messages), earlier)
            data["messages"] = to_pieces(messages, {"earlier": earlier, "turn": self.messages})
            if any(piece.get("source") == "earlier" for piece in data["messages"]):
                data["earlier"] = earlier_id
            self.traced[_LAST_CHANGED] = span_id, messages
        if setup := self._setup_changes(request, (sent and sent.options) or request.options):
            if (same := self.traced.setdefault(dumps(setup), span_id)) == span_id:
                data["setup"] = setup
            else:
                data["setup_as"] = same
        if data:
            request.reply.notes["sent"] = data

    def _setup_changes(self, request: ChatRequest, options: StreamOptions) -> TurnSetup:
        given, changes = self.options, TurnSetup()
        if options.tools is not given.tools and list(options.tools) != list(given.tools):
            changes["tools"] = list(options.tools)
        if options.schema != given.schema:
            changes["schema"] = options.schema
        if options.tool_choice != given.tool_choice:
            changes["tool_choice"] = options.tool_choice
        if request.options.additional_options != given.additional_options or (
            request.model is not self.model and request.model.settings != self.model.settings
        ):
            changes["settings"] = settings_of(request.model, request.options)
        return changes


def settings_of(model: ModelAdapter, options: StreamOptions) -> dict[str, Any]:
    settings = {**(model.settings or {}), **options.additional_options}
    return preview(settings) if settings else {}


def _checked(messages: Sequence[Message], earlier: Sequence[Message]) -> list[Message]:
    """Copies that middleware can't change later. Most were made for the earlier request."""
    try:
        pairs = zip(messages, earlier, strict=False)
        checked = [old if new == old else _as_json(new) for new, old in pairs]
    except ValueError:  # a message holds an array, which `==` can't compare
        checked = []
    return checked + list(map(_as_json, messages[len(checked) :]))


def _as_json(message: Any) -> Message:
    """Middleware and a user's adapter may agree on a form of message that we don't know."""
    try:
        return to_message(message)
    except RejellyError:
        return {"role": "user", "content": dumps(preview(message)).decode()}
