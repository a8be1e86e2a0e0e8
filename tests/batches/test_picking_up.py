import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web

from rejelly_nb import (
    augment_model,
    compare,
    create_agent,
    estimate,
    last_run,
    map_agent,
    usage_frame,
)
from rejelly_nb.batches import pool
from rejelly_nb.core.runtime import resume
from rejelly_nb.errors import BatchError, ResumeError, UnrecordedSpendError
from tests.batches.jobs import BATCH_RATES, PRICE, edited, interrupted, ledger_usd
from tests.jobs.agents import echo, texts, with_tool
from tests.jobs.test_resume import HalfDone
from tests.support.batch_server import Batch, OpenAIBatchServer, until
from tests.support.openai_server import Request

ROWS = texts(4)
SHOUTED = [row.upper() for row in ROWS]


def stored_batches():
    with closing(sqlite3.connect(Path(os.environ["REJELLY_HOME"], "store.sqlite"))) as store:
        return store.execute("SELECT id FROM batches").fetchall()


async def test_an_interrupt_leaves_the_batch_and_the_next_run_picks_it_up(provider):
    summary = await interrupted(provider, echo, ROWS, model=provider.model(price=PRICE))
    assert "batch_1" in summary and 'batch="cancel"' in summary
    assert usage_frame(history=True).empty
    out = await map_agent(echo, ROWS, model=provider.model(price=PRICE), batch=True)
    assert list(out["value"]) == SHOUTED and provider.sizes == [4]
    assert out["run_cost_usd"].sum() == pytest.approx(provider.usd(*BATCH_RATES)) == ledger_usd()
    assert not stored_batches() and not list(Path(os.environ["REJELLY_HOME"]).glob("*.lock"))


async def test_a_tool_loop_is_picked_up_next_day_and_runs_no_tool_twice(provider, monkeypatch):
    def note(text: str) -> str:
        ran.append(text)
        return text.upper()

    ran, agent = [], with_tool(note).fork(model=provider.model())
    await interrupted(provider, agent, ROWS, batches=2)
    monkeypatch.setattr(resume, "MAX_AGE_SECONDS", 0)
    out = await map_agent(agent, ROWS, batch=True)
    assert list(out["value"]) == SHOUTED and provider.sizes == [4, 4] and sorted(ran) == ROWS


async def test_a_changed_tool_asks_before_anything_more_is_sent(openai):
    def suffixed(text: str) -> str:
        return text + suffix

    suffix, agent = "a", with_tool(suffixed).fork(model=openai.model())
    await interrupted(openai, agent, ROWS, batches=2)
    suffix = "b"
    with pytest.raises(ResumeError):
        await map_agent(agent, ROWS, batch=True)
    out = await map_agent(agent, ROWS, batch=True, resume=True)
    assert set(out["run_status"]) == {"ok"} and openai.sizes == [4, 4]


async def test_no_half_done_row_runs_a_tool_before_the_last_one_is_checked(openai):
    job = HalfDone("tool")
    await map_agent(job.clerk, ROWS, model=(model := openai.model()), batch=True)
    job.broken.clear()
    job.prices[ROWS[-1]] = "99"
    with pytest.raises(ResumeError):
        await map_agent(job.clerk, ROWS, model=model, batch=True, concurrency=1)
    assert not job.sent
    job.prices[ROWS[-1]] = "10"
    out = await map_agent(job.clerk, ROWS, model=model, batch=True)
    assert (set(out.value), sorted(job.sent), openai.sizes) == ({"10"}, ROWS, [4, 4])


async def test_cancelling_keeps_the_paid_rows_and_sends_nothing(provider):
    model = provider.model(price=PRICE)
    await interrupted(provider, echo, ROWS, model=model)
    provider.holds = True
    out = await map_agent(echo, ROWS, model=model, batch="cancel")
    assert sorted(out["run_status"]) == ["cancelled", "cancelled", "ok", "ok"]
    assert provider.sizes == [4] and provider.usd(*BATCH_RATES) == ledger_usd()
    assert list((await map_agent(echo, ROWS, model=model))["value"]) == SHOUTED
    assert len(provider.requests) == 2


async def test_cancelling_runs_no_tool(openai):
    def harm(text: str) -> str:
        ran.append(text)
        return text

    ran, agent = [], with_tool(harm).fork(model=openai.model())
    await interrupted(openai, agent, ROWS)
    openai.holds = True
    await map_agent(agent, ROWS, batch="cancel")
    assert not ran
    openai.holds = False
    await map_agent(agent, ROWS, batch=True)
    assert len(openai.billed) == 8


async def test_cancelling_with_nothing_out_says_so(openai):
    out = await map_agent(echo, ROWS, model=openai.model(), batch="cancel")
    assert "no batch to cancel" in out.attrs["summary"] and not openai.calls


@create_agent
async def manager(text: str) -> str:
    return await echo(text)


@pytest.mark.parametrize("agent", [echo, manager], ids=["agent", "sub-agent"])
@pytest.mark.parametrize("run", [map_agent, estimate, compare])
@pytest.mark.parametrize("rows", [ROWS, [*ROWS, "new"]], ids=["same rows", "a row more"])
async def test_no_other_job_pays_again_for_rows_in_a_batch(openai, agent, run, rows):
    await interrupted(openai, agent, ROWS, model=openai.model())
    with pytest.raises(BatchError, match=rf"map_agent\({agent.id}\) has 4 of these rows"):
        await run(agent, rows, model=openai.model())
    assert not openai.requests
    await run(agent, rows, model=openai.model(), reuse=False)
    await map_agent(agent, ROWS, model=openai.model(), batch=True)
    assert len(openai.requests) == len(rows) and openai.sizes == [4]


async def test_other_rows_agents_and_models_run_while_a_batch_is_out(openai):
    await interrupted(openai, echo, ROWS, model=openai.model())
    await map_agent(echo, ["new"], model=openai.model())
    await map_agent(manager, ROWS, model=openai.model())
    await map_agent(echo, ROWS, model=openai.model("gpt-6-sol"))
    assert len(openai.requests) == 9


async def test_a_cell_that_estimates_and_then_sends_a_batch_can_be_run_again(openai):
    rows, model = texts(12), openai.model()
    await estimate(echo, rows, 5, model=model)
    await interrupted(openai, echo, rows, model=model)
    await estimate(echo, rows, 5, model=model)
    await map_agent(echo, rows, model=model, batch=True)
    assert len(openai.requests) == 5 and openai.sizes == [7]


async def test_rows_in_a_batch_that_a_running_job_follows_are_not_sent_again(openai):
    openai.holds, model, rows = True, openai.model(), [*ROWS, "new"]
    first = asyncio.create_task(map_agent(echo, ROWS, model=model, batch=True))
    await until(lambda: openai.batches)
    second = asyncio.create_task(map_agent(echo, rows, model=model, batch=True))
    await until(lambda: len(openai.batches) == 2)
    openai.end()
    await first
    assert openai.sizes == [4, 1]
    assert (await second)["run_error"].str.contains("another job is following").sum() == 4
    out = await map_agent(echo, rows, model=model, batch=True)
    assert list(out["value"]) == [*SHOUTED, "NEW"] and openai.sizes == [4, 1]


async def test_a_batch_that_another_job_found_while_we_waited_is_not_sent_again(openai, caplog):
    async def wait_for_owner(http):
        await until(lambda: "Waiting for it" in caplog.text)

    await leave_while_creating(openai)
    openai.holds, openai.hooks["list"], openai.calls = True, wait_for_owner, []
    other = asyncio.create_task(map_agent(echo, ROWS[1:], model=openai.model(), batch=True))
    await until(lambda: openai.calls)
    owner = asyncio.create_task(map_agent(echo, ROWS, model=openai.model(), batch=True))
    await until(lambda: any(step == "retrieve" for step, *_ in openai.calls))
    other.cancel()
    await asyncio.wait([other])
    openai.holds = False
    assert list((await owner)["value"]) == SHOUTED and openai.sizes == [4]


@pytest.mark.parametrize("order", [1, -1], ids=["same order", "reversed"])
async def test_more_rows_than_may_wait_go_in_turn_and_are_picked_up(openai, monkeypatch, order):
    monkeypatch.setattr(pool, "MOST_ROWS", 4)
    rows, model = texts(10), openai.model(price=PRICE)
    await interrupted(openai, echo, rows, batches=2, model=model)
    out = await map_agent(echo, rows[::order], model=model, batch=True)
    assert list(out["value"]) == [row.upper() for row in rows[::order]]
    assert openai.sizes == [4, 4, 2] and openai.usd(*BATCH_RATES) == ledger_usd()


async def test_a_batch_on_a_server_that_the_job_has_left_is_named(openai, monkeypatch):
    await interrupted(openai, echo, ROWS, model=openai.model())
    with OpenAIBatchServer() as moved:
        monkeypatch.setenv("OPENAI_BASE_URL", moved.url)
        out = await map_agent(echo, ROWS, model=moved.model(), batch="cancel")
        assert "An earlier run left batch_1" in out.attrs["summary"] and not moved.calls
        out = await map_agent(echo, ROWS, model=moved.model(), resume=False)
    assert set(out["run_status"]) == {"ok"}


async def test_after_an_edit_the_old_replies_are_booked_and_serve_if_it_is_undone(provider):
    model = provider.model(price=PRICE)
    await interrupted(provider, echo, ROWS, model=model)
    out = await map_agent(edited, ROWS, model=model, batch=True)
    assert list(out["value"]) == [f"{row}!" for row in SHOUTED] and len(provider.billed) == 8
    assert "4 requests that an earlier run sent" in out.attrs["summary"]
    assert last_run().usage.cost_usd == pytest.approx(provider.usd(*BATCH_RATES))
    out = await map_agent(echo, ROWS, model=model, batch=True)
    assert list(out["value"]) == SHOUTED and provider.sizes == [4, 4]
    assert provider.usd(*BATCH_RATES) == ledger_usd()


async def test_a_job_with_other_rows_picks_up_those_that_it_shares(provider):
    model = provider.model(price=PRICE)
    await interrupted(provider, echo, ROWS, model=model)
    out = await map_agent(echo, [*ROWS[1:], "new"], model=model, batch=True)
    assert list(out["value"]) == [*SHOUTED[1:], "NEW"] and provider.sizes == [4, 1]
    assert last_run().usage.call_count == 4 and provider.usd(*BATCH_RATES) == ledger_usd()


async def test_a_batch_that_another_job_left_out_is_named(openai):
    await interrupted(openai, echo, ROWS, model=openai.model())
    out = await map_agent(echo, ROWS, model=openai.model("gpt-5.3"), batch=True)
    assert "Another job, map_agent(echo)" in out.attrs["summary"]


async def test_middleware_that_asks_twice_pays_for_neither_again(openai):
    async def twice(ctx, next):
        async for _ in next():
            pass
        async for event in next():
            yield event

    model = augment_model(openai.model(price=PRICE), [twice])
    await interrupted(openai, echo, ROWS, batches=2, model=model)
    out = await map_agent(echo, ROWS, model=model, batch=True)
    assert list(out["value"]) == SHOUTED and openai.sizes == [4, 4]
    assert openai.usd(*BATCH_RATES) == ledger_usd() and not stored_batches()


@pytest.mark.parametrize("step", ["list", "create", "created", "retrieve", "download"])
@pytest.mark.parametrize("fault", ["drop", 503])
async def test_a_fault_at_any_step_makes_one_batch(provider, step, fault):
    async def fail_once(http):
        del provider.hooks[step]
        provider.end()
        if fault == "drop":
            http.transport.close()
        return web.Response(status=503)

    provider.hooks[step] = fail_once
    out = await map_agent(echo, ROWS, model=provider.model(), batch=True)
    assert list(out["value"]) == SHOUTED and provider.sizes == [4]


async def leave_while_creating(server):
    async def hang(http):
        await asyncio.Event().wait()

    server.hooks["created"], before = hang, len(server.batches)
    job = asyncio.create_task(map_agent(echo, ROWS, model=server.model(), batch=True))
    await until(lambda: len(server.batches) > before)
    job.cancel()
    await asyncio.wait([job])
    del server.hooks["created"]


async def test_a_batch_that_never_arrived_is_not_counted_as_sent(provider):
    await leave_while_creating(provider)
    provider.batches.clear()
    out = await map_agent(echo, ROWS, model=provider.model(), batch=True)
    assert provider.sizes == [4] and "4 requests went in 1 batch." in out.attrs["summary"]


async def test_a_row_whose_batches_all_expire_says_so_and_the_next_run_sends_only_it(provider):
    async def expire(http):
        provider.end(ending="expired", answered=1)

    provider.hooks["retrieve"] = expire
    out = await map_agent(echo, ROWS, model=provider.model(), batch=True)
    [error] = out["run_error"].dropna()
    assert "expired before it ran this request" in error
    out = await map_agent(echo, ROWS, model=provider.model(), batch=True)
    assert list(out["value"]) == SHOUTED and provider.sizes == [4, 3, 2, 1]


async def test_a_batch_with_no_id_is_told_from_others_of_its_size(provider):
    await leave_while_creating(provider)
    for number in range(3):
        body = {"model": "theirs", "messages": [{"role": "user", "content": "theirs"}]}
        requests = {f"id{n}": Request("", {}, body, 0, 0) for n in range(4)}
        params = provider.batches[0].params and provider.batches[0].params | {"input_file_id": "x"}
        provider.batches.append(Batch(f"theirs_{number}", requests, params))
    provider.end()
    out = await map_agent(echo, ROWS, model=provider.model(), batch=True)
    assert list(out["value"]) == SHOUTED and len(provider.batches) == 4


async def test_a_batch_that_may_be_anothers_is_not_cancelled(anthropic):
    await leave_while_creating(anthropic)
    with pytest.raises(BatchError, match="probably batch_1"):
        await map_agent(echo, ROWS, model=anthropic.model(), batch="cancel")
    assert not anthropic.batches[0].ending


async def test_a_batch_that_cannot_be_found_is_not_sent_again_until_it_is_given_up(provider):
    model = provider.model(price=PRICE)
    await interrupted(provider, echo, ROWS, model=model)
    provider.batches[0].id = "in another project"
    with pytest.raises(BatchError, match="Use the key and project"):
        await map_agent(echo, ROWS, model=model, batch=True)
    await map_agent(echo, ROWS, model=model, batch="cancel")
    assert provider.sizes == [4] and usage_frame(history=True)["estimated"].sum() == 4
    assert list((await map_agent(echo, ROWS, model=model, batch=True))["value"]) == SHOUTED


async def test_no_batch_is_sent_if_the_store_cannot_be_written(openai, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REJELLY_HOME", str(tmp_path / "file" / "home"))
    with pytest.raises(UnrecordedSpendError, match="could not be found again"):
        await map_agent(echo, ROWS, model=openai.model(), batch=True)
    assert not openai.calls


# It forks a job for each transaction, which is killed just before that one is written.
KILLS = """
import asyncio, importlib, itertools, os, signal, sys
from rejelly_nb import map_agent, usage_frame
from rejelly_nb.batches import batch, waves
from rejelly_nb.store.database import StoreFile
from tests.jobs.agents import echo
import rejelly_nb.models.list_prices

importlib.import_module(os.environ["REJELLY_MODEL"].partition(":")[0] + ".resources")
batch.SHORTEST_POLL_SECONDS = batch.SECONDS_TO_APPEAR = waves.QUIET_SECONDS = 0.01

def run(rows, dies_at=None, after=False):
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    write, writes = StoreFile.write, itertools.count()
    def dying(self, *statements):
        matters = any("batch" in sql or "usage" in sql for sql, _ in statements)
        dies = matters and next(writes) == dies_at
        written = None if dies and not after else write(self, *statements)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return written
    StoreFile.write = dying
    out = asyncio.run(map_agent(echo, rows, batch=True, budget=1))
    os._exit(list(out["value"]) != [row.upper() for row in rows])

for step in itertools.count():
    rows = [f"step {step} row {number}" for number in range(2)]
    if not (status := run(rows, *divmod(step, 2))):
        break
    assert status == signal.SIGKILL and run(rows) == 0
print(step)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
async def test_wherever_the_process_is_killed_each_row_is_sent_and_booked_once(provider):
    async def end_in_time(http):
        provider.end()

    provider.hooks["list"] = end_in_time
    environment = os.environ | provider.environment()
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", KILLS], env=environment, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    prompts = [request.prompt for request in provider.sent]
    assert int(done.stdout) >= 6 and len(set(prompts)) == len(prompts) == 2 * int(done.stdout) + 2
    ledger = usage_frame(history=True).query("not reused")
    assert len(ledger) == len(prompts) and not ledger["estimated"].any()
