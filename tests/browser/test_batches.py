"""A batch job in a cell: its state, an interrupt, and picking it up in a new kernel."""

from playwright.sync_api import expect

from tests.support.batch_server import openai  # noqa: F401
from tests.support.lab import write_notebook

SETUP = """\
%load_ext rejelly_nb
import rejelly_nb as rj

@rj.create_agent
async def shout(text):
    rj.equip_instruction(text)
    return await rj.prompt_agent()
"""
JOB = "out = await rj.map_agent(shout, [f'row {n}' for n in range(40)], batch=True, budget=1)"
KERNEL = "jupyterapp.shell.currentWidget.sessionContext"


def test_a_cell_shows_its_batch_and_a_new_kernel_picks_it_up(openai, empty_lab, folder):  # noqa: F811
    lab, openai.holds = empty_lab, True
    point_at_server = f"import os\nos.environ.update({openai.environment()!r})\n"
    write_notebook(folder / "batch.ipynb", point_at_server + SETUP, JOB)
    lab.open_another("batch.ipynb")
    lab.run_all(wait=False)
    view = lab.view(1)
    expect(view).to_contain_text("in progress · 40 requests · at most $0.30 · batch_1")
    lab.page.evaluate(f"{KERNEL}.session.kernel.interrupt()")
    expect(view).to_contain_text('run it with batch="cancel"')
    lab.page.evaluate(f"{KERNEL}.restartKernel()")
    lab.wait_until_idle()
    openai.holds = False
    lab.run_all()
    expect(view).to_contain_text("completed · 40 of 40 requests answered")
    expect(view).to_contain_text("40 of 40 rows")
    assert openai.sizes == [40]
