"""The earlier messages of a conversation, as a chain with one link for each of its turns.

Later turns, forks and traces all share the links, so a conversation takes linear space.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.core.values.secrets import scrub


@dataclass(slots=True, eq=False, repr=False)
class Earlier:
    """One turn's messages, after those `before` it. `digest` and `count` cover them all.

    `masked` are the same messages with their secrets masked, for traces. If they have all been sent
    just so, `sent_after` is a digest of the tools and system prompt that came before them.
    """

    before: "Earlier | None" = None
    own: Sequence[Message] = ()
    masked: Sequence[Message] = ()
    digest: str = ""
    count: int = 0
    sent_after: str = ""
    is_stored: bool = False

    def then(self, messages: list[Message], sent_after: str = "") -> "Earlier":
        name = digest(self.digest.encode() + dumps(messages))
        count = self.count + len(messages)
        return Earlier(self, messages, scrub(messages), name, count, sent_after)

    def links(self) -> Iterator["Earlier"]:
        """The links of the chain, latest first."""
        link = self
        while link.before:
            yield link
            link = link.before

    def messages(self, masked: bool = False) -> list[Message]:
        links = reversed(list(self.links()))
        return [message for link in links for message in (link.masked if masked else link.own)]


def with_earlier(messages: Sequence[Message], earlier: Sequence[Message]) -> list[Message]:
    """A prompt's messages, with a conversation's put in after the system prompt."""
    at = next((n for n, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return [*messages[:at], *earlier, *messages[at:]]
