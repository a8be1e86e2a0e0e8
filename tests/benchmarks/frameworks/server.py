"""Chat Completions on loopback, from ready bytes. The URL's first segment is the script.

A web framework would write each event on its own, and so could not send a true burst.
"""

import asyncio
import json
from contextlib import suppress
from functools import cache

from tests.benchmarks.frameworks.work import MODEL, arguments, words

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
ENVELOPE = {
    "id": "chatcmpl-" + "x" * 29,
    "object": "chat.completion.chunk",
    "created": 1_790_000_000,
    "model": MODEL,
    "service_tier": "default",
    "system_fingerprint": "fp_0000000000",
}


def framed(data):
    text = data if isinstance(data, str) else json.dumps(ENVELOPE | data, separators=(",", ":"))
    event = f"data: {text}\n\n".encode()
    return f"{len(event):x}\r\n".encode() + event + b"\r\n"


def delta(fields, finish=None):
    choice = {"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}
    return framed({"choices": [choice], "usage": None})


def in_fours(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


@cache
def reply(step, tools, count, items):
    if step < tools:
        pieces, function = in_fours(arguments(step)), {"name": "add", "arguments": ""}
        call = {"index": 0, "id": f"call_{step:024}", "type": "function", "function": function}
        deltas = [{"role": "assistant", "tool_calls": [call]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": p}}]} for p in pieces]
    else:
        listing = {"items": [{"id": n, "name": f"item {n}"} for n in range(items)]}
        pieces = in_fours(json.dumps(listing, separators=(",", ":"))) if items else words(count)
        deltas = [{"role": "assistant", "content": ""}, *({"content": p} for p in pieces)]
    usage = {"prompt_tokens": 40 + 30 * step, "completion_tokens": len(pieces)}
    usage["total_tokens"] = sum(usage.values())
    finish = delta({}, "tool_calls" if step < tools else "stop")
    ending = framed({"choices": [], "usage": usage}) + framed("[DONE]") + b"0\r\n\r\n"
    return [HEAD, *map(delta, deltas), finish + ending]


async def answer(reader, writer):
    first, *headers = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
    length = next(int(line[15:]) for line in headers if line.startswith("content-length:"))
    messages = json.loads(await reader.readexactly(length))["messages"]
    tools, count, items, wait_ms, pace_ms = map(int, first.split("/")[1].split("-"))
    events = reply(sum(message["role"] == "tool" for message in messages), tools, count, items)
    await asyncio.sleep(wait_ms / 1000)
    for block in events if pace_ms else [b"".join(events)]:
        writer.write(block)
        await writer.drain()
        await asyncio.sleep(pace_ms / 1000)


async def connection(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            await answer(reader, writer)
    writer.close()


async def main():
    async with await asyncio.start_server(connection, "127.0.0.1", backlog=4096) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.sleep(3600)


if __name__ == "__main__":
    asyncio.run(main())
