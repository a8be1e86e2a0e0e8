import asyncio
import os

import pytest

from rejelly_nb import (
    create_agent,
    equip_budget,
    expect_scope,
    last_run,
    map_agent,
    run_with,
    span_frame,
    usage_frame,
)
from rejelly_nb.errors import ApiKeyError, ModelError, NoModelError, UnpricedModelError
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import get_event_bus, load_run
from tests.jobs.agents import CENT, cent_model, echo, shout, texts, use_tool, with_tool
from tests.support.openai_server import Fail, Say, server  # noqa: F401


@pytest.fixture
def progress():
    reports = []
    stop = get_event_bus().subscribe("job:progress", lambda event: reports.append(event.data))
    yield reports
    stop()


@pytest.mark.parametrize("error", [ValueError("bad row"), SystemExit("bad row")])
async def test_one_bad_row_fails_alone(error):
    @create_agent
    async def picky(text):
        answer = await echo(text)
        if text == "row 1":
            raise error
        return answer

    out = await map_agent(picky, texts(3), model=cent_model())
    assert list(out.run_status) == ["ok", "error", "ok"]
    assert out.run_error[1] == f"{type(error).__name__}: bad row"
    assert out.run_cost_usd[1] == CENT


async def test_failed_tool_calls_are_counted_and_each_row_has_its_trace():
    def look_up(text: str):
        return 1 / int(text)

    out = await map_agent(with_tool(look_up), ["0", "2"], model=cent_model(use_tool))
    assert list(out.run_tool_errors) == [1, 0]
    assert "ZeroDivisionError" in load_run(out.run_id[0]).trace.find("tool:call")[0].error
    assert load_run(out.run_id[1]).value == "0.5"


async def test_rows_run_at_once_but_never_more_than_the_concurrency():
    running, peak, full = 0, 0, asyncio.Event()

    async def slow(call):
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        if running == 7:
            full.set()
        await full.wait()
        await asyncio.sleep(0.01)
        running -= 1
        return "done"

    async with asyncio.timeout(30):
        await map_agent(echo, texts(30), model=MockModel(slow), concurrency=7)
    assert peak == 7


async def test_model_overrides_the_agent_but_not_children_that_name_their_own():
    child = echo.fork(id="child", model=MockModel("child", id="own"))

    @create_agent(model=MockModel("unused", id="unused"))
    async def parent(text):
        return f"{await echo(text)} {await child(text)}"

    out = await map_agent(parent, ["a"], model=MockModel("given", id="given"))
    assert out.value[0] == "given child"
    assert out.attrs["models"] == ["mock:given", "mock:own"]


async def test_rows_get_the_settings_of_the_enclosing_run_and_book_on_it_once():
    @create_agent
    async def greet(text):
        return await echo(f"{expect_scope()['word']} {text}")

    async with run_with(model=cent_model(), scope={"word": "hi"}) as run:
        out = await map_agent(greet, ["a", "b"])
    assert list(out.value) == ["HI A", "HI B"]
    assert run.usage.cost_usd == usage_frame(history=True).cost_usd.sum() == 2 * CENT


async def test_a_job_inside_a_row_is_booked_once():
    @create_agent
    async def both(text):
        return len(await map_agent(echo, [text, text]))

    out = await map_agent(both, ["a", "a"], model=cent_model(delay=0.01))
    assert list(out.value) == [2, 2]
    assert len(usage_frame(out)) == len(usage_frame(history=True)) == 4


async def test_a_wrong_key_stops_the_job_early_and_raises(server):  # noqa: F811
    server.default = Fail(401, "Incorrect API key provided.")
    with pytest.raises(ApiKeyError):
        await map_agent(echo, texts(500), model=server.model(), concurrency=4)
    assert len(server.requests) <= 10
    assert last_run().value.run_status.eq("cancelled").sum() >= 490


async def test_a_setup_fault_raises_in_a_small_job_too():
    with pytest.raises(NoModelError):
        await map_agent(echo, ["a"])
    with pytest.raises(UnpricedModelError):
        await map_agent(echo, ["a"], model=MockModel("x", price=None), budget=1)


async def test_a_bug_that_hits_every_row_stops_the_job_and_says_so():
    @create_agent
    async def buggy(text):
        return (await echo(text)).no_such_attribute

    out = await map_agent(buggy, texts(500), model=(model := cent_model()), concurrency=4)
    assert len(model.calls) < 25
    assert "row after row failed with AttributeError" in out.attrs["summary"]


async def test_a_long_stretch_of_bad_rows_does_not_stop_the_job():
    @create_agent
    async def look_up(number):
        return {n: n for n in range(100, 200)}[number]

    out = await map_agent(look_up, range(200), concurrency=1)
    assert list(out.run_status) == ["error"] * 100 + ["ok"] * 100


async def test_an_outage_stops_the_job_and_the_next_run_resumes_it():
    down = ModelError("Bad gateway.", status=502, retries=1, retry_after=0)
    mended = asyncio.Event()
    model = cent_model(
        lambda call: shout(call) if len(model.calls) <= 20 or mended.is_set() else down
    )
    first = await map_agent(echo, texts(200), model=model, concurrency=2)
    assert first.run_status.eq("cancelled").sum() > 150
    mended.set()
    model.calls.clear()
    second = await map_agent(echo, texts(200), model=model)
    assert second.run_status.eq("ok").all()
    assert len(model.calls) == 180


async def test_concurrency_backs_off_on_429s_and_recovers(server):  # noqa: F811
    crowds = []

    def limited(request):
        crowds.append(server.active)
        if len(server.requests) < 150 and server.active > 4:
            return Fail(429, "Slow down.", headers={"retry-after": "0.02"})
        # The last replies are slower, so that requests overlap on a busy machine too.
        return Say("fine", delay=0.02 if len(server.requests) < 400 else 0.3)

    server.default = limited
    out = await map_agent(echo, texts(450), model=server.model(), concurrency=40)
    assert out.run_status.eq("ok").all()
    assert max(crowds[70:150]) <= 8
    assert max(crowds[300:]) > 12


async def test_an_interrupt_leaves_the_rows_so_far_and_no_task():
    stuck = asyncio.Event()

    async def answer(call):
        if call.input == "row 5":
            stuck.set()
            await asyncio.Event().wait()
        return "done"

    tasks = asyncio.all_tasks()
    job = asyncio.create_task(map_agent(echo, texts(9), model=cent_model(answer), concurrency=1))
    await stuck.wait()
    last_run().cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert list(last_run().value.run_status) == ["ok"] * 5 + ["cancelled"] * 4
    assert asyncio.all_tasks() == tasks


async def test_the_cap_holds_under_concurrency_and_raising_it_carries_on():
    model = cent_model(delay=0.005)
    first = await map_agent(echo, texts(300), model=model, budget=1, concurrency=200)
    assert first.run_status.value_counts().to_dict() == {"over_budget": 200, "ok": 100}
    again = await map_agent(echo, texts(300), model=model, budget=1)
    assert (len(model.calls), again.run_status.eq("ok").sum()) == (100, 100)
    assert "$1.00 spent earlier" in again.attrs["summary"]
    more = await map_agent(echo, texts(300), model=model, budget=2.5)
    assert (len(model.calls), more.run_status.eq("ok").sum()) == (250, 250)


async def test_rows_that_are_paid_for_are_returned_wherever_the_cap_stops():
    model = cent_model()
    await map_agent(echo, texts(200)[150:], model=model)
    out = await map_agent(echo, texts(200), model=model, budget=0)
    assert list(out.run_status) == ["over_budget"] * 150 + ["ok"] * 50


async def test_a_cap_around_the_job_stops_it_too():
    async with run_with(budget=0.05):
        out = await map_agent(echo, texts(100), model=cent_model())
    assert out.run_status.value_counts().to_dict() == {"over_budget": 95, "ok": 5}


async def test_a_cap_of_the_rows_own_stops_those_rows_only():
    @create_agent
    async def thrifty(number):
        equip_budget(max_usd=0 if number < 50 else 1)
        return await echo(str(number))

    out = await map_agent(thrifty, range(60), model=cent_model(), budget=5, concurrency=1)
    assert list(out.run_status) == ["over_budget"] * 50 + ["ok"] * 10


async def test_progress_is_reported_as_events_and_on_stderr(progress, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # tqdm cuts the bar to fit
    model = cent_model()
    await map_agent(echo, ["a"], model=model)
    await map_agent(echo, ["a", "b", None], model=model, budget=2)
    assert progress[-1] == {
        "total": 3,
        "done": 3,
        "failed": 1,
        "failed_tools": 0,
        "held_back": False,
        "reused": 1,
        "concurrency": 16,
        "spent_nano_usd": 10**7,
        "unconfirmed_nano_usd": 0,
        "saved_nano_usd": 10**7,
        "cap_nano_usd": 2 * 10**9,
        "seconds_left": None,
        "summary": "2 of 3 rows answered, 1 failed. Rows failed with JobInputError: see run_error. "
        "Spent $0.01 on mock. "
        "Reused 1 model call, saving $0.01.",
        "outcomes": [
            {"name": "Answered", "status": "ok", "rows": 2},
            {"name": "Failed with JobInputError", "status": "error", "rows": 1},
        ],
        "notes": "Spent $0.01 on mock. Reused 1 model call, saving $0.01.",
    }
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "$0.01 of $2.00" in shown
    assert progress[-1]["summary"] in shown


async def test_progress_gives_the_time_left_while_the_job_runs(progress):
    await map_agent(echo, texts(8), model=cent_model(delay=0.08), concurrency=1)
    assert any(0 < report["done"] < 8 and report["seconds_left"] > 0 for report in progress)


async def test_without_reuse_nothing_is_read_or_written_and_traces_still_load():
    model = cent_model()
    outs = [await map_agent(echo, ["a"], model=model, reuse=False) for _ in range(2)]
    assert len(model.calls) == 2
    assert load_run(outs[0].run_id[0]).value == "A"
    assert not os.path.exists(os.environ["REJELLY_HOME"])


async def test_a_job_that_is_loaded_later_leads_to_its_rows():
    out = await map_agent(echo, ["a", None], model=cent_model())
    job_id = last_run().id
    await echo.fork(model=cent_model())("so that the job is no longer in memory")
    job = load_run(job_id)
    assert (job.kind, load_run(out.run_id[0]).kind, last_run().kind) == ("job", "row", "call")
    assert job.rows == {
        "position": [0, 1],
        "run_id": [out.run_id[0], None],
        "status": ["ok", "error"],
        "error_type": [None, "JobInputError"],
        "cost_usd": [CENT, 0],
    }
    assert set(span_frame(job).run_id) == {out.run_id[0]}
    assert job.usage.cost_usd == CENT
