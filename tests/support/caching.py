"""A provider that caches prompts by Anthropic's or OpenAI's published rules, and keeps the bill.

Four characters make a token. A prefix is a run of whole blocks, so a text that is split in another
place is another prefix. What a request writes can be read once its reply begins.
"""

import json
from time import monotonic

from rejelly_nb.models import AnthropicModel, OpenAIModel, Price
from tests.support.anthropic_server import messages_events, named
from tests.support.openai_server import Raw, Say, chat_events, event, responses_events

PRICE = Price(input=1, output=5, cache_read=0.1, cache_write=1.25)
APIS = ("messages", "responses", "chat")
LEAST_TOKENS = 1_024
_LOOKBACK = 20
_MARKS = ("cache_control", "prompt_cache_breakpoint")


def caching_model(server, api, **options):
    if api == "messages":
        return AnthropicModel("claude-haiku-5-5", base_url=server.url, price=PRICE, **options)
    return OpenAIModel("gpt-6-luna", base_url=server.url, api=api, price=PRICE, **options)


def long_text(tokens, topic="billing"):
    """Numbered lines of ten tokens."""
    return "".join(f"Rule {n} on {topic}: be kind.".ljust(39) + "\n" for n in range(tokens // 10))


def blocks_of(body):
    """Each block as (role, text, whether it is marked), in the order that they are cached."""
    messages = [{"role": "tools", "content": body["tools"]}] if "tools" in body else []
    messages += [{"role": "system", "content": body["system"]}] if "system" in body else []
    for message in messages + (body.get("messages") or body["input"]):
        content = message.get("content") or message.get("output") or [message]
        for block in [{"text": content}] if isinstance(content, str) else content:
            rest = {key: value for key, value in block.items() if key not in _MARKS}
            yield message.get("role"), block.get("text") or json.dumps(rest), rest != block


class CachingProvider:
    """A server's `default`. `answer` makes a `Say` from the request."""

    def __init__(self, answer=lambda request: Say("OK"), seconds_to_begin=0.02):
        self._answer, self._seconds_to_begin = answer, seconds_to_begin
        self._readable_from = {}
        self.calls = []  # the tokens of each that were (plain, read, written)
        self.usd = self.usd_with_no_cache = 0

    @property
    def writes(self):
        return [written for _, _, written in self.calls if written]

    @property
    def reads(self):
        return [read for _, read, _ in self.calls if read]

    def __call__(self, request):
        is_anthropic, say = request.path.endswith("/messages"), self._answer(request)
        plain, read, written = counts = self._use_cache(request.body, is_anthropic)
        self.calls.append(counts)
        self.usd += (plain + read * 0.1 + written * 1.25 + 5 * PRICE.output) / 1e6
        self.usd_with_no_cache += (sum(counts) + 5 * PRICE.output) / 1e6
        say.usage = sum(counts), 5
        cached = {"cached_tokens": read, "cache_write_tokens": written}
        if is_anthropic:
            events = list(messages_events(say, request))
            events[0]["message"]["usage"] |= {
                "input_tokens": plain,
                "cache_read_input_tokens": read,
                "cache_creation_input_tokens": written,
            }
        elif request.path.endswith("/responses"):
            events = list(responses_events(say, request))
            events[-1]["response"]["usage"]["input_tokens_details"] = cached
        else:
            events = list(chat_events(say, request))
            events[-2]["usage"]["prompt_tokens_details"] = cached
        whole = b"".join(map(named if is_anthropic else event, events))
        return Raw([whole], pace=self._seconds_to_begin)

    def _use_cache(self, body, is_anthropic):
        prefixes, marks, key, tokens = [], [], None, 0
        for index, (role, text, is_marked) in enumerate(blocks_of(body)):
            key, tokens = hash((key, role, text)), tokens + len(text) // 4
            prefixes.append((key, tokens))
            marks += [index] * is_marked
        if not is_anthropic and body.get("prompt_cache_options") != {"mode": "explicit"}:
            marks.append(len(prefixes) - 1)
        assert len(set(marks)) <= 4
        reach, now = _LOOKBACK if is_anthropic else 1, monotonic()
        tried = [each for mark in marks for each in prefixes[: mark + 1][-reach:]]
        read = max((n for key, n in tried if self._readable_from.get(key, now) < now), default=0)
        kept = [prefixes[mark] for mark in marks if prefixes[mark][1] >= LEAST_TOKENS]
        for key, _ in kept:
            self._readable_from.setdefault(key, now + self._seconds_to_begin * 0.9)
        written = max((n for _, n in kept), default=read) - read
        return tokens - read - written, read, written
