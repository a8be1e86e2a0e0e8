"""The JupyterLab extension, as it is installed in the environment that runs the tests."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, start_server, write_notebook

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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with start_server(folder) as url:
        yield folder, url


@pytest.fixture
def lab(browser, server):
    expect.set_options(timeout=30_000)
    lab = Lab(browser, server[1])
    lab.folder, errors = server[0], []
    lab.page.on("pageerror", lambda error: errors.append(error.stack or ""))
    yield lab
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    lab.page.close()
    assert not lab.outside
    assert not [stack for stack in errors if "rejelly-nb" in stack]


def open_with_panel(lab, name, *cells, kernel=True):
    write_notebook(lab.folder / name, *cells)
    lab.open(name, kernel)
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


def test_stop_ends_a_loop_whatever_run_it_has_reached(lab):
    quick = "for n in range(5000):\n    await say(str(n + 1), 0.05)"
    slow = "for n in range(5000):\n    await say('slow')\n    await asyncio.sleep(600)"
    blocking = "for n in range(5000):\n    say.run_sync('blocking')\n    time.sleep(600)"
    open_with_panel(lab, "loop.ipynb", SETUP, quick, slow, blocking)
    lab.run_cell(0)
    for index, detail in [(1, "hold=0.05"), (2, "Between runs"), (3, "Between runs")]:
        lab.run_cell(index, wait=False)
        expect(runs(lab, "running")).to_contain_text(detail)
        lab.page.click(".rjp-stop", delay=700)  # the quick loop moves on under the button
        expect(runs(lab, "running")).to_have_count(0)
        expect(lab.cell(index).locator(".jp-InputPrompt")).to_have_text(f"[{index + 1}]:")


def test_the_commands_reach_every_run_and_bring_the_notebook_forward(lab):
    start = "tasks = [asyncio.create_task(say('x', 600)) for _ in range(60)]"
    open_with_panel(lab, "many.ipynb", SETUP, start, start, "await say('newest')", "")
    lab.run_all()
    expect(lab.page.locator(".rjp-status")).to_contain_text("120 running")
    expect(runs(lab, "ok")).to_have_count(1)
    (lab.folder / "notes.txt").write_text("Notes")
    in_front = lab.page.locator(".lm-DockPanel-tabBar .lm-mod-current")
    lab.command("docmanager:open", path="notes.txt")
    expect(in_front).to_have_text("notes.txt")
    lab.command("rejelly-nb:go-to-latest-run")
    expect(in_front).to_have_text("many.ipynb")
    expect(lab.cell(3)).to_contain_class("jp-mod-active")
    lab.command("docmanager:open", path="notes.txt")
    expect(in_front).to_have_text("notes.txt")
    runs(lab, "running").first.locator(".rjp-go").click()
    expect(in_front).to_have_text("many.ipynb")
    expect(lab.cell(2)).to_contain_class("jp-mod-active")
    expect(lab.cell(2)).to_be_in_viewport()
    lab.command("rejelly-nb:stop-all")
    expect(lab.page.get_by_label("Status", exact=True)).to_contain_text("Stopped (120)")


def test_the_dearest_agents_come_first_and_long_names_stay_whole(lab):
    calls = """\
for n in range(28):
    model = MockModel("Yes.", usage=Usage(10_000 * (n + 1), 0), price=Price(1, 1))
    await say.fork(id=f"process_document_{n:02}", model=model)("x")"""
    open_with_panel(lab, "costs.ipynb", SETUP, calls)
    lab.run_all()
    names = lab.page.locator(".rjp-costs tbody").first.locator("td:first-child")
    expect(names).to_have_text([f"process_document_{n:02}" for n in range(27, 2, -1)])
    assert names.first.bounding_box()["height"] < 25  # one line


def test_a_rerun_that_was_all_reused_cost_nothing_and_a_job_with_no_answer_failed(lab):
    job = "%budget 3\nout = await rj.map_agent(say, ['stored'])"
    open_with_panel(lab, "again.ipynb", SETUP, job, "out = await rj.map_agent(say, [0, 0])")
    lab.run_all()
    expect_spend(lab, "$0.25 of $3.00")
    expect(runs(lab, "error")).to_contain_text("ZeroDivisionError")
    expect(lab.view(2).locator(".rj-top")).to_contain_text("Failed")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_until_idle()
    lab.run_all()
    expect_spend(lab, "$0 of $3.00")


def test_a_prompt_is_prose_with_tags_and_turns_back_into_python(lab):
    prompt = "# a note\n%%prompt ask(x) --model local\nIf it's not {{ x }}, import it"
    agent = '%%agent f() -> int\nequip_system("equip_tool(")\nreturn 1'
    open_with_panel(lab, "colours.ipynb", prompt, agent)
    coloured = lab.cell(0).locator(".cm-line").last.locator("span")
    expect(coloured).to_have_text(["{{", "x", "}}"])
    expect(lab.cell(0).locator(".rjp-token-flag")).to_have_text("--model")
    expect(lab.cell(1).locator(".rjp-token-name")).to_have_text("f")
    expect(lab.cell(1).locator(".rjp-token-hook")).to_have_text(["equip_system"])
    lab.cell(0).locator(".cm-content").press("ControlOrMeta+a")
    lab.page.keyboard.type("import it")
    expect(coloured).to_have_text(["import"])


def test_the_editor_explains_hooks_and_completes_our_names(lab):
    setup = f"{SETUP}def find_order(): ...\ndef find_user(): ...\n%equip_scope reviewer='Ada'"
    open_with_panel(lab, "edit.ipynb", setup, "")
    lab.run_cell(0)
    editor, offered = lab.cell(1).locator(".cm-content"), lab.page.locator(".jp-Completer-match")

    def press(key, after):
        editor.click()
        editor.fill(after)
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
