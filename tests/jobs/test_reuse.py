import asyncio
import itertools
import json
import random
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import pandas as pd
import pytest
from PIL import Image

from rejelly_nb import create_agent, equip_instruction, equip_system, map_agent, prompt_agent, tool
from rejelly_nb.store.store import open_store
from rejelly_nb.testing import MockModel
from tests.jobs.agents import (
    CENT,
    cent_model,
    echo,
    sort_ticket,
    texts,
    triage,
    use_tool,
    with_tool,
)
from tests.support.openai_server import Say, server  # noqa: F401


async def test_a_second_run_pays_only_for_edited_rows_whatever_the_order_or_cap():
    model = cent_model()
    await map_agent(echo, pd.DataFrame({"text": [*"abc"]}), model=model)
    changed = pd.DataFrame({"text": [*"cXa"], "label": 1})
    out = await map_agent(echo, changed, model=model, budget=3)
    assert sorted(call.input for call in model.calls) == [*"Xabc"]
    assert list(out.value) == [*"CXA"]
    assert list(out.run_cost_usd) == [0, CENT, 0]
    assert list(out.run_saved_usd) == [CENT, 0, CENT]


async def test_an_edited_prompt_schema_or_model_misses():
    async def ask(system, schema, model):
        @create_agent
        async def rate(text):
            equip_system(system)
            equip_instruction(text)
            return await prompt_agent(schema)

        return (await map_agent(rate, ["a"], model=model)).run_cost_usd[0]

    model = cent_model("1")
    assert [await ask("Rate.", int, model) for _ in range(2)] == [CENT, 0]
    assert await ask("Rate it.", int, model) == CENT
    assert await ask("Rate.", float, model) == CENT
    assert await ask("Rate.", int, cent_model("1", id="other")) == CENT


async def test_images_are_known_by_their_pixels():
    @create_agent(model=(model := cent_model("A square.")))
    async def look(picture):
        equip_instruction([picture])
        return await prompt_agent()

    for colors in ("red", "blue"), ("blue", "red"):
        out = await map_agent(look, [Image.new("RGB", (4, 4), color) for color in colors])
    assert out.run_status.eq("ok").all()
    assert len(model.calls) == 2


async def test_identical_rows_get_separate_replies_and_keep_them():
    rolls = itertools.count()
    model = MockModel(lambda call: str(next(rolls)))
    first, second = [await map_agent(echo, ["roll"] * 3, model=model) for _ in range(2)]
    assert list(first.value) == list(second.value)
    assert sorted(first.value) == ["0", "1", "2"]


async def test_replies_that_led_to_a_users_exception_are_reused_once_it_is_mended():
    model, fields = cent_model(sort_ticket), iter(["teem", "team"])

    @create_agent
    async def team(ticket):
        return getattr(await triage(ticket), next(fields))

    assert (await map_agent(team, ["pay"], model=model)).run_status[0] == "error"
    assert (await map_agent(team, ["pay"], model=model)).value[0] == "billing"
    assert len(model.calls) == 1


async def test_replies_that_were_all_rejected_are_asked_for_afresh():
    model = cent_model(sort_ticket).sequence(*["no idea"] * 4)
    assert (await map_agent(triage, ["pay"], model=model)).run_cost_usd[0] == 4 * CENT
    assert (await map_agent(triage, ["pay"], model=model)).team[0] == "billing"


@pytest.mark.parametrize(
    ("reuse", "runs"), [(None, [1, 1, 2]), (True, [1] * 3), (False, [1, 2, 3])]
)
async def test_tools_are_reused_while_the_job_is_open_unless_they_say_otherwise(reuse, runs):
    sent = []

    def send(text: str):
        sent.append(text)
        return "sent"

    clerk, model, counts = with_tool(tool(send, reuse=reuse)), cent_model(use_tool), []
    for budget in (CENT, None, None):  # stopped after the tool, resumed, run anew
        await map_agent(clerk, ["a"], model=model, budget=budget)
        counts.append(len(sent))
    assert counts == runs
    assert len(model.calls) == 2


async def test_a_resumed_job_never_gets_the_tool_results_of_one_that_finished():
    version = "old"

    def look_up(text: str):
        return version

    clerk, model = with_tool(look_up), cent_model(use_tool)
    await map_agent(clerk, texts(60), model=model)
    version = "new"
    await map_agent(clerk, texts(60), model=model, budget=CENT, concurrency=1)
    out = await map_agent(clerk, texts(60), model=model)
    assert set(out.value) == {"new"}
    assert "60 tool results" in out.attrs["summary"]


async def test_the_same_job_started_twice_at_once_pays_once(caplog):
    model = cent_model(delay=0.02)
    both = await asyncio.gather(*(map_agent(echo, texts(5), model=model) for _ in range(2)))
    assert len(model.calls) == 5
    assert list(both[0].value) == list(both[1].value)
    assert "running elsewhere" in caplog.text


ROWS, CONCURRENCY = 60, 6
SCRIPT = f"""
import asyncio, sys
from rejelly_nb import map_agent, tool
from rejelly_nb.models import OpenAIModel, Price
from tests.jobs.agents import texts, with_tool

url, log, budget = sys.argv[1:]

def send(text: str):
    with open(log, "a") as file:
        print(text, file=file)
    return text.upper()

model = OpenAIModel("m", base_url=url, price=Price(0, 500), max_tokens=20)
job = map_agent(with_tool(send), texts({ROWS}), model=model, budget=float(budget),
                concurrency={CONCURRENCY})
print(asyncio.run(job)[["value", "run_status"]].to_json(orient="values"))
"""


def tool_then_answer(request):
    """Each reply costs the script's model one cent, which is also its worst case."""
    if request.tool_results:
        return Say(request.tool_results[0], usage=(10, 20), delay=0.02)
    return Say(calls=[("send", {"text": request.prompt})], usage=(10, 20), delay=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_a_job_killed_at_a_random_point_resumes_under_its_cap(server, tmp_path, seed):  # noqa: F811
    server.default, log = tool_then_answer, tmp_path / "sent.txt"
    command = [sys.executable, "-c", SCRIPT, server.url, log]
    kill_at = random.Random(seed).randrange(10, 70)
    with subprocess.Popen([*command, "0.9"]) as process:
        while len(server.requests) < kill_at and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    time.sleep(0.1)  # for requests that had left to arrive
    tools_finished = {request.prompt for request in server.requests if request.tool_results}

    subprocess.run([*command, "0.9"], check=True, capture_output=True)
    assert 90 - CONCURRENCY <= len(server.requests) <= 90
    result = subprocess.run([*command, "9"], check=True, capture_output=True).stdout

    assert json.loads(result) == [[text.upper(), "ok"] for text in texts(ROWS)]
    assert len(server.requests) <= 2 * ROWS + CONCURRENCY
    runs = Counter(log.read_text().splitlines())
    assert {runs[text] for text in tools_finished} == {1}


async def test_a_rejected_reply_is_forgotten_even_if_it_was_not_yet_stored():
    model = cent_model(lambda call: "no")

    @create_agent(model=model, max_retries=0)
    async def count(text: str) -> int:
        equip_instruction(text)
        return await prompt_agent(int)

    for _ in range(2):
        await map_agent(count, texts(5))
    assert len(model.calls) == 10


async def test_a_reply_is_on_disk_before_its_agent_gets_it():
    on_disk = []

    @create_agent(model=cent_model())
    async def look(text: str) -> None:
        equip_instruction(text)
        await prompt_agent()
        with closing(sqlite3.connect(open_store().file.path)) as store:
            on_disk.append(store.execute("SELECT count(*) FROM replies").fetchone()[0])

    await map_agent(look, texts(30), concurrency=3)
    assert len(on_disk) == 30
    assert all(stored >= received for received, stored in enumerate(on_disk, 1))
