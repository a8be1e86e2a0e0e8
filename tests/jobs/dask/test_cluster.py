import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pandas as pd
import pytest
from distributed import Client, LocalCluster

from rejelly_nb import (
    call_tool,
    cancel_run,
    create_agent,
    embed,
    equip_instruction,
    equip_memory,
    estimate,
    expect_resource,
    expect_scope,
    is_cancelled,
    last_run,
    map_agent,
    prompt_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.errors import ApiKeyError, ClusterError, ResumeError
from rejelly_nb.models import OpenAIModel, Price
from rejelly_nb.store import open_store
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import load_run
from tests.jobs.agents import CENT, cent_model, echo, texts, with_tool
from tests.jobs.test_resume import HalfDone
from tests.support.openai_server import Fail, Say, server  # noqa: F401
from tests.support.tickets import map_agreeing, route, team_model, tickets


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    home = tmp_path_factory.mktemp("workers") / "home"
    options = {"host": "127.0.0.1", "dashboard_address": None, "env": {"REJELLY_HOME": str(home)}}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        with Client(cluster, set_as_default=False) as client:
            yield client
        assert not home.exists()


@pytest.fixture
def model(server):  # noqa: F811
    """Each reply costs one cent, which is also its worst case."""

    def answer(request):
        if request.body.get("tools") and not request.tool_results:
            return Say(calls=[("send", {"text": request.prompt})], usage=(10, 20), delay=0.05)
        return Say(request.prompt.upper(), usage=(10, 20), delay=0.05)

    server.default = answer
    return server.model(price=Price(0, 500), max_tokens=20)


async def test_rows_run_on_every_worker_with_the_scope_traces_and_ledger(client, model, caplog):
    @create_agent
    async def greet(text):
        said = await echo(f"{expect_scope()['word']} {text}{expect_resource('mark')}")
        return {"said": said, "process": os.getpid()}

    providers = {"mark": "!", "lock": threading.Lock()}
    async with run_with(model=model, scope={"word": "hi"}, providers=providers) as run:
        out = await map_agent(greet, texts(20), client=client)
    assert list(out.said) == [f"HI {text.upper()}!" for text in texts(20)]
    assert set(out.process) == set(client.run(os.getpid).values())
    assert "'lock' can't be sent" in caplog.text
    assert run.usage.cost_usd == pytest.approx(20 * CENT)
    for usage in usage_frame(out), usage_frame(history=True):
        assert sorted(usage.run_id) == sorted(out.run_id)
    trace = load_run(out.run_id[3]).trace
    assert [span.name for span in trace.find("agent")] == ["greet", "echo"]
    assert trace.usage.cost_usd == CENT


async def test_the_cap_holds_and_replies_are_shared_with_local_runs(client, model, server):  # noqa: F811
    await estimate(echo, texts(60), sample=5, model=model)
    first = await map_agent(echo, texts(60), model=model, budget=0.3, client=client)
    assert len(server.requests) == first.run_status.eq("ok").sum() == 30
    assert (await map_agent(echo, texts(60), model=model)).run_status.eq("ok").all()
    assert len(server.requests) == 60


async def test_a_cap_bounds_the_replies_of_workers(client, server):  # noqa: F811
    out = await map_agent(
        echo, ["a"], model=server.model(price=Price(0, 100)), budget=CENT, client=client
    )
    assert (out.run_status[0], server.requests[0].limit) == ("ok", 100)


async def test_what_can_not_be_pickled_fails_its_row_alone(client):
    class OddError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    @create_agent
    async def odd(how):
        if how == "raise":
            raise OddError("very", "odd")
        if how == "exit":
            sys.exit(3)
        return threading.Lock() if how == "lock" else how

    out = await map_agent(odd, ["raise", "lock", "exit", "fine", threading.Lock()], client=client)
    assert list(out.run_status) == ["error", "error", "error", "ok", "error"]
    assert "OddError: very odd" in out.run_error[0]
    assert "can't be pickled" in out.run_error[1]


async def test_an_agent_that_can_not_travel_is_refused_with_the_cause(client):
    lock = threading.Lock()

    @create_agent
    async def rooted(text):
        return lock.locked()

    with pytest.raises(ClusterError, match=r"rooted can't be sent.*lock"):
        await map_agent(rooted, ["a"], client=client)


async def test_a_wrong_key_stops_the_job_early(client, server):  # noqa: F811
    server.default = Fail(401, "Incorrect API key provided.")
    with pytest.raises(ApiKeyError):
        await map_agent(echo, texts(200), model=server.model(), concurrency=4, client=client)
    assert len(server.requests) <= 10


async def test_an_interrupt_stops_the_workers_requests(client, model, server):  # noqa: F811
    server.default = Say("late", delay=60)
    job = asyncio.create_task(map_agent(echo, texts(50), model=model, concurrency=4, client=client))
    while server.active < 4:
        await asyncio.sleep(0.01)
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    while server.active or any(client.processing().values()):
        await asyncio.sleep(0.01)
    assert len(server.requests) == 4
    assert list(usage_frame(last_run()).status) == ["cancelled"] * 4


NOTEBOOK = """
from distributed import Client
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in {cells!r}:
    shell.run_cell(cell).raise_error()
"""
CELLS = [
    "%load_ext rejelly_nb",
    """
from distributed import Client
from pydantic import BaseModel
from rejelly_nb import compare, map_agent
from rejelly_nb.testing import MockModel, calls_tool

class Verdict(BaseModel):
    text: str
    def is_right(self):
        return self.text == expected

expected, orders = "not yet", {"a": "lost"}

def find_order(key: str):
    return orders[key]

def reply(call):
    last = call.messages[-1]
    if last["role"] == "user":
        return calls_tool("find_order", key=call.input)
    return {"text": call.messages[0]["content"] + last["content"]}

model = MockModel(reply)
""",
    "%model model",
    "%equip_scope company='Acme '",
    """%%agent judge(key: str) -> Verdict
equip_system(expect_scope()["company"])
equip_tool(find_order)
equip_instruction(key)
return await prompt_agent(Verdict)
""",
    """
def score(row, answer):
    global expected
    expected = "Acme lost"
    return type(answer) is Verdict and answer.is_right()

with Client(ADDRESS) as client:
    result = await compare(judge, ["a"], score=score, client=client)
print("scored", list(result.rows.run_score), list(result.rows.run_error))
""",
]


def test_agents_tools_and_classes_of_notebook_cells_travel(client, tmp_path):
    cells = [cell.replace("ADDRESS", repr(client.scheduler.address)) for cell in CELLS]
    command = [sys.executable, "-c", NOTEBOOK.format(cells=cells)]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    shown = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "scored [1.0]" in shown.stdout, shown.stdout + shown.stderr


async def test_a_key_from_the_environment_stays_behind(client, server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-notebook-1")
    model = OpenAIModel("gpt-5-mini")
    await echo.fork(model=model)("here")
    theirs = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "key-of-the-worker-2"}
    client.run(lambda: os.environ.update(theirs))
    try:
        await map_agent(echo, ["there"], model=model, client=client)
    finally:
        client.run(lambda: [os.environ.pop(name) for name in theirs])
    keys = [request.headers["authorization"] for request in server.requests]
    assert keys == ["Bearer key-of-the-notebook-1", "Bearer key-of-the-worker-2"]


async def test_a_job_outlives_a_killed_worker(client, model, server, tmp_path):  # noqa: F811
    log = tmp_path / "sent.txt"

    def send(text: str):
        with log.open("a") as file:
            print(text, file=file)
        return "sent"

    victim = next(iter(client.run(os.getpid).values()))
    options = {"model": model, "budget": 5, "concurrency": 8, "client": client}
    job = asyncio.create_task(map_agent(with_tool(send), texts(80), **options))
    while len(server.requests) < 60:
        await asyncio.sleep(0.001)
    tools_finished = {request.prompt for request in server.requests if request.tool_results}
    os.kill(victim, signal.SIGKILL)
    out = await job

    assert list(out.value) == [text.upper() for text in texts(80)]
    assert len(server.requests) <= 160 + 8
    assert {Counter(log.read_text().splitlines())[text] for text in tools_finished} == {1}
    assert len(usage_frame(out)) >= len(server.requests)
    errors = [span.error for id in out.run_id for span in load_run(id).trace.walk()]
    assert any("WorkerLostError" in (error or "") for error in errors)


async def test_a_closed_client_is_named_as_the_cause(client):
    closed = await asyncio.to_thread(Client, client.scheduler.address, set_as_default=False)
    closed.close()
    with pytest.raises(ClusterError, match="client is closed"):
        await map_agent(echo, texts(3), model=cent_model(), client=closed)


async def test_a_row_that_kills_every_worker_it_meets_fails_alone(client):
    @create_agent
    async def fragile(number):
        if number == 3:
            os._exit(1)
        return await asyncio.sleep(0.05, number)

    out = await map_agent(fragile, range(12), client=client)
    assert list(out.index[out.run_status != "ok"]) == [3]
    assert out.run_error[3].startswith("WorkerLostError")


async def test_workers_notice_changed_data_and_go_on_as_told(client, model, server, tmp_path):  # noqa: F811
    prices, log, mended = {"tea": 10}, tmp_path / "sent.txt", tmp_path / "mended"

    def send(text: str):
        with log.open("a") as file:
            print(prices["tea"], file=file)

    inner = with_tool(send)

    @create_agent(model=model)
    async def clerk(text: str):
        assert text != "row 3" or mended.exists()
        return await inner(text)

    await estimate(clerk, texts(6), client=client)
    prices["tea"] = 20
    await map_agent(clerk, texts(6), client=client)
    await map_agent(clerk, texts(6))
    prices["tea"] = 30
    mended.touch()
    with pytest.raises(ResumeError, match="in prices"):
        await map_agent(clerk, texts(6), client=client)
    assert len(server.requests) == 10
    await map_agent(clerk, texts(6), client=client, resume=True)
    assert Counter(log.read_text().split()) == {"10": 5, "20": 5, "30": 1}


@pytest.mark.parametrize("way", ["memory", "variable"])
async def test_workers_repeat_no_tool_of_a_finished_row(client, model, tmp_path, way):
    log, mended = tmp_path / "sent.txt", tmp_path / "mended"

    @create_agent(model=model)
    async def clerk(text: str):
        assert text != "row 3" or mended.exists()
        notes, (_, set_note) = [], equip_memory("note", "")

        def send(text: str):
            with log.open("a") as file:
                print(text, file=file)
            notes.append(text) if way == "variable" else set_note(text)

        await call_tool(send, text=text)
        return "".join(notes) + equip_memory("note", "")[0]

    await map_agent(clerk, texts(6), client=client)
    mended.touch()
    assert list((await map_agent(clerk, texts(6), client=client)).value) == texts(6)
    assert sorted(log.read_text().splitlines()) == texts(6)


@pytest.mark.parametrize("source", ["column", "vault"])
async def test_a_password_in_a_workers_answer_stays_out_of_the_store(client, source):
    def vault():
        return {"password": "Zq8xK2m9Lw7Tt" + source}

    @create_agent
    async def clerk(text: str, password: str):
        assert text != "row 1"
        notes = []

        def send():
            notes.append(text)

        await call_tool(send)
        return password if source == "column" else (await call_tool(vault))["password"]

    rows = pd.DataFrame({"text": texts(2), "password": "Hd5sW3e7Jj1Pp" + source})
    secret = (await map_agent(clerk, rows, client=client)).value[0]
    stored = str(open_store().file.read("SELECT entry FROM replies"))
    assert '"answer"' in stored and secret.endswith(source) and secret not in stored


async def test_a_tool_on_a_worker_can_cancel_its_row_and_sees_a_cancelled_job(client, tmp_path):
    def work(name: str):
        if name == "give up":
            cancel_run()
        (tmp_path / "began").touch()
        for _ in range(2000):
            if is_cancelled():
                (tmp_path / "stopped").touch()
                return
            time.sleep(0.01)

    @create_agent
    async def agent(name):
        return name if name == "fine" else await call_tool(work, name=name)

    async def appears(name):
        async with asyncio.timeout(20):
            while not (tmp_path / name).exists():
                await asyncio.sleep(0.01)

    out = await map_agent(agent, ["give up", "fine"], client=client)
    assert out.run_status.tolist() == ["cancelled", "ok"]
    job = asyncio.ensure_future(map_agent(agent, ["wait"], client=client))
    await appears("began")
    last_run().cancel()
    await asyncio.wait([job])
    await appears("stopped")


async def test_a_workers_embeddings_are_capped_and_booked_here(client):
    @create_agent
    async def size(text):
        return len(await embed(text, MockModel(price=Price(1_000, 0))))

    out = await map_agent(size, [f"{n:04}" for n in range(20)], client=client, budget=0.015)
    answered = (out.run_status == "ok").sum()
    assert 0 < answered <= 15
    assert usage_frame(history=True).cost_usd.sum() == pytest.approx(answered * 0.001)


async def test_a_job_with_a_student_asks_workers_for_the_rows_that_it_would_ask_here(client):
    there = await map_agreeing(route, tickets(500), 0.9, model=team_model(), client=client)
    here = await map_agreeing(route, tickets(500), 0.9, model=team_model())
    assert there.run_source.equals(here.run_source) and "student" in set(there.run_source)
    assert there.run_cost_usd.sum() > 1 and here.run_cost_usd.sum() == 0


async def test_a_rejection_on_a_worker_reaches_the_ledger(client):
    @create_agent(model=MockModel(lambda call: "1" if len(call.messages) > 1 else "one"))
    async def count(text: str) -> int:
        equip_instruction(text)
        return await prompt_agent(int)

    out = await map_agent(count, ["a"], client=client)
    for usage in usage_frame(out), usage_frame(history=True):
        assert list(usage.outcome) == ["rejected", "accepted"]
        assert usage.job.str.startswith("map_agent(count)").all()


@pytest.mark.parametrize("step", ["request", "tool"])
async def test_half_done_rows_are_all_checked_before_one_goes_on(client, step):
    job = HalfDone(step)
    await map_agent(job.clerk, texts(6), client=client)
    job.broken.clear()
    job.prices["row 5"] = "99"
    with pytest.raises(ResumeError):
        await map_agent(job.clerk, texts(6), client=client, concurrency=1)
    assert last_run().usage.call_count == 0
    job.prices["row 5"] = "10"
    out = await map_agent(job.clerk, texts(6), client=client)
    assert set(out.value) == {"10"}
    assert last_run().usage.saved_usd == pytest.approx(12 * CENT)
