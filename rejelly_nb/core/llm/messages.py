"""Messages are plain dicts, so that a history can be kept in memory, in a file or in a trace."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NotRequired, TypedDict

from rejelly_nb.core.llm.content import Content, refuse_coroutine, to_content
from rejelly_nb.core.values.json import clean_text, copy_json, digest, dumps
from rejelly_nb.errors import InvalidMessageHistoryError

_ROLES = ("system", "user", "assistant", "tool")
_MAPPINGS = (dict, Mapping)  # dict first, as the other check is slow


class CallDict(TypedDict):
    id: str
    name: str
    arguments: str
    extra: NotRequired[dict[str, Any]]


class Message(TypedDict):
    """A chat message. `extra` holds, by provider, data to send back to it in later turns."""

    role: Literal["system", "user", "assistant", "tool"]
    content: Content
    tool_calls: NotRequired[list[CallDict]]
    tool_call_id: NotRequired[str]
    reasoning: NotRequired[str]
    extra: NotRequired[dict[str, Any]]


Messages = str | Mapping[str, Any] | Iterable[Mapping[str, Any] | str]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asked for. `arguments` is JSON text, as the model wrote it."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """What the model is told about one tool call.

    ToolOutput(call.id, "Not allowed.")
    """

    call_id: str
    content: Any


def calls_of(message: Message) -> tuple[ToolCall, ...]:
    if not (calls := message.get("tool_calls")):
        return ()
    return tuple([ToolCall(call["id"], call["name"], call["arguments"]) for call in calls])


def to_message(value: Any) -> Message:
    """Check and copy a message. A string is a user's message."""
    if isinstance(value, str):
        return {"role": "user", "content": to_content(value)}
    if not isinstance(value, _MAPPINGS) or value.get("role") not in _ROLES:
        if isinstance(value, _MAPPINGS) and value.get("role") == "developer":  # OpenAI's name
            return to_message({**value, "role": "system"})
        refuse_coroutine(value)
        raise InvalidMessageHistoryError(
            f"{value!r:.80} is not a message: it needs a `role` ({', '.join(_ROLES)}) "
            "and `content`."
        )
    content = value.get("content")
    if type(content) is str and value["role"] == "assistant":  # a key that it made up is no secret
        content = clean_text(content)
    else:
        content = "" if content is None else to_content(content) or ""
    message: Message = {"role": value["role"], "content": content}
    if calls := value.get("tool_calls"):
        message["tool_calls"] = list(map(_to_call, calls))
    if message["role"] == "tool":
        message["tool_call_id"] = str(value.get("tool_call_id"))
    if reasoning := value.get("reasoning"):
        message["reasoning"] = str(reasoning)
    if extra := value.get("extra"):
        message["extra"] = copy_json(extra, "extra")
    return message


def copy_messages(messages: Iterable[Message]) -> list[Message]:
    """Deep copies of messages that were checked before. This is far quicker than `to_message`."""
    copies = [message.copy() for message in messages]
    for message in copies:
        if type(message["content"]) is not str:
            message["content"] = copy_json(message["content"])
        if "extra" in message:
            message["extra"] = copy_json(message["extra"])
        if "tool_calls" in message:
            calls = message["tool_calls"] = message["tool_calls"].copy()
            for index, call in enumerate(calls):
                calls[index] = copy_json(call) if "extra" in call else call.copy()
    return copies


def _to_messages(given: Messages) -> list[Message]:
    """Check and copy one message, or several."""
    if type(given) is not list and (
        isinstance(given, str | Mapping) or not hasattr(given, "__iter__")
    ):
        return [to_message(given)]
    return list(map(to_message, given))


def _to_call(value: Any) -> CallDict:
    try:
        named = value.get("function", value)  # OpenAI's form nests the name and arguments
        arguments = named.get("arguments") or "{}"
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        call: CallDict = {"id": value["id"], "name": named["name"], "arguments": text}
    except (AttributeError, KeyError):
        raise InvalidMessageHistoryError(
            f"{value!r:.80} is not a tool call: it needs `id`, `name` and `arguments`."
        ) from None
    if extra := value.get("extra"):
        call["extra"] = copy_json(extra, "extra")
    return call


class FixedMessages(tuple[Message, ...]):
    """Messages that the runtime holds, and that nobody may change.

    Each turn of a loop sends the messages of the turn before, and a few more. So code that walks
    through them can leave in `notes` how far it got, and go on from there in the next turn.
    """

    @cached_property
    def notes(self) -> dict[Hashable, Any]:
        return {}

    def followed_by(self, messages: Iterable[Message]) -> "FixedMessages":
        longer = FixedMessages((*self, *messages))
        longer.notes = self.notes.copy()
        return longer


def notes_on(messages: Sequence[Message]) -> dict[Hashable, Any]:
    """Any other messages may be edited, so what is noted of them is thrown away."""
    return messages.notes if type(messages) is FixedMessages else {}


@dataclass(slots=True)
class History:
    """A checked, immutable conversation. `digests[i]` is the hash of messages 0 to i."""

    messages: FixedMessages = field(default_factory=FixedMessages)
    digests: tuple[str, ...] = ()
    unanswered: frozenset[str] = frozenset()

    def extend(self, new: Messages) -> "History":
        return self.extend_with_own(_to_messages(new))

    def extend_with_own(self, messages: list[Message]) -> "History":
        """Add messages that the runtime has checked, and that no user's code holds."""
        digests, unanswered = [], set(self.unanswered)
        last = self.digests[-1] if self.digests else ""
        for message in messages:
            _pair_up(message, unanswered)
            last = digest(last.encode() + dumps(message))
            digests.append(last)
        return History(
            self.messages.followed_by(messages),
            self.digests + tuple(digests),
            frozenset(unanswered),
        )

    def check_sendable(self) -> None:
        if not self.messages:
            raise InvalidMessageHistoryError(
                "There is nothing to send. Call equip_instruction(...) before the prompt."
            )
        if self.unanswered:
            raise _unanswered(self.unanswered)


def _pair_up(message: Message, unanswered: set[str]) -> None:
    if message["role"] == "tool":
        if (call_id := message["tool_call_id"]) not in unanswered:
            raise InvalidMessageHistoryError(
                f"The history has a tool reply to {call_id!r}, but no such call is waiting for "
                "one. Keep each assistant message together with the replies to its calls."
            )
        unanswered.remove(call_id)
    elif unanswered:
        raise _unanswered(unanswered)
    elif calls := message.get("tool_calls"):
        unanswered.update([call["id"] for call in calls])


def _unanswered(call_ids: Iterable[str]) -> InvalidMessageHistoryError:
    return InvalidMessageHistoryError(
        f"The history has no reply to the tool call {', '.join(sorted(call_ids))}. "
        "Add a `tool` message for it, or leave the call out."
    )
