"""No framework: the floor that the SDK's transport and a JSON parser set, for a reply of text."""

import openai
from pydantic_core import from_json

from tests.benchmarks.frameworks.work import KEY, MODEL, QUESTION


def build(work, url, schema):
    if work.tools or schema:
        return None
    client = openai.DefaultAioHttpClient(headers={"authorization": f"Bearer {KEY}"})
    body = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": QUESTION}]}

    async def run():
        pieces, rest = [], b""
        async with client.stream("POST", f"{url}/chat/completions", json=body) as response:
            async for block in response.aiter_bytes():
                *events, rest = (rest + block).split(b"\n\n")
                chunks = [from_json(event[6:]) for event in events if event[6:7] == b"{"]
                deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
                pieces += [delta.get("content", "") for delta in deltas]
        return "".join(pieces)

    return run
