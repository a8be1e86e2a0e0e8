"""Writing down the earlier messages that a conversation's events refer to, and reading them back.

An event holds only their digest, since each turn's trace would otherwise repeat all before it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.types import ChatLink
from rejelly_nb.core.llm.earlier import Earlier


def to_json(link: Earlier) -> ChatLink:
    return {"before": link.before.digest if link.before else "", "messages": list(link.masked)}


def with_links(events: Iterable[Event]) -> Iterator[Event]:
    """The events, complete by themselves: the first that refers to a link holds it."""
    written: set[str] = set()
    for event in events:
        if event.earlier:
            links = takewhile(lambda link: link.digest not in written, event.earlier.links())
            new = {link.digest: to_json(link) for link in links}
            written.update(new)
            event = replace(event, data=event.data | {"chat": event.data["chat"] | {"links": new}})
        yield event


def restore_earlier(
    events: Iterable[Event], find: Callable[[str], ChatLink | None] = lambda digest: None
) -> None:
    """Give loaded events their `earlier`, from the links that they hold or that `find` gives."""
    held: dict[str, ChatLink] = {}
    built = {"": Earlier()}
    for event in events:
        if (place := event.data.get("chat")) and "digest" in place:
            held.update(place.pop("links", {}))
            event.earlier = _build(place["digest"], built, lambda d: held.get(d) or find(d))


def _build(
    digest: str, built: dict[str, Earlier], find: Callable[[str], ChatLink | None]
) -> Earlier | None:
    """None if a link is missing."""
    unbuilt: dict[str, ChatLink] = {}
    while digest not in built:
        if digest in unbuilt or (link := find(digest)) is None:
            return None
        unbuilt[digest], digest = link, link["before"]
    earlier = built[digest]
    for digest, link in reversed(unbuilt.items()):
        messages = link["messages"]
        count = earlier.count + len(messages)
        earlier = built[digest] = Earlier(earlier, messages, messages, digest, count)
    return earlier
