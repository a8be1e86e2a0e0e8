"""A scripted model."""

import asyncio
import math
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from zlib import crc32

from rejelly_nb.core.budget.usage import Costs, Usage
from rejelly_nb.core.llm.adapter import ANY_BEHAVIOUR, ModelAdapter
from rejelly_nb.core.llm.behaviour import behaviour_of
from rejelly_nb.core.llm.content import MAX_RESULT_CELLS, text_of
from rejelly_nb.core.llm.data import Encoder
from rejelly_nb.core.llm.embedding import Embeddings
from rejelly_nb.core.llm.events import Finish, ModelEvent, Text, ToolCallChunk
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.tokens import embedding_tokens, estimate_usage, prompt_tokens
from rejelly_nb.core.middleware import settle
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.host import host
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.price import Price

_NOTHING: Any = object()
_FREE = Price(0, 0)
_DIMENSIONS = 256


@dataclass(frozen=True, slots=True)
class MockCall:
    """A request that the mock received, and the `arguments` of the agent that made it."""

    messages: Sequence[Message]
    options: StreamOptions
    arguments: Mapping[str, Any]

    @property
    def input(self) -> str:
        """The text of the last user message, with any corrections that the runtime has added."""
        texts = []
        for message in reversed(self.messages):
            if message["role"] == "user":
                texts.append(text_of(message["content"]))
                if texts[-1] not in self.options.corrections:
                    break
        return "\n\n".join(reversed(texts))


@dataclass(frozen=True, slots=True)
class _ToolRequest:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Stream:
    chunks: tuple[str | ModelEvent | BaseException, ...]


def calls_tool(name: str, /, **arguments: Any) -> _ToolRequest:
    """A reply that calls a tool. A list of these is one reply with several calls."""
    return _ToolRequest(name, arguments)


def streams(*chunks: str | ModelEvent | BaseException) -> _Stream:
    """A reply in these pieces: texts, model events, or an exception that breaks it off."""
    return _Stream(chunks)


Matcher = str | re.Pattern[str] | Mapping[str, Any] | Callable[[MockCall], object]


class _Rule:
    def __init__(self, model: "MockModel", matcher: Matcher) -> None:
        self.model, self.matcher = model, matcher
        self.replies: deque[Any] = deque()

    def then(self, reply: Any, *later: Any) -> "MockModel":
        """Give these replies in turn. The last one repeats."""
        self.replies += (reply, *later)
        self.model.script.append((self.matcher, reply, *later))
        self.model.rules.append(self)
        return self.model

    def matches(self, call: MockCall) -> bool:
        match self.matcher:
            case str(text):
                return text in call.input
            case re.Pattern() as pattern:
                return pattern.search(call.input) is not None
            case Mapping() as wanted:
                return all(call.arguments.get(key, _NOTHING) == v for key, v in wanted.items())
            case predicate:
                return bool(predicate(call))


class MockModel(ModelAdapter):
    """A model that says what you tell it to: the sequence first, then rules, then the default.

    A reply is text, a value to send as JSON, `calls_tool(...)`, `streams(...)`, an exception, or a
    function of the call that returns one of these. With `price=None` its cost is unknown.

        model = MockModel(default="Hello").when(input="refund").then({"team": "billing"})
    """

    provider = "mock"

    def __init__(
        self,
        default: Any = _NOTHING,
        *,
        id: str = "mock",
        delay: float = 0,
        chunk_delay: float = 0,
        usage: Usage | None = None,
        price: Price | None = _FREE,
    ) -> None:
        self.default, self.id, self.usage, self.price = default, id, usage, price
        self.delay, self.chunk_delay = delay, chunk_delay
        self.calls: list[MockCall] = []
        self.embedded: list[list[str]] = []  # the texts of each request that `embed` made
        self.rules: list[_Rule] = []
        # Replying uses up the rules and the sequence, so this keeps them as they were written.
        self.script: list[Any] = []
        self._sequence: deque[Any] = deque()

    def when(self, input: Matcher) -> _Rule:
        """Start a rule: on text in the last user message, a pattern, arguments or a predicate."""
        return _Rule(self, input)

    def sequence(self, *replies: Any) -> Self:
        """Give these replies once each, in order."""
        self._sequence += replies
        self.script.append(list(replies))
        return self

    def behaviour_digest(self) -> str:
        if self.default is _NOTHING and not self.script:
            return ANY_BEHAVIOUR
        return behaviour_of([self.default, self.script, self.usage])

    def calculate_cost(self, usage: Usage) -> Costs | None:
        return self.price.cost(usage) if self.price else None

    def max_prompt_tokens(self, messages: Sequence[Message], options: StreamOptions) -> int:
        return self.usage.prompt_tokens if self.usage else prompt_tokens(messages, options, False)

    async def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        context = current.get()
        arguments = context.invocation.arguments if context and context.invocation else {}
        self.calls.append(call := MockCall(messages, options, dict(arguments)))
        reply = self._choose(call)
        if self.delay:
            await asyncio.sleep(self.delay)
        while callable(reply):
            reply = await settle(reply() if isinstance(reply, type) else reply(call))
        chars, sent = 0, set()
        for event in self._events(reply, len(messages)):
            if self.chunk_delay:
                await asyncio.sleep(self.chunk_delay)
            if isinstance(event, BaseException):
                raise event
            chars += len(getattr(event, "delta", "") or getattr(event, "arguments", ""))
            sent.add(type(event))
            yield event
        usage = self.usage or estimate_usage(
            messages, StreamOptions(options.schema, options.tools), chars
        )
        written = min(usage.completion_tokens, options.max_tokens or usage.completion_tokens)
        if written < usage.completion_tokens:  # stop at the token limit, as a real model would
            yield Usage(usage.prompt_tokens, written)
            yield Finish("length")
            return
        if Usage not in sent:
            yield usage
        if Finish not in sent:
            yield Finish()

    async def embed(self, texts: Sequence[str]) -> Embeddings:
        """Texts that share words get vectors that are close."""
        self.embedded.append(list(texts))
        if self.delay:
            await asyncio.sleep(self.delay)
        tokens = sum(embedding_tokens(text, worst=False) for text in texts)
        return Embeddings(list(map(_word_counts, texts)), Usage(tokens))

    def _choose(self, call: MockCall) -> Any:
        if self._sequence:
            return self._sequence.popleft()
        for rule in self.rules:
            if rule.matches(call):
                return rule.replies.popleft() if len(rule.replies) > 1 else rule.replies[0]
        if self.default is _NOTHING:
            raise ModelConfigError(
                f"The mock has no reply for {call.input!r:.200}. Add a rule, or give it a default."
            )
        return self.default

    def _events(self, reply: Any, position: int) -> list[ModelEvent | BaseException]:
        if isinstance(reply, BaseException):
            return [reply]
        if isinstance(reply, _Stream):
            return [Text(chunk) if isinstance(chunk, str) else chunk for chunk in reply.chunks]
        requests = reply if isinstance(reply, list) else [reply]
        if requests and all(isinstance(request, _ToolRequest) for request in requests):
            return [
                ToolCallChunk(index, f"call_{position}_{index}", made.name, _json(made.arguments))
                for index, made in enumerate(requests)
            ]
        text = reply if isinstance(reply, str) else _json(reply)
        pieces = re.findall(r"\s*\S+|\s+", text) if self.chunk_delay else [text]
        return [Text(piece) for piece in pieces]

    def __repr__(self) -> str:
        return f"<MockModel {self.id}>"


def _word_counts(text: str) -> list[float]:
    """A vector of length 1, in which each word adds to the place that its hash gives."""
    counts = [0] * _DIMENSIONS
    for word in re.findall(r"\w+", text.lower()) or [text]:
        counts[crc32(word.encode()) % _DIMENSIONS] += 1
    length = math.hypot(*counts)
    return [count / length for count in counts]


def _json(value: Any) -> str:
    return Encoder(MAX_RESULT_CELLS).json(value)


@contextmanager
def forbid_real_models() -> Iterator[None]:
    """Make every call to a model other than a mock fail, in all threads.

    @pytest.fixture(autouse=True)
    def offline():
        with forbid_real_models():
            yield
    """
    allowed, host.real_models_allowed = host.real_models_allowed, False
    try:
        yield
    finally:
        host.real_models_allowed = allowed
