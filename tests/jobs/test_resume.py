import asyncio
import sqlite3
import time
import uuid
from contextlib import closing
from functools import partial

import pytest

from rejelly_nb import (
    augment_model,
    call_tool,
    compare,
    create_agent,
    equip_instruction,
    equip_memory,
    equip_resource,
    equip_tool,
    estimate,
    expect_resource,
    expect_scope,
    map_agent,
    prompt_agent,
    record_tool_usage,
    run_with,
    tool,
)
from rejelly_nb.errors import ResumeError
from rejelly_nb.middleware import timeout
from rejelly_nb.models import with_limit
from tests.jobs.agents import cent_model, echo, texts, use_tool, with_tool

ROWS = texts(40)


class Office:
    """A job that sends an email for each row. The rows in `broken` fail before theirs."""

    def __init__(self, **options):
        self.sent, self.broken, self.prices = sent, broken, prices = [], {"row 7"}, {"tea": 10}
        self.model = cent_model(use_tool)

        def send(text: str):
            sent.append(text)
            return f"{prices['tea']}" if len(sent) else ""

        @create_agent(model=self.model)
        async def clerk(text: str) -> str:
            if text in broken:
                raise ValueError("broken")
            equip_tool(self.send)
            equip_instruction(text)
            return await prompt_agent()

        self.send, self.clerk = tool(send, **options), clerk

    async def begin(self):
        out = await map_agent(self.clerk, ROWS)
        self.broken.clear()
        return out

    @property
    def work(self):
        return len(self.sent), len(self.model.calls)


@pytest.fixture
def two_days_pass(monkeypatch):
    later = time.time() + 2 * 24 * 3600
    return lambda: monkeypatch.setattr("rejelly_nb.core.runtime.resume.time", lambda: later)


async def test_a_job_with_a_failed_row_does_only_that_row_and_is_then_finished():
    office = Office()
    assert "retry the rows that failed" in (await office.begin()).attrs["summary"]
    assert (await map_agent(office.clerk, ROWS)).run_status.eq("ok").all()
    assert office.work == (40, 80)
    await map_agent(office.clerk, ROWS)
    assert office.work == (80, 80)


async def test_a_row_that_can_never_run_keeps_no_job_open():
    office = Office()
    for _ in range(2):
        await map_agent(office.clerk, ["a", None])
    assert office.sent == ["a", "a"]


@pytest.mark.parametrize(("change", "emails"), [(None, 40), ("data", 70), ("age", 70)])
async def test_a_pilots_tool_results_serve_only_while_they_hold(change, emails, two_days_pass):
    office = Office()
    office.broken.clear()
    await estimate(office.clerk, ROWS)
    if change == "data":
        office.prices["tea"] = 99
    elif change == "age":
        two_days_pass()
    out = await map_agent(office.clerk, ROWS)
    assert set(out.value) == {"99" if change == "data" else "10"}
    assert len(office.sent) == emails


@pytest.mark.parametrize("way", ["closure", "scope", "resource"])
async def test_a_pilot_for_another_customer_is_not_served(way):
    runs = []

    @create_agent(model=cent_model(use_tool))
    async def clerk(text: str) -> str:
        customer = expect_scope()["customer"]

        def closure(text: str):
            runs.append(text)
            return customer

        def scope(text: str):
            runs.append(text)
            return expect_scope()["customer"]

        def resource(text: str):
            runs.append(text)
            return expect_resource("account")["name"]

        equip_tool(locals()[way])
        equip_instruction(text)
        return await prompt_agent()

    def serving(name):
        scope = {"customer": "" if way == "resource" else name}
        return run_with(scope=scope, providers={"account": {"name": name}})

    for _ in range(2):
        async with serving("Acme"):
            await estimate(clerk, ROWS)
    assert len(runs) == 30
    async with serving("Bolt"):
        assert set((await map_agent(clerk, ROWS)).value) == {"Bolt"}


@pytest.mark.parametrize("start", [map_agent, estimate])
@pytest.mark.parametrize("cause", ["changed since, in prices", "in its code", "over a day old"])
async def test_a_begun_job_whose_tools_may_be_stale_stops_before_spending(
    start, cause, two_days_pass
):
    def send(text: str):
        return "edited"

    office = Office()
    await office.begin()
    if "prices" in cause:
        office.prices["tea"] = 99
    elif "code" in cause:
        office.send = send
    else:
        two_days_pass()
    with pytest.raises(ResumeError, match=f"{cause}.*resume=True.*resume=False"):
        await start(office.clerk, ROWS[7:] + ROWS[:7])
    assert office.work == (39, 78)
    out = await map_agent(office.clerk, ROWS, resume=True)
    assert set(out.value.drop(7)) == {"10"}
    assert len(office.model.calls) == 80


async def test_resume_false_runs_every_tool_again():
    office = Office()
    await office.begin()
    office.prices["tea"] = 99
    assert set((await map_agent(office.clerk, ROWS, resume=False)).value) == {"99"}


async def test_pilot_results_that_a_job_has_used_are_part_of_it():
    office = Office()
    await estimate(office.clerk, ROWS, sample=40)
    await office.begin()
    office.prices["tea"] = 99
    with pytest.raises(ResumeError):
        await map_agent(office.clerk, ROWS)


async def test_resume_true_gives_a_failed_row_the_mended_tool():
    stock = {"a": "1", "b": "none"}

    def look(text: str):
        return stock[text]

    clerk = with_tool(look)

    @create_agent(model=cent_model(use_tool))
    async def count(text: str) -> int:
        return int(await clerk(text))

    await map_agent(count, [*stock])
    stock.update(a="5", b="2")
    assert list((await map_agent(count, [*stock], resume=True)).value) == [1, 2]


async def test_compare_asks_too():
    office = Office()
    await compare(office.clerk, ROWS)
    office.prices["tea"] = 99
    with pytest.raises(ResumeError):
        await compare(office.clerk, ROWS)
    await compare(office.clerk, ROWS, resume=True)
    assert len(office.sent) == 39


@pytest.mark.parametrize(("reuse", "emails"), [(True, 40), (False, 79)])
async def test_a_tool_with_its_own_reuse_raises_no_question(reuse, emails, two_days_pass):
    office = Office(reuse=reuse)
    await office.begin()
    office.prices["tea"] = 99
    two_days_pass()
    await map_agent(office.clerk, ROWS)
    assert len(office.sent) == emails


@pytest.mark.parametrize("way", ["partial", "method", "number", "call_tool"])
async def test_what_a_tool_changes_itself_is_no_change(way):
    log, count, broken, limits = [], 0, {"row 7", "row 8"}, iter([5, 6, 7])

    def note(log, text: str):
        log.append(text)
        return len(log)

    def number(text: str):
        nonlocal count
        count += 1
        return count

    class Outbox:
        def __init__(self):
            self.log = log

        def send(self, text: str):
            return note(self.log, text)

    outbox = Outbox()

    @create_agent(model=cent_model(use_tool))
    async def clerk(text: str) -> str:
        assert text not in broken
        if way == "call_tool":
            return str(await call_tool(outbox.send, text=text))
        tools = {"partial": partial(note, log), "method": outbox.send, "number": number}
        equip_tool(tools[way], middleware=[timeout(seconds)])
        equip_instruction(text)
        return await prompt_agent()

    for seconds in limits:  # noqa: B007
        out = await map_agent(clerk, ROWS, concurrency=1)
        broken.discard(min(broken, default=None))
    assert out.run_status.eq("ok").all()
    assert len(log) + count == 40


async def test_a_pilots_row_whose_tool_fills_a_variable_of_its_agent_has_the_right_answer():
    @create_agent(model=cent_model(use_tool))
    async def collect(text: str):
        found = []

        def note(text: str):
            found.append(text)

        equip_tool(note)
        equip_instruction(text)
        await prompt_agent()
        return "".join(found)

    await estimate(collect, ROWS)
    assert list((await map_agent(collect, ROWS)).value) == ROWS


async def test_an_open_job_of_an_older_version_asks_and_then_repeats_nothing(tmp_path):
    office = Office()
    await office.begin()
    with closing(sqlite3.connect(tmp_path / ".rejelly/store.sqlite")) as store, store:
        notes = "'$.sees', '$.time', '$.call', '$.tool', '$.pilot'"
        store.execute(f"UPDATE replies SET entry = json_remove(entry, {notes})")
    with pytest.raises(ResumeError, match="an older version"):
        await map_agent(office.clerk, ROWS)
    await map_agent(office.clerk, ROWS, resume=True)
    assert office.work == (40, 80)


async def test_the_cap_of_a_job_with_failed_rows_counts_its_earlier_runs_until_it_starts_over():
    office = Office()
    await office.begin()
    office.broken.add("row 7")
    going_on = await map_agent(office.clerk, ROWS, budget=5)
    assert "also counts $0.78" in going_on.attrs["summary"]
    afresh = await map_agent(office.clerk, ROWS, budget=5, resume=False)
    assert "also counts" not in afresh.attrs["summary"]


async def test_resume_is_a_bool():
    with pytest.raises(TypeError, match="resume must be True, False or None, not 'no'"):
        await map_agent(Office().clerk, ROWS, resume="no")


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("way", ["usage", "agent", "memory", "error"])
async def test_a_finished_row_repeats_no_tool_and_keeps_its_answer(way, direct):
    sent, broken, model = [], {"row 7"}, cent_model(use_tool)
    writer = create_agent(model=cent_model())(echo.handler)

    @create_agent(model=model)
    async def clerk(text: str) -> str:
        assert text not in broken
        _, set_notes = equip_memory("notes", "")

        async def send(text: str):
            sent.append(text)
            if way == "usage":
                record_tool_usage("email", costs={"micro_usd": 5_000})
            elif way == "memory":
                set_notes(lambda notes: notes + text)
            elif way == "error":
                raise ValueError(f"{text} bounced")
            return await writer(text) if way == "agent" else "sent"

        equip_tool(send)
        equip_instruction(text)
        try:
            answer = await (call_tool(send, text=text) if direct else prompt_agent())
        except ValueError as error:
            answer = repr(error)
        return answer + equip_memory("notes", "")[0]

    first = (await map_agent(clerk, ROWS)).drop(7)
    broken.clear()
    again = (await map_agent(clerk, ROWS)).drop(7)
    assert sorted(sent) == sorted(ROWS)
    same = ["value", "run_status", "run_tool_errors", "run_tokens"]
    assert again[same].equals(first[same])
    assert again.run_cost_usd.sum() == 0
    assert again.run_saved_usd.sum() == pytest.approx(first.run_cost_usd.sum())


async def test_memory_that_concurrent_tools_wrote_is_put_back_as_it_ended():
    @create_agent(model=cent_model())
    async def clerk(text: str) -> str:
        assert text != "broken"
        _, set_notes = equip_memory("notes", "")

        async def note(word: str, delay: float):
            await asyncio.sleep(delay)
            set_notes(lambda notes: notes + word)

        await asyncio.gather(
            call_tool(note, word="a", delay=0.02), call_tool(note, word="b", delay=0)
        )
        return equip_memory("notes", "")[0]

    for _ in range(2):
        assert (await map_agent(clerk, ["fine", "broken"])).value[0] == "ba"


async def test_a_failed_row_tries_the_tool_that_raised_again():
    outage = iter([True, False])

    def look(text: str):
        if next(outage):
            raise OSError("down")
        return "1"

    clerk = with_tool(look)

    @create_agent(model=cent_model(use_tool))
    async def count(text: str) -> int:
        return int(await clerk(text))

    assert (await map_agent(count, ["a"])).run_status[0] == "error"
    assert (await map_agent(count, ["a"])).value[0] == 1


@pytest.mark.parametrize("way", ["resource", "partial", "method", "helper", "outer"])
async def test_a_tool_that_fills_an_object_of_its_agent_leaves_the_answer_right(way):
    class Basket:
        def __init__(self, found):
            self.found = found

        def add(self, text: str):
            note(self.found, text)

    def note(found, text: str):
        found.append(text)

    def resource(text: str):
        expect_resource("found").append(text)

    @create_agent(model=cent_model(use_tool))
    async def collect(text: str):
        assert text != "broken"
        found = []
        if way == "resource":
            await equip_resource("found", create=lambda: found, expose=True)

        def keep(text: str):
            found.append(text)

        def helper(text: str):
            keep(text)

        tools = {"partial": partial(note, found), "method": Basket(found).add, "helper": helper}
        if way == "outer":
            await with_tool(keep)(text)
        else:
            equip_tool(tools.get(way, resource))
            equip_instruction(text)
            await prompt_agent()
        return "".join(found)

    for _ in range(2):
        assert (await map_agent(collect, ["a", "broken"])).value[0] == "a"


async def test_a_change_that_only_one_finished_row_sees_stops_the_job_before_any_spends():
    prices, broken, model = dict.fromkeys(ROWS, "10"), {"row 0"}, cent_model(use_tool)

    @create_agent(model=model)
    async def clerk(text: str) -> str:
        price = prices[text]

        def look(text: str):
            return price

        answer = await with_tool(look)(text)
        assert text not in broken
        return await with_tool(look)(f"{answer} again")

    await map_agent(clerk, ROWS)
    paid = len(model.calls)
    broken.clear()
    prices["row 39"] = "99"
    with pytest.raises(ResumeError):
        await map_agent(clerk, ROWS)
    assert len(model.calls) == paid


@pytest.mark.parametrize("option", ["model", "default_model"])
@pytest.mark.parametrize("in_a_dict", [False, True])
async def test_another_model_for_an_agent_that_a_tool_calls_is_a_change(option, in_a_dict):
    def made(id):
        agent = create_agent(echo.handler, **{option: cent_model(id=id)})
        return {"en": [agent]} if in_a_dict else agent

    writer = made("small")

    async def draft(text: str):
        return await (writer["en"][0] if in_a_dict else writer)(text)

    office = Office()
    office.send = draft
    await office.begin()
    writer = made("large")
    with pytest.raises(ResumeError, match="in the model of echo"):
        await map_agent(office.clerk, ROWS)


class HalfDone:
    """Each row looks a price up and then takes a next step, before which it fails at first."""

    def __init__(self, step):
        self.prices, self.sent = prices, sent = dict.fromkeys(ROWS, "10"), []
        self.broken, self.model = broken, model = [True], cent_model(use_tool)

        def send(text: str):
            sent.append(text)

        @create_agent
        async def sender(text: str):
            await call_tool(send, text=text)

        @create_agent(model=model)
        async def clerk(text: str) -> str:
            price = prices[text]

            def look(text: str):
                return price

            await with_tool(look)(text)
            if broken:
                raise OSError("down")
            if step == "request":
                await with_tool(send)(text)
            else:
                await (sender(text) if step == "tool" else map_agent(sender, [text]))
            return price

        self.clerk = clerk


@pytest.mark.parametrize("step", ["request", "tool", "job"])
async def test_no_half_done_row_goes_on_before_the_last_one_is_checked(step):
    job = HalfDone(step)
    await map_agent(job.clerk, ROWS)
    job.broken.clear()
    job.prices["row 39"] = "99"
    with pytest.raises(ResumeError):
        await map_agent(job.clerk, ROWS, concurrency=2)
    assert (len(job.model.calls), job.sent) == (80, [])

    job.prices["row 39"] = "10"
    async with run_with() as run:
        out = await map_agent(job.clerk, ROWS)
    assert (set(out.value), sorted(job.sent)) == ({"10"}, sorted(ROWS))
    assert run.usage.saved_usd == pytest.approx(0.80) == out.run_saved_usd.sum()


async def test_a_tools_error_is_stored_before_its_row_ends():
    sent, stuck = [], asyncio.Event()

    def send(text: str):
        sent.append(text)
        raise OSError("sent, but not filed")

    @create_agent(model=cent_model(use_tool))
    async def clerk(text: str) -> str:
        answer = await with_tool(send)(text)
        if not stuck.is_set():
            stuck.set()
            await asyncio.Future()
        return answer

    job = asyncio.create_task(map_agent(clerk, ["a"]))
    await stuck.wait()
    job.cancel()
    await asyncio.wait([job])
    assert "not filed" in (await map_agent(clerk, ["a"])).value[0]
    assert sent == ["a"]


@pytest.mark.parametrize(("resume", "emails"), [(True, 40), (False, 79)])
async def test_mending_the_row_that_failed_asks_before_it_repeats_the_others(resume, emails):
    office = Office()
    await office.begin()
    mended = [row.replace("row 7", "row seven") for row in ROWS]
    with pytest.raises(ResumeError, match=r"already run for 39 of these rows"):
        await map_agent(office.clerk, mended)
    assert (await map_agent(office.clerk, mended, resume=resume)).run_status.eq("ok").all()
    assert len(office.sent) == emails
    await map_agent(office.clerk, mended)  # it is finished, and the question is settled
    assert len(office.sent) == emails + 40


async def test_a_job_that_shares_few_rows_with_an_open_one_is_another_job():
    office = Office()
    await office.begin()
    assert (await map_agent(office.clerk, ROWS[5:10])).run_status.eq("ok").all()


async def test_editing_a_row_asks_even_if_no_row_got_past_its_tools():
    job = HalfDone("tool")
    await map_agent(job.clerk, ROWS[:5])
    with pytest.raises(ResumeError, match="5 of these rows"):
        await map_agent(job.clerk, ROWS[:6])


async def test_a_table_that_gains_and_loses_rows_each_day_never_repeats_an_email():
    office = Office()
    for day in range(6):
        await map_agent(office.clerk, ["row 7", *ROWS[10 + 2 * day : 16 + 2 * day]], resume=True)
    assert sorted(office.sent) == ROWS[10:26]


async def test_a_job_with_no_tools_is_edited_without_a_question():
    model = cent_model()
    out = await map_agent(echo, ["a", "b", "c"], model=model, budget=0.025, concurrency=1)
    assert list(out.run_status) == ["ok", "ok", "over_budget"]
    assert (await map_agent(echo, ["a", "b", "d"], model=model)).run_status.eq("ok").all()
    assert len(model.calls) == 3


async def test_the_jobs_that_an_agent_starts_are_not_taken_for_edits_of_each_other():
    office = Office()

    @create_agent
    async def manager(rows: int) -> int:
        return int((await map_agent(office.clerk, ROWS[:rows])).run_status.eq("ok").sum())

    assert list((await map_agent(manager, [9, 10], concurrency=1)).value) == [8, 9]


async def test_checking_half_done_rows_uses_none_of_their_models_rate_limit():
    job = HalfDone("request")
    limit = with_limit(rpm=16, wait=False, name=uuid.uuid4().hex)
    model = augment_model(job.model, [limit])
    await map_agent(job.clerk, ROWS[:4], model=model)
    job.broken.clear()
    assert (await map_agent(job.clerk, ROWS[:4], model=model)).run_status.eq("ok").all()


async def test_a_half_done_row_whose_next_tool_is_in_a_task_of_its_own_goes_on():
    broken, sent = [True], []

    def send(text: str):
        sent.append(text)

    @create_agent
    async def clerk(text: str):
        await call_tool(send, text=f"{text} begun")
        if broken:
            raise OSError("down")
        async with asyncio.TaskGroup() as group:  # it ignores a task that is cancelled
            group.create_task(call_tool(send, text=f"{text} ended"))
        sent.append(f"{text} filed")

    await map_agent(clerk, ["a", "b"])
    broken.clear()
    await map_agent(clerk, ["a", "b"], concurrency=1)
    assert sent[2:] == ["a ended", "a filed", "b ended", "b filed"]


@pytest.mark.parametrize("step", ["request", "tool"])
async def test_a_half_done_row_cleans_up_in_peace_when_its_check_ends(step):
    job, opened = HalfDone(step), []

    @create_agent
    async def tidy(text: str):
        opened.append(text)
        try:
            await job.clerk(text)
        finally:
            await asyncio.sleep(0.001)
            opened.remove(text)

    await map_agent(tidy, ROWS[:3])
    job.broken.clear()
    assert (await map_agent(tidy, ROWS[:3])).run_status.eq("ok").all()
    assert not opened
