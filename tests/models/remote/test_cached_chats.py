"""What a conversation costs, by the bill of a provider that follows the published rules."""

from itertools import count

import pytest

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    prompt_agent,
    prompt_chat,
)
from tests.support.anthropic_server import check_body
from tests.support.caching import APIS, CachingProvider, caching_model, long_text
from tests.support.openai_server import Say

RULES = long_text(2_000)
TURNS = 20
clock = count()


@pytest.fixture(params=APIS)
def api(request):
    return request.param


def look_up():
    return "RESULT " + long_text(100)


@create_agent
async def support(message, tools=(), tells_time=False):
    equip_system(f"It is {next(clock)}. {RULES}" if tells_time else RULES)
    for tool in tools:
        equip_tool(tool)
    equip_instruction(message)
    return await prompt_agent()


async def share_of_the_full_price(server, api, provider, window=TURNS, **arguments):
    server.default = provider
    chat = support.fork(model=caching_model(server, api)).chat(**arguments)
    for number in range(TURNS):
        await chat(long_text(200, f"ask {number}"))
        chat.keep_last(window)
    assert chat.usage.cost_usd == pytest.approx(provider.usd)
    return provider.usd / (sum(sum(counts) + 25 for counts in provider.calls) / 1e6)


async def test_each_turn_reads_all_of_the_one_before_from_the_cache(server, api):
    share = await share_of_the_full_price(server, api, provider := CachingProvider())
    assert provider.reads == [sum(counts) for counts in provider.calls[:-1]]
    assert share < 0.22


async def test_so_does_a_turn_that_follows_tool_calls(server, api):
    steps = count()
    provider = CachingProvider(
        lambda _: Say("OK") if next(steps) % 2 else Say(calls=[("look_up", {})])
    )
    await share_of_the_full_price(server, api, provider, tools=[look_up])
    assert provider.reads == [sum(counts) for counts in provider.calls[:-1]]
    if api == "messages":
        check_body(server.requests[-1].body)


async def test_a_system_prompt_that_keeps_changing_pays_for_few_writes(server, api):
    assert await share_of_the_full_price(server, api, CachingProvider(), tells_time=True) < 1.02


async def test_a_sliding_window_pays_no_more_than_without_a_cache(server, api):
    assert await share_of_the_full_price(server, api, CachingProvider(), window=3) < 1


async def test_a_history_kept_by_hand_under_a_changing_prompt_pays_for_no_write(server, api):
    @create_agent(model=caching_model(server, api))
    async def talk(history):
        equip_system(f"It is {next(clock)}. {RULES}")
        return (await prompt_chat(history)).delta

    server.default, history = (provider := CachingProvider()), []
    for number in range(TURNS):
        history.append(long_text(200, f"ask {number}"))
        history += await talk(history)
    assert not provider.writes
