from dataclasses import dataclass
from datetime import date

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
