from pathlib import Path
from typing import Literal

from bs4 import BeautifulSoup

from rejelly_nb import create_agent, last_run, map_agent
from tests.support.kernel import start_kernel
from tests.support.tickets import map_agreeing, team_of, tickets

HOSTILE = '"><script>alert(1)</script>'
SETUP = f"""\
%load_ext rejelly_nb
import asyncio, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support.tickets import *
calls = []
@create_agent(model=team_model())
async def stalling(ticket: str) -> Team:
    calls.append(ticket)
    await asyncio.sleep(60 if len(calls) > most else 0)
    return await route(ticket)
"""
JOB = "out = await map_agreeing(stalling, tickets(800), 0.9)"


def table(html, name):
    rows = BeautifulSoup(html, "html.parser").select(f'[aria-label="{name}"] [role=row]')
    return [[cell.text for cell in row.select("span")] for row in rows[1:]]


def test_a_cell_shows_the_round_and_the_saving_as_it_runs_and_a_new_kernel_goes_on(tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(SETUP + "most = 110")
        kernel.start(JOB)
        live = kernel.wait_for(lambda result: ">10 of " in result.live()[1]).live()[1]
        assert table(live, "Rounds")[0] == ["1. Teach with typical rows", "100", ""]
        assert "So far, the student could answer about" in live and "saving about $" in live
        kernel.interrupt()
        assert "It stopped before the proof" in kernel.finish().view["text/html"]
    with start_kernel(tmp_path) as kernel:
        kernel.run(SETUP + "most = 800")
        view = kernel.run(JOB).view
        assert kernel.eval("int(out.run_saved_usd.gt(0).sum())") == "110"
    assert "of the rows have the agent's answer, with 95% confidence" in view["text/plain"]
    assert len(table(view["text/html"], "Audit by label")) == 3


async def test_the_label_that_fared_worst_comes_first_and_stays_text():
    @create_agent
    async def sort(ticket: str) -> Literal["usual", HOSTILE]:
        return HOSTILE if ticket.endswith("7") and team_of(ticket) == "billing" else "usual"

    await map_agreeing(sort, tickets(800), 0.9)
    html = last_run()._repr_mimebundle_()["text/html"]
    assert [row[0] for row in table(html, "Audit by label")] == [HOSTILE, "usual"]
    assert "<script>" not in html and "saving" not in html


async def test_an_ordinary_job_shows_no_rounds():
    @create_agent
    async def sort(ticket: str) -> bool:
        return True

    await map_agent(sort, tickets(3))
    assert not table(last_run()._repr_mimebundle_()["text/html"], "Rounds")
