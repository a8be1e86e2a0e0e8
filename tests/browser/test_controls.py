"""The panel's buttons and commands, and the editor. These tests share one page and one kernel."""

import pytest
from playwright.sync_api import expect

from tests.browser.test_panel import SETUP, expect_spend, runs
from tests.support.lab import write_notebook

RESET = '%unload_ext rejelly_nb\nget_ipython().meta.pop("rejelly", None)\n%reset -f\n'
SET_CELLS = """sources => {
    const model = jupyterapp.shell.currentWidget.model.sharedModel;
    model.deleteCellRange(0, model.cells.length);
    model.insertCells(0, sources.map((source) => ({ cell_type: "code", source })));
}"""


@pytest.fixture(scope="module")
def lab(empty_lab, folder):
    write_notebook(folder / "controls.ipynb", "")
    (folder / "notes.txt").write_text("Notes")
    empty_lab.open_another("controls.ipynb")
    empty_lab.command("rejelly-nb:show-panel")
    return empty_lab


def fill(lab, *cells):
    """Replace the notebook's cells with a set-up that starts afresh, and these."""
    lab.page.evaluate(SET_CELLS, [RESET + SETUP, *cells])


def test_stop_ends_a_loop_whatever_run_it_has_reached(lab):
    quick = "for n in range(5000):\n    await say(str(n + 1), 0.05)"
    slow = "for n in range(5000):\n    await say('slow')\n    await asyncio.sleep(600)"
    blocking = "for n in range(5000):\n    say.run_sync('blocking')\n    time.sleep(600)"
    fill(lab, quick, slow, blocking)
    lab.run_cell(0)
    for index, detail in [(1, "hold=0.05"), (2, "Between runs"), (3, "Between runs")]:
        lab.run_cell(index, wait=False)
        expect(runs(lab, "running")).to_contain_text(detail)
        lab.page.click(".rjp-stop", delay=700)  # the quick loop moves on under the button
        expect(runs(lab, "running")).to_have_count(0)
        expect(lab.cell(index).locator(".jp-InputPrompt")).not_to_have_text("[*]:")


def test_the_commands_reach_every_run_and_bring_the_notebook_forward(lab):
    start = "tasks = [asyncio.create_task(say('x', 600)) for _ in range(60)]"
    fill(lab, start, start, "await say('newest')", "")
    lab.run_all()
    expect(lab.page.locator(".rjp-status")).to_contain_text("120 running")
    expect(runs(lab, "ok")).to_have_count(1)
    in_front = lab.page.locator(".lm-DockPanel-tabBar .lm-mod-current")
    lab.command("docmanager:open", path="notes.txt")
    expect(in_front).to_have_text("notes.txt")
    lab.command("rejelly-nb:go-to-latest-run")
    expect(in_front).to_have_text("controls.ipynb")
    expect(lab.cell(3)).to_contain_class("jp-mod-active")
    lab.command("docmanager:open", path="notes.txt")
    expect(in_front).to_have_text("notes.txt")
    runs(lab, "running").first.locator(".rjp-go").click()
    expect(in_front).to_have_text("controls.ipynb")
    expect(lab.cell(2)).to_contain_class("jp-mod-active")
    expect(lab.cell(2)).to_be_in_viewport()
    lab.command("rejelly-nb:stop-all")
    expect(lab.page.get_by_label("Status", exact=True)).to_contain_text("Stopped (120)")


def test_the_dearest_agents_come_first_and_long_names_stay_whole(lab):
    calls = """\
for n in range(28):
    model = MockModel("Yes.", usage=Usage(10_000 * (n + 1), 0), price=Price(10_000, 1))
    await say.fork(id=f"process_document_{n:02}", model=model)("x")"""
    fill(lab, calls)
    lab.run_all()
    names = lab.page.locator(".rjp-costs tbody").first.locator("td:first-child")
    expect(names).to_have_text([f"process_document_{n:02}" for n in range(27, 2, -1)])
    assert names.first.bounding_box()["height"] < 25  # one line


IS_READ = """(text) => {
    const { editor } = window.jupyterapp.shell.currentWidget.content.activeCell;
    const cursor = editor.getOffsetAt(editor.getCursorPosition());
    return editor.model.sharedModel.getSource() === text && cursor === text.length;
}"""


def test_the_editor_explains_hooks_and_completes_our_names(lab):
    setup = "def find_order(): ...\ndef find_user(): ...\n%equip_scope reviewer='Ada'"
    fill(lab, setup, "")
    lab.run_all()
    editor, offered = lab.cell(2).locator(".cm-content"), lab.page.locator(".jp-Completer-match")

    def press(key, after):
        editor.click()
        editor.fill(after)
        # The editor reads typed text a moment later, and the key would act on the old text.
        lab.page.wait_for_function(IS_READ, arg=after)
        editor.press(key)

    press("Shift+Tab", after="%%agent f()\nequip_tool(")
    expect(lab.page.locator(".jp-Tooltip")).to_contain_text("middleware")
    for typed, words in [
        ("%%agent f()\nequip_budget(max_", ["max_calls=", "max_tokens=", "max_usd="]),
        ("%%prompt f(review)\nRead {{ rev", ["review", "reviewer"]),
        ("%%prompt --tools fin", ["find_order", "find_user"]),
        ("%model xai:", ["grok-4.6", "grok-4.7"]),
    ]:
        lab.page.keyboard.press("Escape")
        press("Tab", after=typed)
        expect(offered).to_have_text(words)
    offered.last.click()
    expect(editor).to_have_text("%model xai:grok-4.7")


def test_a_rerun_that_was_all_reused_cost_nothing_and_a_job_with_no_answer_failed(lab):
    job = "out = await rj.map_agent(say, ['stored'])\n%budget 3"
    fill(lab, "out = await rj.map_agent(say, [0, 0])", job)
    lab.run_all()
    expect(runs(lab, "error")).to_contain_text("ZeroDivisionError")
    expect(lab.view(1).locator(".rj-top")).to_contain_text("Failed")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_until_idle()
    lab.run_all()
    expect_spend(lab, "$0 of $3.00")
