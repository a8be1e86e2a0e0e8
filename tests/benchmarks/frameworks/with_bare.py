"""No framework: the floor that aiohttp and a JSON parser set, for a reply of text."""

import aiohttp
from pydantic_core import from_json

from tests.benchmarks.frameworks.work import KEY, MODEL, QUESTION


def build(work, url, schema):
    if work.tools or schema:
        return None
    client = aiohttp.ClientSession(headers={"authorization": f"Bearer {KEY}"})
    body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": QUESTION}]}

    async def run():
        pieces, rest = [], b""
        async with client.post(f"{url}/chat/completions", json=body) as response:
            async for block in response.content.iter_any():
                *events, rest = (rest + block).split(b"\n\n")
                chunks = [from_json(event[6:]) for event in events if event[6:7] == b"{"]
                deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
                pieces += [delta.get("content", "") for delta in deltas]
        return "".join(pieces)

    return run
