"""However the network cuts a stream, the reply is the same."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.reply import Reply
from rejelly_nb.errors import ModelError
from rejelly_nb.models import OpenAIModel
from rejelly_nb.models.http import client
from rejelly_nb.models.http.sse import SseDecoder
from tests.support.openai_server import Say, chat_events, chunk, responses_events

HELLO = [{"role": "user", "content": "Hello"}]


async def receive(api, blocks):
    """The reply made of exactly these reads, which a real socket would be free to merge."""
    remaining = iter(blocks)

    async def read(*_):
        return next(remaining, b"")

    async def nothing(*_):
        return b""

    async def post(*_):
        reads = {"read": read, "read_all": read, "read_for": nothing, "close": lambda: None}
        return SimpleNamespace(status=200, content_type="", has_ended=True, **reads)

    reply = Reply()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "post", post)
        model = OpenAIModel("m", base_url="http://127.0.0.1:1", api=api)
        async for event in model.stream(HELLO, StreamOptions()):
            reply.add(event)
    return reply


def encode(events, newline="\n", space=" ", indent=None):
    lines = []
    for data in events:
        text = data if data == "[DONE]" else json.dumps(data, ensure_ascii=False, indent=indent)
        lines += [*(f"data:{space}{line}" for line in text.split("\n")), ": comment", "id: 1", ""]
    return "".join(line + newline for line in lines).encode()


def cut(whole, data):
    # Ids in a stream vary in length, and what is drawn may not depend on that.
    drawn = data.draw(st.sets(st.integers(0, 2**16), max_size=30))
    points = {point % len(whole) for point in drawn}
    every = data.draw(st.booleans())
    edges = range(len(whole) + 1) if every else sorted({0, *points, len(whole)})
    return [whole[start:end] for start, end in pairwise(edges)]


texts = st.text(st.sampled_from('a é😀\u2028\x85\r\n"\\:<'), max_size=12)


@pytest.mark.parametrize(
    ("api", "events"), [("chat", chat_events), ("responses", responses_events)]
)
@given(texts, texts, texts, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.data())
async def test_a_stream_split_at_any_byte_gives_the_same_reply(
    api, events, text, reasoning, argument, newline, odd, data
):
    say = Say(text, [("f", {"x": argument})], reasoning, usage=(3, 4))
    request = SimpleNamespace(limit=None, messages=[], body={"stream_options": True})
    whole = encode(events(say, request), newline, *(("", 1) if odd else ()))
    reply = await receive(api, cut(b"\xef\xbb\xbf" * odd + whole, data))
    message = reply.message()
    assert (message["content"], message.get("reasoning", "")) == (text, reasoning)
    assert [json.loads(call["arguments"]) for call in message["tool_calls"]] == [{"x": argument}]
    assert reply.usage.total_tokens == 7


@given(texts, texts, st.data())
async def test_a_think_block_cut_between_any_deltas_gives_the_same_reply(thought, text, data):
    pieces = cut(f" <think>{thought}</think>\n\nA{text}", data)
    message = (
        await receive(
            "chat", [encode([chunk({"content": p})]) for p in pieces] + [b"data: [DONE]\n\n"]
        )
    ).message()
    assert (message.get("reasoning", ""), message["content"]) == (thought, f"A{text}")


@given(st.data())
async def test_a_stream_that_breaks_off_at_any_byte_is_an_error(data):
    whole = encode([chunk({"content": "Hi"}), chunk(finish="stop")])
    with pytest.raises(ModelError, match="before its reply was whole"):
        await receive("chat", [whole[: data.draw(st.integers(0, len(whole) - 1))]])


KEYS = ["choices", "delta", "content", "tool_calls", "function", "name", "arguments", "index", "id"]
KEYS += ["finish_reason", "usage", "reasoning_details", "type", "item", "response", "text", "error"]
WORDS = ["", "x", "message", "response.output_text.delta", "response.output_item.done"]
junk = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
    ),
    max_leaves=8,
)
shaped = st.one_of(
    junk,
    junk.map(chunk),
    junk.map(lambda value: chunk({"tool_calls": [value]})),
    junk.map(lambda value: {"type": "response.output_item.done", "item": value}),
)


@pytest.mark.parametrize("api", ["chat", "responses"])
@given(st.lists(shaped, max_size=4))
async def test_any_json_gives_a_reply_or_a_model_error(api, events):
    try:
        reply = await receive(api, [encode([*events, "[DONE]"])])
    except ModelError as error:
        assert "broke off" in str(error)
    else:
        assert isinstance(reply.message()["content"], str)


def test_fields_are_read_as_the_standard_says():
    stream = b"data\n\ndata:  a\ndata:b\nevent: e\n\nevent: lost\n\ndata: c\nDATA: x\n\ndata: cut\n"
    assert SseDecoder().feed(stream) == [(b"", b""), (b"e", b" a\nb"), (b"", b"c")]
