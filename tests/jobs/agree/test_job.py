import asyncio
import threading
from enum import Enum

import pandas as pd
import pytest
from pydantic import BaseModel

from rejelly_nb import (
    call_tool,
    create_agent,
    last_run,
    map_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.errors import ApiKeyError, ModelConfigError
from rejelly_nb.store.redact import privacy
from rejelly_nb.student.course import Course
from rejelly_nb.tracing import load_run
from tests.jobs.agents import CENT
from tests.support.tickets import TEAMS, Team, map_agreeing, route, team_model, team_of, tickets

ROWS = tickets(1_500)
TRUTH = list(map(team_of, ROWS))


def asked(model):
    return [call.input for call in model.calls]


def failing_on(broken):
    @create_agent
    async def flaky(ticket: str) -> Team:
        if ticket in broken:
            raise ValueError("broken")
        return await route(ticket)

    return flaky


async def test_the_student_answers_most_rows_and_the_result_says_which_and_what_it_saved():
    model = team_model()
    out = await map_agreeing(route, pd.Series(ROWS, index=ROWS), model=model)
    agent, student = out[out.run_source == "agent"], out[out.run_source == "student"]
    report = out.attrs["agreement"]
    assert out.run_status.eq("ok").all() and len(student) > 2 * len(agent)
    assert sorted(agent.index) == sorted(asked(model))
    assert out.value.eq(TRUTH).mean() >= report["bound"] >= 0.95
    assert student.run_confidence.between(0.5, 1).all() and agent.run_confidence.isna().all()
    assert student.run_id.isna().all() and student.run_cost_usd.eq(0).all()
    assert report["saved_usd"] == pytest.approx(len(student) * CENT)
    assert f"the student answered {len(student):,}, saving about $" in out.attrs["summary"]
    assert out.attrs["models"] == ["mock"]
    assert usage_frame(out).cost_usd.sum() == pytest.approx(len(agent) * CENT)


async def test_a_students_row_has_its_input_with_secrets_masked():
    @create_agent
    async def keyed(ticket: str, password: str) -> Team:
        return await route(ticket)

    rows = pd.DataFrame({"ticket": ROWS, "password": "open-sesame"})
    out = await map_agreeing(keyed, rows, model=team_model())
    inputs = out.run_input.dropna()
    assert len(inputs) and inputs.index.equals(out.index[out.run_source == "student"])
    assert all(text.startswith(f"ticket: {ROWS[row]}, password: ") for row, text in inputs.items())
    assert not inputs.str.contains("open-sesame").any()


async def test_a_repeated_job_pays_nothing_even_with_its_rows_in_another_order(tmp_path):
    model, rows = team_model(), pd.Series(ROWS)
    first = await map_agreeing(route, rows, model=model)
    paid = len(model.calls)
    again = await map_agreeing(route, rows[::-1], model=model)
    kept = ["value", "run_source", "run_confidence"]
    assert len(model.calls) == paid and again[kept].sort_index().equals(first[kept])
    again.to_parquet(tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").attrs == again.attrs


@pytest.mark.parametrize("rows_short", [1, 150])
async def test_a_cap_before_the_proof_gives_no_guess_and_a_higher_one_goes_on(rows_short):
    whole = await map_agreeing(route, ROWS, model=(uncapped := team_model()), reuse=False)
    model, cap = team_model(), (len(uncapped.calls) - rows_short) * CENT
    out = await map_agreeing(route, ROWS, model=model, budget=cap)
    assert len(model.calls) * CENT <= cap + 1e-9
    assert out.run_status.eq("ok").sum() == out.value.count() == len(model.calls)
    assert set(out.run_status) == {"ok", "over_budget"} and "student" not in set(out.run_source)
    assert out.attrs["agreement"]["bound"] is None and "before the proof" in out.attrs["summary"]
    out = await map_agreeing(route, ROWS, model=model, budget=100)
    assert sorted(asked(model)) == sorted(asked(uncapped)) and out.value.equals(whole.value)


async def test_the_loop_runs_while_the_student_learns_and_an_interrupt_there_resumes(monkeypatch):
    model, learning, let_go = team_model(), threading.Event(), threading.Event()
    next_round = Course.next_round

    def slowly(course):
        if course.known:
            learning.set()
            let_go.wait(30)
        return next_round(course)

    monkeypatch.setattr(Course, "next_round", slowly)
    job = asyncio.create_task(map_agreeing(route, ROWS, model=model))
    await asyncio.to_thread(learning.wait, 30)
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert len(model.calls) == 100
    let_go.set()
    out = await map_agreeing(route, ROWS, model=model)
    assert len(model.calls) == out.run_source.eq("agent").sum() < len(ROWS) / 2


async def test_failed_rows_count_against_the_bound_and_retrying_them_asks_for_no_other_row():
    broken, model = set(ROWS[::100]), team_model()
    out = await map_agreeing(flaky := failing_on(broken), ROWS, model=model)
    failed, bound = out[out.run_status == "error"], out.attrs["agreement"]["bound"]
    agrees = out.value.eq(TRUTH).fillna(False) & ~pd.Series(ROWS).isin(broken)
    assert len(failed) and failed.value.isna().all() and failed.run_source.eq("agent").all()
    assert agrees.mean() >= bound >= 0.95
    broken.clear()
    paid = len(model.calls)
    for _ in range(2):
        again = await map_agreeing(flaky, ROWS, model=model)
        assert sorted(asked(model)[paid:]) == sorted(ROWS[row] for row in failed.index)
    assert again.attrs["agreement"]["bound"] == pytest.approx(bound + len(failed) / len(ROWS))


async def test_an_agent_that_fails_too_often_is_asked_every_row_until_it_is_mended():
    broken, model = set(ROWS[:600:4]), team_model()
    out = await map_agreeing(flaky := failing_on(broken), ROWS[:600], model=model)
    assert out.run_source.eq("agent").all() and "failed on too many" in out.attrs["summary"]
    broken.clear()
    assert (await map_agreeing(flaky, ROWS[:600], model=model)).run_source.eq("student").any()


async def test_a_wrong_key_stops_the_job_in_its_first_round():
    @create_agent
    async def locked_out(ticket: str) -> bool:
        calls.append(ticket)
        raise ApiKeyError("No key.")

    calls = []
    with pytest.raises(ApiKeyError):
        await map_agreeing(locked_out, ROWS)
    assert len(calls) < 50


async def test_an_embedding_model_that_does_not_load_stops_the_job_before_it_spends(tmp_path):
    model = team_model()
    with pytest.raises(ModelConfigError):
        async with run_with(model_registry={"local": f"local:{tmp_path}"}):
            await map_agent(route, ROWS, model=model, agree=0.95)
    assert not model.calls


class Speed(Enum):
    SLOW, FAST = "slow", "fast"


class Verdict(BaseModel):
    team: Team
    speed: Speed | None
    run_source: bool


async def test_a_record_is_learnt_from_every_column_and_no_tool_runs_for_the_students_rows():
    def look_up(ticket: str):
        looked_up.append(ticket)

    @create_agent
    async def judge(rules: str, ticket: str, days: int) -> Verdict:
        await call_tool(look_up, ticket=ticket)
        return Verdict(team=team_of(ticket), speed=Speed.FAST if days else None, run_source=True)

    looked_up = []
    table = pd.DataFrame({"rules": "Be fair. " * 500, "ticket": ROWS, "days": [0, 70] * 750})
    table.loc[3, "ticket"] = None
    out = await map_agreeing(judge, table, 0.9)
    assert len(looked_up) == out.run_source.eq("agent").sum() < len(ROWS) / 2
    assert (out.team.eq(TRUTH) & (out.speed.notna() == table.days.gt(0))).mean() >= 0.9
    assert out.run_status[3] == "error" and pd.isna(out.run_source[3])
    assert out["answer.run_source"].all()
    assert {"team: billing", "speed: fast"} < set(out.attrs["agreement"]["labels"]["label"])


async def test_the_summary_claims_nothing_for_rows_that_do_not_fit_the_agent():
    out = await map_agreeing(route, [None] * 150 + ROWS[:400], model=team_model())
    assert "of the 400 rows that fit its parameters have" in out.attrs["summary"]
    for rows in ([], [None] * 150):
        out = await map_agreeing(route, rows, model=team_model())
        assert "was asked" not in out.attrs["summary"] and out.run_source.isna().all()


class Routed(BaseModel):
    team: Team


class Explained(Routed):
    reason: str


@pytest.mark.parametrize(
    ("answer", "column"),
    [
        (lambda ticket: Explained(team="billing", reason=ticket), "reason"),
        (lambda ticket: {"team": "billing", "reason": ticket}, "reason"),
        (lambda ticket: ticket, "value"),
    ],
)
async def test_what_an_answer_has_beyond_its_labels_is_not_copied_to_other_rows(answer, column):
    @create_agent
    async def says_more(ticket: str) -> Routed:
        return answer(ticket)

    out = await map_agreeing(says_more, ROWS[:250])
    assert out[column].eq(ROWS[:250]).mean() >= 0.95


@pytest.mark.parametrize(("rows", "agree"), [(1, 0.95), (40, 0.5), (200, 1)])
async def test_where_no_sample_could_prove_it_the_agent_answers_all_and_nothing_is_embedded(
    rows, agree
):
    out = await map_agent(route, ROWS[:rows], model=team_model(), agree=agree)
    assert out.run_source.tolist() == ["agent"] * rows and last_run().usage.call_count == rows
    assert "too few to prove" in out.attrs["summary"]


async def test_the_audit_by_label_shows_a_rare_label_that_the_student_misses():
    @create_agent
    async def is_odd(ticket: str) -> bool:
        return team_of(ticket) != TEAMS[ticket.split()[0]]

    report = (await map_agreeing(is_odd, ROWS, 0.975)).attrs["agreement"]
    labels = pd.DataFrame(report["labels"]).set_index("label")
    found = sum(each.get("mistakes", 0) for each in report["rounds"])
    assert labels.audited["True"] > labels.agreed["True"] == 0
    assert labels.audited.sum() - labels.agreed.sum() <= found
    assert labels.student_rows.sum() == report["student_rows"]


@pytest.mark.parametrize("keep_text", [True, False])
async def test_a_stored_job_shows_its_rounds_and_its_labels_only_if_text_is_kept(
    keep_text, monkeypatch
):
    monkeypatch.setattr(privacy, "keep_text", keep_text)
    await map_agent(route, ROWS[:600], model=team_model(), agree=0.9)
    html = load_run(last_run().id)._repr_mimebundle_()["text/html"]
    assert "2. Audit" in html or "3. Audit" in html
    assert "with 95% confidence" in html and ("shipping" in html) == keep_text
