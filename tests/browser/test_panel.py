"""The JupyterLab extension, as it is installed in the environment that runs the tests."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import write_notebook

SETUP = """\
%load_ext rejelly_nb
import asyncio, time
import rejelly_nb as rj
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
echo = MockModel(lambda call: call.input, id="echo", usage=Usage(250_000, 0), price=Price(1, 1))
%model echo

@rj.create_agent
async def say(text, hold=0):
    rj.equip_instruction(text or 1 / 0)
    answer = await rj.prompt_agent(str)
    await asyncio.sleep(hold)
    return answer
"""
HOSTILE = "<img src=x onerror=alert(1)> $5 to $9"
LONG = "word " * 2_000 + 'C:\\Needle "quoted"'


@pytest.fixture
def lab(empty_lab, folder):
    empty_lab.folder, errors = folder, []

    def note(error):
        errors.append(error.stack or "")

    empty_lab.page.on("pageerror", note)
    yield empty_lab
    empty_lab.page.remove_listener("pageerror", note)
    empty_lab.close_all()
    assert not [stack for stack in errors if "rejelly-nb" in stack]


def open_with_panel(lab, name, *cells, kernel=True):
    write_notebook(lab.folder / name, *cells)
    lab.open_another(name, kernel)
    lab.command("rejelly-nb:show-panel")


def runs(lab, status=None):
    return lab.page.locator(f".rjp-run[data-status={status}]" if status else ".rjp-run")


def expect_spend(lab, text):
    expect(lab.page.locator(".rjp-amount")).to_contain_text(text)
    expect(lab.page.locator(".rjp-status")).to_contain_text(text)


def reload(lab):
    lab.save()
    lab.page.goto(f"{lab.url}/lab/tree/{lab.page.locator('.rjp-title span').inner_text()}")
    lab.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext")
    lab.page.evaluate("jupyterapp.restored")
    lab.command("rejelly-nb:show-panel")


def test_the_panel_follows_two_notebooks_through_a_stop_reloads_and_a_restart(lab):
    cells = [f"{SETUP}%budget 5", 'await say("one")', *["# …\n" * 20] * 3, 'await say("x", 600)']
    open_with_panel(lab, "a.ipynb", *cells)
    expect(lab.page.locator(".rjp-empty")).to_contain_text("%load_ext rejelly_nb")
    expect(lab.page.locator(".rjp-status")).to_be_hidden()
    lab.run_cell(0)
    lab.run_cell(1)
    expect_spend(lab, "$0.25 of $5.00")

    write_notebook(lab.folder / "b.ipynb", SETUP, 'for text in "abc":\n    await say(text)')
    lab.open_another("b.ipynb")
    expect(lab.page.locator(".rjp-empty")).to_be_visible()
    lab.run_all()
    expect_spend(lab, "$0.75")
    expect(lab.page.locator(".rjp-costs tr", has_text="mock:echo")).to_contain_text("750,000$0.75")
    lab.open_another("a.ipynb")
    expect_spend(lab, "$0.25 of $5.00")

    lab.run_cell(5, wait=False)
    expect(lab.page.locator(".rjp-status")).to_contain_text("1 running")
    lab.cell(5).scroll_into_view_if_needed()
    expect(lab.cell(1)).not_to_be_in_viewport()
    runs(lab, "ok").click()
    expect(lab.cell(1)).to_be_in_viewport()
    expect(lab.cell(1)).to_contain_class("jp-mod-active")

    reload(lab)  # in the middle of the cell
    expect_spend(lab, "$0.50 of $5.00")
    runs(lab, "running").get_by_role("button", name="Stop", exact=True).click()
    expect(runs(lab, "cancelled")).to_have_count(1)
    lab.wait_until_idle()
    reload(lab)  # with an idle kernel
    expect(runs(lab)).to_have_count(2)

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(lab.page.locator(".rjp-empty")).to_be_visible()
    expect(lab.page.locator(".rjp-status")).to_be_hidden()
    lab.wait_until_idle()
    lab.run_cell(0)
    lab.run_cell(1)
    expect_spend(lab, "$0.25 of $5.00")
    expect(runs(lab)).to_have_count(1)


def test_stop_works_with_cells_queued_behind_and_in_a_cell_that_blocks(lab):
    cells = [SETUP, 'await say("a", 600)', 'say.run_sync("b", 600)']
    open_with_panel(lab, "stop.ipynb", *cells)
    lab.run_all(wait=False)
    lab.page.click(".rjp-stop")
    expect(runs(lab, "cancelled")).to_have_count(1)
    lab.wait_until_idle()
    lab.run_cell(2, wait=False)
    expect(runs(lab, "running")).to_contain_text('text="b"')
    lab.command("rejelly-nb:stop-all")
    expect(runs(lab, "cancelled")).to_have_count(2)


def test_runs_are_searched_and_filtered_and_hostile_text_stays_text(lab):
    calls = f'await say("plain")\nawait say({HOSTILE!r})\nawait say("", {LONG!r})'
    scope = f"%equip_scope note={HOSTILE!r} password='hunter2-hunter2'"
    open_with_panel(lab, "find.ipynb", SETUP, scope, calls)
    lab.run_all()
    panel = lab.page.locator(".rjp-panel")
    expect(runs(lab)).to_have_count(3)
    expect(panel.locator(".rjp-scope dd")).to_have_text([f'"{HOSTILE}"', '"••••••"'])
    panel.get_by_label("Search runs").fill("SAY src=x")
    expect(runs(lab)).to_contain_text(HOSTILE)
    assert not panel.locator("img, mjx-container").count()
    panel.get_by_label("Status").select_option("error")
    expect(panel).to_contain_text("No listed run matches")
    panel.get_by_label("Search runs").fill('c:\\needle "quoted"')
    expect(runs(lab)).to_contain_text("ZeroDivisionError")
    reload(lab)
    panel.get_by_label("Search runs").fill("needle")
    expect(runs(lab)).to_contain_text("ZeroDivisionError")
    panel.get_by_label("Search runs").clear()
    expect(runs(lab)).to_have_count(3)


def test_a_prompt_is_prose_with_tags_and_turns_back_into_python(lab):
    prompt = "# a note\n%%prompt ask(x) --model local\nIf it's not {{ x }}, import it"
    agent = '%%agent f() -> int\nequip_system("equip_tool(")\nreturn 1'
    open_with_panel(lab, "colours.ipynb", prompt, agent, "%costs")
    expect(lab.cell(2).locator(".rjp-token-magic")).to_have_text("%costs")
    coloured = lab.cell(0).locator(".cm-line").last.locator("span")
    expect(coloured).to_have_text(["{{", "x", "}}"])
    expect(lab.cell(0).locator(".rjp-token-flag")).to_have_text("--model")
    expect(lab.cell(1).locator(".rjp-token-name")).to_have_text("f")
    expect(lab.cell(1).locator(".rjp-token-hook")).to_have_text(["equip_system"])
    lab.cell(0).locator(".cm-content").press("ControlOrMeta+a")
    lab.page.keyboard.type("import it")
    expect(coloured).to_have_text(["import"])


def test_the_launcher_card_and_the_palette_make_cells_that_run(lab):
    open_with_panel(lab, "closed.ipynb", "", kernel=False)
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    expect(lab.page.locator(".rjp-empty")).to_contain_text("Open a notebook")
    lab.page.locator(".jp-LauncherCard:visible", has_text="Agent Notebook").click()
    expect(lab.cell(2)).to_contain_text('%agent mood("')
    lab.wait_until_idle()
    lab.page.evaluate(
        """() => {
            const first = jupyterapp.shell.currentWidget.model.sharedModel.cells[0];
            const mock = "from rejelly_nb.testing import *\\nm = MockModel('positive')\\n%model m";
            first.source = first.source.replace("%model local", mock);
        }"""
    )
    for magic in ("%%agent", "%%prompt"):
        lab.command("apputils:activate-command-palette")
        lab.page.locator(".lm-CommandPalette-input").fill(f"Insert {magic}")
        lab.page.locator(".lm-CommandPalette-item", has_text=f"Insert {magic}").click()
    expect(lab.cell(2)).to_contain_text("%%prompt translate")
    lab.run_all()
    expect(runs(lab, "ok")).to_contain_text("mood")
