import pytest

from rejelly_nb import create_agent, equip_instruction, on_stream, prompt_agent
from tests.support.openai_server import Raw, chunk, server  # noqa: F401

WORDS = [f"w{n} " for n in range(300)]


@pytest.fixture(autouse=True)
def gather_for_long(monkeypatch):
    """However busy the machine is, the stream then counts as fast."""
    monkeypatch.setattr("rejelly_nb.models.remote.stream._GATHER_SECONDS", 30)
    monkeypatch.setattr("rejelly_nb.models.remote.stream._BLOCKS_BEFORE_GATHERING", 2)


@pytest.mark.parametrize("then", ["end", "drop"])
async def test_a_fast_stream_comes_in_fewer_events_and_loses_nothing_at_its_end(server, then):  # noqa: F811
    blocks = [*(chunk({"content": word}) for word in WORDS), chunk(finish="stop")]
    server.script(Raw(blocks, then, pace=0.001))
    deltas = []

    async def follow(events):
        deltas.extend([event.delta async for event in events if event.type == "text"])

    @create_agent(model=server.model())
    async def talk():
        on_stream(follow)
        equip_instruction("Go on.")
        return await prompt_agent()

    assert await talk() == "".join(deltas) == "".join(WORDS)
    assert len(deltas) < 10
    assert len(server.requests) == 1
