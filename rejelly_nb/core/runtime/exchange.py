"""An agent's call as a turn of a conversation: what came before it, and what it adds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rejelly_nb.core.events.types import ChatPlace
from rejelly_nb.core.llm.content import join_content, text_of
from rejelly_nb.core.llm.earlier import Earlier
from rejelly_nb.core.llm.messages import Message, copy_messages, to_message
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.preview import preview

_UNREAD: Any = object()


@dataclass(slots=True)
class _Reply:
    """A model's reply to the agent's own `prompt`. `value` is what it was accepted as."""

    prompt: Sequence[Message]
    message: Message
    corrections: frozenset[str]
    setup: bytes
    value: Any = _UNREAD
    results: dict[str, Message] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return text_of(self.message["content"])

    def gave(self, answer: Any) -> bool:
        if isinstance(answer, str):
            return self.text.strip() == answer.strip()
        return self.value is answer

    def holds(self, answer: str) -> bool:
        """Whether the answer is a part of it, such as one field of its JSON."""
        return answer.strip() in self.text or dumps(answer).decode() in self.text

    def asked(self) -> list[Message]:
        """The prompt, without the system's messages, rejected answers and their corrections."""
        kept: list[Message] = []
        for message in self.prompt:
            if message["role"] == "user" and text_of(message["content"]) in self.corrections:
                del kept[-1:]
            elif message["role"] != "system":
                kept.append(message)
        return kept


class Exchange:
    """An agent may prompt many times for one message. One prompt, with its reply, is kept."""

    def __init__(self, earlier: Earlier, number: int) -> None:
        self.earlier = earlier
        self.place = ChatPlace(turn=number, messages=earlier.count, digest=earlier.digest)
        self._replies: list[_Reply] = []

    def will_resend(self, prompt: Sequence[Message], setup: bytes) -> bool:
        """Whether the next turn should begin with this request, as this begins with the last's.

        Where it won't, as under a system prompt that keeps changing, caching would only cost more.
        """
        return not self.earlier.count or self.earlier.sent_after == _opening(prompt, setup)

    def note_reply(
        self, prompt: Sequence[Message], setup: bytes, message: Message, corrections: frozenset[str]
    ) -> None:
        self._replies.append(_Reply(prompt, message, corrections, setup))

    def note_accepted(self, text: str, value: Any) -> None:
        if reply := next((each for each in reversed(self._replies) if each.text == text), None):
            reply.value = value

    def note_results(self, results: Sequence[Message]) -> None:
        if self._replies:
            self._replies[-1].results |= {each["tool_call_id"]: each for each in results}

    def close(self, message: Any, answer: Any) -> Earlier:
        """The conversation with this turn added: what led to the answer, and the answer."""
        replies, self._replies = self._replies, []
        if not replies:
            said = [_as_message("user", message), _as_message("assistant", answer)]
            return self.earlier.then(said)
        reply = next((each for each in reversed(replies) if each.gave(answer)), replies[-1])
        as_sent = reply.asked()
        asked = _with_question(as_sent, replies[0].asked(), message)
        sent_after = _opening(reply.prompt, reply.setup) if asked is as_sent else ""
        return self.earlier.then(copy_messages([*asked, *_ending(reply, answer)]), sent_after)


def _opening(prompt: Sequence[Message], setup: bytes) -> str:
    return digest(setup + dumps([each for each in prompt if each["role"] == "system"]))


def _with_question(asked: list[Message], first: list[Message], message: Any) -> list[Message]:
    """A later prompt, such as "Make it shorter", may make no sense without the first."""
    texts = (text_of(each["content"]) for each in asked if each["role"] == "user")
    if asked[: len(first)] == first or (
        isinstance(message, str) and any(message in t for t in texts)
    ):
        return asked
    if first and asked and first[-1]["role"] == asked[0]["role"] == "user":
        joined = join_content([first[-1]["content"], asked[0]["content"]])
        return [*first[:-1], {"role": "user", "content": joined}, *asked[1:]]
    return [*first, *asked]


def _ending(reply: _Reply, answer: Any) -> list[Message]:
    """The model's own reply where it fits the answer, since a provider may have signed it."""
    if calls := reply.message.get("tool_calls"):  # a policy ended without asking again
        results = [reply.results[call["id"]] for call in calls if call["id"] in reply.results]
        made = [reply.message, *results] if len(results) == len(calls) else []
        return [*made, _as_message("assistant", answer)]
    if isinstance(answer, str) and not reply.holds(answer):
        return [_as_message("assistant", answer)]
    return [reply.message]


def _as_message(role: str, value: Any) -> Message:
    text = value if isinstance(value, str) else dumps(preview(value)).decode()
    return to_message({"role": role, "content": text})
