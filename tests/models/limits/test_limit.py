import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from rejelly_nb import augment_model, run_with
from rejelly_nb.errors import ModelConfigError, RateLimitError
from rejelly_nb.models import Price, with_limit
from rejelly_nb.models.limits import counters, limit
from tests.models.helpers import answer, ask, chat, rows, until
from tests.support.openai_server import Fail, Say
from tests.support.programs import free_port


@pytest.fixture(params=["in process", "redis"])
def store(request):
    return request.getfixturevalue("redis_url") if request.param == "redis" else None


@pytest.fixture
def limited(server, store):
    """Makes limited models that have one name, which no other test has."""
    name = uuid4().hex

    def make(max_tokens=None, **limits):
        model = server.model(name, price=Price(1, 1), max_tokens=max_tokens)
        return augment_model(model, [with_limit(store=store, **limits)])

    return make


async def passed(model, count, message="Hello"):
    results = await asyncio.gather(
        *(ask(model, message) for _ in range(count)), return_exceptions=True
    )
    assert all(isinstance(r, RateLimitError) for r in results if isinstance(r, Exception))
    return sum(not isinstance(result, Exception) for result in results)


async def test_calls_wait_for_the_window_and_the_wait_is_not_their_duration(limited, monkeypatch):
    monkeypatch.setattr(limit, "WINDOW_SECONDS", 1)
    async with run_with(model=limited(rpm=3)) as run:
        await asyncio.gather(*(chat() for _ in range(5)))
    waited = [row["time"] - row["duration_s"] - run.events[0].timestamp for row in rows(run)]
    assert len(waited) == 5 and sorted(waited)[3] >= 1


async def test_failing_fast_sends_no_more_than_the_rate_even_from_copies(server, limited):
    model = limited(rpm=3, wait=False)
    copies = [model, limited(rpm=3, wait=False), pickle.loads(pickle.dumps(model))]
    assert [await passed(copy, 2) for copy in copies] == [2, 1, 0]
    assert len(server.requests) == 3


async def test_a_call_that_waits_shares_the_limit_with_one_that_fails_fast(server, limited):
    await ask(limited(rpm=1))
    with pytest.raises(RateLimitError, match="1 requests a minute"):
        await ask(limited(rpm=1, wait=False))


async def test_every_attempt_counts(server, limited):
    server.default = Fail(500)
    with pytest.raises(RateLimitError, match="2 requests a minute"):
        await ask(limited(rpm=2, wait=False))
    assert len(server.requests) == 2


@pytest.mark.parametrize("scale", [1, 1000])
async def test_tokens_count_the_prompt_and_the_limit_on_the_reply(limited, scale):
    assert await passed(limited(tpm=1000 * scale, max_tokens=300 * scale, wait=False), 6) == 3


async def test_tokens_used_beyond_the_guess_count_too(server, limited):
    server.default = Say("OK", usage=(950, 1))
    model = limited(tpm=1000, wait=False)
    assert [await passed(model, 1) for _ in range(3)] == [1, 1, 0]


async def test_a_prompt_that_can_never_pass_fails_rather_than_waits(limited):
    with pytest.raises(RateLimitError, match="can never pass tpm=100"):
        await ask(limited(tpm=100), "word " * 200)


async def test_concurrency_holds_across_threads(server, limited):
    server.default = Say("OK", delay=0.2)
    model = limited(concurrency=3)
    threads = [asyncio.to_thread(asyncio.run, passed(model, 6)) for _ in range(2)]
    assert await asyncio.gather(*threads) == [6, 6]
    assert server.most_active == 3


async def test_a_cancelled_call_frees_its_slot_and_costs_nothing_if_it_only_waited(server, limited):
    server.script(Say(delay=30))
    async with run_with(model=limited(concurrency=1)) as run:
        sent = asyncio.create_task(chat())
        await until(lambda: server.active)
        waiting, last = [asyncio.create_task(chat()) for _ in range(2)]
        await until(lambda: sum(event.type == "turn:start" for event in run.events) == 3)
        waiting.cancel()
        await asyncio.wait([waiting])
        sent.cancel()
        assert (await last).data == "OK"
    assert [bool(row["costs"]) for row in rows(run)] == [False, True, True]


def test_two_processes_that_share_a_redis_limit_stay_under_it_together(server, redis_url):
    script = f"""
import asyncio
from rejelly_nb import augment_model, create_agent, prompt_chat
from rejelly_nb.models import OpenAIModel, with_limit
from rejelly_nb.models.http import client
from rejelly_nb.models.limits import limit

limit.WINDOW_SECONDS = 2
paced = with_limit(rpm=10, concurrency=2, store="{redis_url}", name="shared")

@create_agent(model=augment_model(OpenAIModel("m", base_url="{server.url}"), [paced]))
async def agent():
    await prompt_chat("Hello")

async def main():
    await asyncio.gather(*(agent() for _ in range(8)))

print(flush=True)
input()
asyncio.run(main())
"""
    server.default = Say("OK", delay=0.03)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda child: child.communicate(b"\n"), children)]
    times = [request.time for request in server.requests]
    assert [child.returncode for child in children] == [0, 0] and len(times) == 16
    assert server.most_active <= 2
    assert times[10] - times[0] > 1.5  # the window, less the time to connect


async def test_a_slot_is_kept_while_its_call_lasts_and_lost_when_its_holder_dies(
    server, redis_url, monkeypatch
):
    for module in (limit, counters):
        monkeypatch.setattr(module, "LEASE_SECONDS", 3)
    assert counters.open_counters(redis_url).take_slot("slots/lease/1", "dead", 1)
    server.script(Say("OK", delay=3.2))
    paced = with_limit(concurrency=1, store=redis_url, name="lease")
    assert await passed(augment_model(server.model(), [paced]), 2) == 2
    assert server.most_active == 1


async def test_a_dead_redis_is_named_without_its_password(server):
    address = f"127.0.0.1:{free_port()}"
    model = augment_model(server.model(), [with_limit(rpm=1, store=f"redis://:hunter@{address}")])
    with pytest.raises(ModelConfigError, match=f"can't use Redis at {address}") as caught:
        await answer(model)
    assert "hunter" not in str(caught.value) and not server.requests


@pytest.mark.parametrize(
    "limits",
    [{}, {"rpm": 0}, {"tpm": 1.5}, {"concurrency": True}, {"rpm": 1, "store": "localhost"}],
)
def test_a_bad_limit_is_refused_at_once(limits):
    with pytest.raises(ModelConfigError):
        with_limit(**limits)
