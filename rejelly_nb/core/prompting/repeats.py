"""How much of a long prompt had been sent before. The cost report prices what that wasted."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from rejelly_nb.core.budget.usage import LONG_TOKENS, REPEATED, RESENT, lock
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.tokens import message_size, setup_size

T = TypeVar("T")

_SECONDS_CACHED = 300  # the least that a provider keeps a prefix
_MOST_PROMPTS = 4_096
_MOST_AGENTS = 32
_CLOSE_ENOUGH_CHARS = 64


@dataclass(slots=True)
class _Sent:
    at: float
    tokens: int
    tool_tokens: int  # of its long tool results


@dataclass(slots=True)
class _Opening:
    """A prompt that continued no other."""

    at: float
    messages: Sequence[Message]
    options: StreamOptions


_sent: OrderedDict[Hashable, _Sent] = OrderedDict()
_openings: OrderedDict[Hashable, _Opening] = OrderedDict()


def note_prompt(
    sender: Hashable,
    messages: Sequence[Message],
    digests: Sequence[str],
    options: StreamOptions,
    tokens: int,
) -> dict[str, int]:
    """The `details` of an answered request of so many tokens. `sender` is its agent and model."""
    now, reply = monotonic(), _last_reply(messages)
    with lock:
        before = _sent.get((sender, digests[reply - 1])) if reply else None
        if before:
            repeated = before.tokens if now - before.at < _SECONDS_CACHED else 0
            resent = before.tool_tokens
            tool_tokens = resent + _tool_tokens(messages[reply:], tokens - before.tokens)
        else:
            opening, setup = _Opening(now, messages, options), setup_size(options)
            repeated, resent = _shared_tokens(sender, opening, tokens, setup), 0
            tool_tokens = _tool_tokens(messages, tokens, setup) if reply else 0
        _keep(_sent, (sender, digests[-1]), _Sent(now, tokens, tool_tokens), _MOST_PROMPTS)
    counts = {REPEATED: repeated, RESENT: resent}
    return {name: min(count, tokens) for name, count in counts.items() if count}


def _last_reply(messages: Sequence[Message]) -> int:
    """The place of the model's last message, before which the previous prompt ended, or 0."""
    places = range(len(messages) - 1, 0, -1)
    return next((at for at in places if messages[at]["role"] == "assistant"), 0)


def _tool_tokens(messages: Sequence[Message], tokens: int, other_size: int = 0) -> int:
    """The long tool results' share of the tokens that these messages were counted as."""
    if tokens < LONG_TOKENS or all(message["role"] != "tool" for message in messages):
        return 0
    sizes = list(map(message_size, messages))
    scale = tokens / (sum(sizes) + other_size)
    results = (n * scale for n, m in zip(sizes, messages, strict=True) if m["role"] == "tool")
    return round(sum(count for count in results if count >= LONG_TOKENS))


def _shared_tokens(sender: Hashable, new: _Opening, tokens: int, setup: int) -> int:
    """What a prompt has in common with the sender's last, even if that is not at its start."""
    old = _openings.get(sender)
    _keep(_openings, sender, new, _MOST_AGENTS)
    if old is None or new.at - old.at > _SECONDS_CACHED:
        return 0
    sizes = list(map(message_size, new.messages))
    same_setup = (new.options.tools, new.options.schema) == (old.options.tools, old.options.schema)
    shared = sum(map(_shared_size, new.messages, old.messages, sizes), setup * same_setup)
    return round(tokens * shared / (sum(sizes) + setup))


def _shared_size(new: Message, old: Message, size: int) -> float:
    if new["role"] == "tool":  # no user can move it to the start
        return 0
    if new == old:
        return size
    mine, theirs = new["content"], old["content"]
    if isinstance(mine, str) and isinstance(theirs, str):
        return size * _shared_ends(mine, theirs) / (len(mine) or 1)
    if isinstance(mine, str) or isinstance(theirs, str):
        return 0
    return message_size({"role": "user", "content": [part for part in mine if part in theirs]})


def _shared_ends(a: str, b: str) -> int:
    """About how many characters two texts have in common at their starts and at their ends."""
    most, end_a, end_b = min(len(a), len(b)), len(a), len(b)
    start = _longest(most, lambda i, j: a[i:j] == b[i:j])
    end = _longest(most - start, lambda i, j: a[end_a - j : end_a - i] == b[end_b - j : end_b - i])
    return start + end


def _longest(most: int, same: Callable[[int, int], bool]) -> int:
    """A bisection that never compares a stretch again once it has matched."""
    least = 0
    while most - least > _CLOSE_ENOUGH_CHARS:
        middle = (least + most) // 2
        least, most = (middle, most) if same(least, middle) else (least, middle)
    return least


def _keep(table: OrderedDict[Hashable, T], key: Hashable, value: T, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
