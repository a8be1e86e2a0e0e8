import math
from dataclasses import dataclass
from datetime import date

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

from rejelly_nb import (
    call_tool,
    create_agent,
    equip_instruction,
    equip_resource,
    equip_tool,
    estimate,
    expect_resource,
    last_run,
    map_agent,
    prompt_agent,
    tool,
)
from rejelly_nb.errors import ResumeError
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from tests.jobs.agents import cent_model, texts, use_tool

ROWS = texts(40)


class Receipt(BaseModel):
    to: str
    day: date = date(2027, 1, 4)


@dataclass
class Slip:
    to: str


class Opaque:
    def __init__(self, to):
        self.to = to


class Office:
    """Each row sends an email, with a tool whose result can't stand in for it."""

    def __init__(self, way="local", answer=str):
        self.sent, self.outage = sent, outage = [], iter([True])
        self.greeting = greeting = [""]

        @create_agent(model=cent_model(use_tool))
        async def clerk(text: str):
            if text == "row 7" and next(outage, False):
                raise OSError("down")
            log = []
            await equip_resource("log", create=lambda: log, expose=True)

            def local(text: str):
                sent.append(text)
                log.append(text)

            def resource(text: str):
                sent.append(text)
                expect_resource("log").append(text)

            async def fresh(text: str):
                sent.append(text)
                await call_tool(tool(lambda: 1, name="clock", reuse=False))

            def direct(text: str):
                sent.append(text)
                return Opaque(text)

            if way == "direct":
                await call_tool(direct, text=text)
            else:
                equip_tool({"local": local, "resource": resource, "fresh": fresh}[way])
                equip_instruction(text)
                await prompt_agent()
            return answer(greeting[0] + "".join(log or text))

        self.clerk = clerk


@pytest.mark.parametrize("way", ["local", "resource", "fresh", "direct"])
async def test_a_finished_row_is_not_run_again_if_that_would_repeat_a_tool(way):
    office = Office(way)
    first = await map_agent(office.clerk, ROWS)
    again = await map_agent(office.clerk, ROWS)
    assert sorted(office.sent) == sorted(ROWS)
    assert list(again.value) == ROWS
    assert again.drop(7).run_cost_usd.sum() == 0
    assert again.run_saved_usd.sum() == pytest.approx(first.run_cost_usd.sum())
    await map_agent(office.clerk, ROWS)
    assert len(office.sent) == 80


@pytest.mark.parametrize("answer", [lambda to: Receipt(to=to), Slip, lambda to: {"to": to}])
async def test_a_kept_answer_has_its_type(answer):
    office = Office(answer=answer)
    first = await map_agent(office.clerk, ROWS)
    again = await map_agent(office.clerk, ROWS)
    assert len(office.sent) == 40
    assert list(again.to) == ROWS
    answers = [name for name in first if not name.startswith("run_")]
    assert again.drop(7)[answers].equals(first.drop(7)[answers])


@pytest.mark.parametrize(("resume", "emails", "first"), [(True, 40, ""), (False, 79, "Dear ")])
async def test_a_change_to_the_agent_is_asked_about(resume, emails, first):
    office = Office()
    await map_agent(office.clerk, ROWS)
    office.greeting[0] = "Dear "
    with pytest.raises(ResumeError, match="its agent clerk has changed since, in greeting"):
        await map_agent(office.clerk, ROWS)
    assert "failed" not in last_run().value.attrs["summary"]
    out = await map_agent(office.clerk, ROWS, resume=resume)
    assert (len(office.sent), out.value[0], out.value[7]) == (emails, f"{first}row 0", "Dear row 7")


async def test_an_answer_that_cant_be_stored_stops_the_job_before_a_tool_repeats():
    office = Office(answer=Opaque)
    await map_agent(office.clerk, ROWS)
    with pytest.raises(ResumeError, match="would run its tool local again"):
        await map_agent(office.clerk, ROWS)
    assert len(office.sent) == 39
    out = await map_agent(office.clerk, ROWS, resume=True)
    assert [answer.to for answer in out.value] == ROWS


@pytest.mark.parametrize(("greeting", "emails"), [("", 40), ("Dear ", 70)])
async def test_a_pilots_answers_serve_while_the_agent_is_the_same(greeting, emails):
    office = Office()
    next(office.outage)
    await estimate(office.clerk, ROWS)
    office.greeting[0] = greeting
    out = await map_agent(office.clerk, ROWS)
    assert list(out.value) == [greeting + row for row in ROWS]
    assert len(office.sent) == emails


async def test_estimating_again_repeats_no_tool():
    office = Office()
    next(office.outage)
    first, again = [await estimate(office.clerk, ROWS) for _ in range(2)]
    assert len(office.sent) == 30
    assert (again.cost_usd, again.tokens) == pytest.approx((first.cost_usd, first.tokens))


async def test_keeping_an_answer_does_not_use_up_an_iterator_in_it():
    out = await map_agent(Office(answer=lambda to: {"to": iter([to])}).clerk, ROWS[:1])
    assert "row 0" in out.to[0]


def vault():
    return {"password": "Vt4nB8c1Rr6Yy"}


def signing_clerk(sent):
    @create_agent
    async def clerk(text: str, password: str):
        def send(text: str):
            sent.append(text)
            return Opaque(text)

        assert text != "row 1"
        await call_tool(send, text=text)
        if text == "fetches":
            password = (await call_tool(vault))["password"]
        return f"{text} {password}"

    return clerk


async def forget_passwords():
    """A process remembers only the latest passwords, and a new one knows none."""

    @create_agent
    async def log_in(password: str):
        pass

    await map_agent(log_in, [f"Other{number}Kq7Zx2Lm" for number in range(70)])


async def test_an_answer_that_quotes_the_password_of_its_row_is_kept():
    clerk = signing_clerk(sent := [])
    rows = pd.DataFrame({"text": texts(2), "password": "Zq8xK2m9Lw7Tt"})
    await map_agent(clerk, rows)
    await forget_passwords()
    assert (await map_agent(clerk, rows)).value[0] == "row 0 Zq8xK2m9Lw7Tt"
    assert sent == ["row 0"]


async def test_an_answer_with_a_secret_that_is_no_longer_known_stops_the_job():
    clerk = signing_clerk(sent := [])
    rows = pd.DataFrame({"text": ["fetches", "row 1"], "password": "Zq8xK2m9Lw7Tt"})
    await map_agent(clerk, rows)
    await forget_passwords()
    with pytest.raises(ResumeError, match="keep secrets out of its answer"):
        await map_agent(clerk, rows)
    assert sent == ["fetches"]


async def test_a_finished_row_does_not_repeat_the_tools_of_a_job_inside_it():
    sent = []

    def send(text: str):
        sent.append(text)

    @create_agent
    async def clerk(text: str):
        await call_tool(send, text=text)
        return text

    @create_agent
    async def office(text: str):
        assert text != "row 1"
        return (await map_agent(clerk, [text])).value[0]

    await map_agent(office, texts(2))
    assert (await map_agent(office, texts(2))).value[0] == "row 0"
    assert sent == ["row 0"]


async def test_a_tools_result_with_a_forgotten_secret_stops_the_job():
    sent = []

    def send(text: str):
        sent.append(text)
        return "it is Vb7nM3q8Xc2Rr"

    @create_agent
    async def clerk(text: str):
        assert text != "row 1"
        return await call_tool(send, text=text)

    @create_agent
    async def log_in(password: str):
        pass

    await map_agent(log_in, ["Vb7nM3q8Xc2Rr"])
    await map_agent(clerk, texts(2))
    await forget_passwords()
    with pytest.raises(ResumeError, match="a secret that is no longer set"):
        await map_agent(clerk, texts(2))
    assert sent == ["row 0"]
    await map_agent(clerk, texts(2), resume=True)
    assert sent == ["row 0", "row 0"]


async def test_a_pilots_kept_answers_are_counted_at_todays_price():
    office = Office()
    next(office.outage)
    cheap = await estimate(office.clerk, ROWS, model=cent_model(use_tool))
    dear = MockModel(use_tool, usage=Usage(1000, 10), price=Price(100, 0))
    assert (await estimate(office.clerk, ROWS, model=dear)).cost_usd == pytest.approx(
        10 * cheap.cost_usd
    )
    assert len(office.sent) == 30


async def test_a_pilots_answer_that_rests_on_a_tools_error_is_not_kept():
    outage = iter([True])

    @create_agent(model=cent_model(use_tool))
    async def clerk(text: str):
        seen = []

        def look(text: str):
            seen.append(text)
            assert not next(outage, False)
            return "found"

        equip_tool(look)
        equip_instruction(text)
        return await prompt_agent()

    await estimate(clerk, ROWS)
    assert set((await map_agent(clerk, ROWS)).value) == {"found"}


class Reading(BaseModel):
    to: str
    mean: float


@pytest.mark.parametrize("kind", [dict, Reading])
@pytest.mark.parametrize("number", [math.nan, -math.inf, np.float64("nan"), np.int64(3)])
async def test_an_answer_with_a_number_that_json_lacks_is_kept(kind, number):
    office = Office(answer=lambda to: kind(to=to, mean=number))
    first, again = [(await map_agent(office.clerk, ROWS[:9])).drop(7) for _ in range(2)]
    assert len(office.sent) == 9
    assert again[["to", "mean"]].equals(first[["to", "mean"]])
