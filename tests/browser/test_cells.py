"""The view under a cell, through clearings, reloads and restarts."""

import json

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, write_notebook

SETUP = """\
%load_ext rejelly_nb
import asyncio, pathlib, time
import ipywidgets, pandas as pd
from IPython.display import clear_output
import rejelly_nb as rj
from rejelly_nb.errors import RateLimitError
from rejelly_nb.middleware import require_approval
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool, streams
echo = MockModel(lambda call: call.input, usage=Usage(100, 10), price=Price(1, 10))
%model echo
paid = []

async def until(name):
    while not pathlib.Path(name).exists():
        await asyncio.sleep(0.02)

@rj.create_agent
async def say(text):
    rj.equip_instruction(text)
    return await rj.prompt_agent()

def refund(amount: int):
    paid.append(amount)

def relay(call):
    return "Done." if len(call.messages) > 1 else calls_tool("refund", amount=int(call.input))

@rj.create_agent(model=MockModel(relay))
async def clerk(amount):
    rj.equip_tool(refund, middleware=[require_approval()])
    rj.equip_instruction(str(amount))
    await rj.prompt_agent()
    return f"refunded {amount}"

@rj.create_agent
async def gated(text, gate):
    if text == "last":
        await until(gate)
    return await say(text)

@rj.create_agent
async def broken(text):
    if text in "Key Index Type Value OS".split():
        raise getattr(__builtins__, f"{text}Error")("out of " + "paper")
    return await say(text)
"""


class Notebook:
    """One page and kernel. Each test adds its own cells."""

    def __init__(self, lab, folder):
        self.lab, self.folder, self.page = lab, folder, lab.page

    def start(self, source, wait=False):
        self.index = self.page.evaluate(
            """(source) => {
                const notebook = jupyterapp.shell.currentWidget.model.sharedModel;
                notebook.addCell({ cell_type: "code", source, metadata: { trusted: true } });
                return notebook.cells.length - 1;
            }""",
            source,
        )
        self.lab.run_cell(self.index, wait)
        self.cell = self.lab.cell(self.index)
        return self.lab.view(self.index)

    def run(self, source):
        return self.start(source, wait=True)

    def start_saved(self, source):
        """The file has the cell, and none of what it is about to show."""
        view = self.run("")
        self.page.evaluate(
            "(source) => jupyterapp.shell.currentWidget.content.activeCell"
            ".model.sharedModel.setSource(source)",
            source,
        )
        self.lab.save()
        self.lab.run_cell(self.index, wait=False)
        return view

    def value(self, expression):
        self.run(expression)
        return self.cell.locator(".jp-OutputArea-executeResult pre").inner_text()

    def saved(self, index):
        self.lab.save()
        return json.loads((self.folder / "cells.ipynb").read_text())["cells"][index]["outputs"]


@pytest.fixture(scope="module")
def shared(empty_lab, folder):
    write_notebook(folder / "cells.ipynb", SETUP)
    empty_lab.open_another("cells.ipynb")
    empty_lab.run_cell(0)
    return Notebook(empty_lab, folder)


@pytest.fixture
def notebook(shared):
    yield shared
    shared.page.evaluate(
        """async () => {
            const { model, sessionContext } = jupyterapp.shell.currentWidget;
            const kernel = sessionContext.session.kernel;
            if (kernel.status !== "idle") await kernel.interrupt();
            model.sharedModel.deleteCellRange(1, model.cells.length);
            await kernel.requestExecute({ code: "paid.clear()" }).done;
        }"""
    )


def status(view):
    return view.locator(".rj-status")


def button(view, name):
    return view.get_by_role("button", name=name)


@pytest.mark.parametrize("count", [2, 1], ids=["double click", "two clicks"])
def test_a_second_click_does_not_approve_the_call_that_moves_under_it(notebook, count):
    view = notebook.start("_ = await asyncio.gather(clerk(1), clerk(2))")
    expect(button(view, "Approve")).to_have_count(2)
    expect(button(view, "Approve").last).to_be_enabled()
    first = json.loads(view.locator(".rj-question .rj-text").first.inner_text())["amount"]
    # The second click lands as soon as the other question takes that place.
    view.evaluate(
        """(view, detail) => void (window.secondClick = (async () => {
            while (view.querySelectorAll(".rj-question").length > 1) {
                await new Promise((changed) =>
                    new MutationObserver(changed).observe(view, { childList: true, subtree: true })
                );
            }
            const approve = view.querySelector(".rj-primary");
            if (detail === 1) return approve.click();
            while (approve.disabled) await new Promise(requestAnimationFrame);
            approve.dispatchEvent(new MouseEvent("click", { bubbles: true, detail }));
        })())""",
        count,
    )
    button(view, "Approve").first.click()
    view.evaluate("() => window.secondClick")
    button(view, "Deny").click()
    expect(status(view)).not_to_contain_text("Running")
    assert notebook.value("paid") == f"[{first}]"


@pytest.mark.parametrize(
    "body",
    [
        "clear_output(); print('step', n); await clerk(n)",
        "clear_output(wait=True); print('step', n); await clerk(n)",
        "clear_output(wait=True); await clerk(n); print('step', n)",
        "await clerk(n); clear_output(); print('step', n)",
        "await clerk(n)\n    with out: clear_output(); print('step', n)",
    ],
)
def test_the_view_and_its_buttons_come_back_after_clear_output(notebook, body):
    view = notebook.start(f"out = ipywidgets.Output()\ndisplay(out)\nfor n in (1, 2):\n    {body}")
    for n in (1, 2):
        expect(view.get_by_role("alertdialog")).to_contain_text(f'"amount": {n}')
        expect(button(view, "Stop")).to_be_visible()
        button(view, "Approve").click()
    expect(view).to_contain_text("Done 2 runs")
    expect(notebook.cell.locator(".jp-Cell-outputArea").first).to_contain_text("step 2")
    expect(view).to_have_count(1)


def test_a_cell_is_running_between_its_runs_and_stop_ends_it(notebook):
    view = notebook.start("for n in range(9):\n    await say('one')\n    await asyncio.sleep(600)")
    expect(view.locator(".rj-answer")).to_have_text("one")
    expect(status(view)).to_contain_text("Running")
    button(view, "Stop").click()
    expect(status(view)).to_contain_text("Stopped")
    expect(notebook.cell).to_contain_text("Stopped. The trace")


def test_a_task_shows_under_the_cell_that_created_it_and_has_its_own_stop(notebook):
    first = notebook.run(
        "async def work():\n    await until('begin')\n    await clerk(7)\n"
        "    await asyncio.sleep(600)\ntask = asyncio.create_task(work())"
    )
    later = notebook.start("open('begin', 'w').close()\nawait gated('last', 'never')")
    expect(button(first, "Approve")).to_be_visible()
    expect(later.locator(".rj-top")).to_contain_text("Running gated")
    button(later, "Stop").click()
    expect(status(later)).to_contain_text("Stopped")
    button(first, "Approve").click()
    expect(first.locator(".rj-answer")).to_have_text("refunded 7")
    button(first, "Stop").click()
    expect(status(first)).to_contain_text("Stopped")
    assert notebook.value("paid, task.cancelled()") == "([7], True)"


def test_the_newest_text_of_a_long_reply_is_in_view(notebook):
    view = notebook.start(
        "lines = [f'line {n}\\n' for n in range(60)]\n"
        "slow = MockModel(streams(''.join(lines) + 'newest', *[' '] * 9_999), chunk_delay=0.05)\n"
        "await say.fork(model=slow)('Count.')"
    )
    answer = view.locator(".rj-answer")
    expect(answer).to_contain_text("newest")
    assert answer.evaluate(
        """(answer) => {
            const texts = document.createTreeWalker(answer, NodeFilter.SHOW_TEXT);
            let text = texts.lastChild();
            while (!text.data.includes("newest")) text = texts.previousNode();
            const range = new Range();
            range.setStart(text, text.data.indexOf("newest"));
            range.setEnd(text, text.data.indexOf("newest") + 6);
            const line = range.getBoundingClientRect(), box = answer.getBoundingClientRect();
            return box.top <= line.top && line.bottom <= box.bottom;
        }"""
    )
    button(view, "Stop").click()
    expect(status(view)).to_contain_text("Stopped")


@pytest.mark.parametrize("call", ["limited('Hi.')", "rj.map_agent(limited, ['Hi.'])"])
def test_the_wait_after_a_rate_limit_is_shown(notebook, call):
    view = notebook.start(
        "def refuse(call): raise RateLimitError('Slow down.', retries=1, retry_after=50)\n"
        f"limited = say.fork(model=MockModel(refuse))\nawait {call}"
    )
    expect(view).to_contain_text("s for another attempt, after RateLimitError")
    button(view, "Stop").click()
    expect(status(view)).to_contain_text("Stopped")


@pytest.mark.parametrize(
    "cell",
    [
        "%agent broken('OS')",
        "await say('fine')\nawait broken('OS')",
        "try: await broken('OS')\nexcept OSError: pass",
    ],
)
def test_a_failed_run_says_its_error_once(notebook, cell):
    view = notebook.run(cell)
    expect(status(view)).to_contain_text("Failed")
    expect(notebook.cell).to_contain_text("OSError: out of paper", use_inner_text=True)
    assert notebook.cell.inner_text().count("out of paper") == 1


def test_an_estimate_and_its_job_are_two_jobs(notebook):
    view = notebook.run(
        "texts = [str(n) for n in range(40)]\n"
        "await rj.estimate(say, texts)\n_ = await rj.map_agent(say, texts)"
    )
    expect(view.locator(".rj-top")).to_contain_text("2 jobs")
    pilot, job = view.locator(".rj-job .rj-gauge").all_inner_texts()
    assert pilot.split() == ["estimate(say)", "30", "of", "30", "rows"]
    assert job.startswith("map_agent(say)") and "40 of 40 rows" in job


def test_a_job_lists_every_outcome_and_its_rows_are_named_by_label(notebook):
    view = notebook.run(
        "texts = ['fine', 'Key', 'Index', 'fine', 'Type', 'Value', 'OS', 'OS', None]\n"
        "out = await rj.map_agent(broken, pd.Series(texts, index=list('abcdefghi')))"
    )
    lines = view.get_by_role("table", name="Outcomes").get_by_role("row")
    expect(lines).to_have_count(8)
    assert lines.nth(1).inner_text().split() == ["Answered", "2", "22.2%"]
    assert lines.nth(2).inner_text().split() == ["Failed", "with", "OSError", "2", "22.2%"]
    expect(notebook.run("%trace out.run_id['d']").locator(".rj-top")).to_contain_text("row d")
    notebook.run("%trace out.run_id['i']")
    expect(notebook.cell).to_contain_text("never ran, so it has no trace. Its values were refused.")
    notebook.run("out = await rj.map_agent(say, ['z'] * 99, budget=0.002, concurrency=1)")
    notebook.run("%trace out.run_id.iloc[-2]")
    expect(notebook.cell).to_contain_text("The job reached its cap first")


AMOUNTS = """\
for n, tokens in enumerate([1_242_221, 12, 123_456_789, 4_000]):
    model = MockModel("Yes.", id=f"m{n}", usage=Usage(tokens, 0), price=Price(1.1, 1))
    await say.fork(model=model)("x" * 24_000 + " the end")
"""
MEASURE = """(view) => {
    const box = (node, from, to) => {
        const range = new Range();
        range.setStart(node.firstChild, from);
        range.setEnd(node.firstChild, to ?? node.textContent.length);
        return range.getBoundingClientRect();
    };
    const shown = (css) => [...view.querySelectorAll(css)].filter((n) => n.checkVisibility());
    const points = shown(".rj-cost").filter((n) => n.textContent.includes("."))
        .map((n) => box(n, n.textContent.indexOf(".")).left);
    const gaps = shown("summary .rj-tokens")
        .map((n) => box(n, 0).left - box(n.previousElementSibling, 0).right);
    return [points.length, Math.max(...points) - Math.min(...points), Math.min(...gaps)];
}"""


def assert_columns_are_apart_and_aligned(view):
    view.locator(".rj-cost:visible").last.hover()  # this waits until the view is laid out
    costs, spread, gap = view.evaluate(MEASURE)
    assert costs >= 8 and spread < 1 and gap > 5


def test_columns_align_and_saved_views_are_whole_even_untrusted(notebook, browser):
    view = notebook.run(AMOUNTS)
    expect(status(view)).to_contain_text("Done")
    assert_columns_are_apart_and_aligned(view)
    notebook.run("_ = await say.fork(model=MockModel('Yes.'))('x' * 24_000 + ' the end')")
    expect(notebook.run("%trace --explore").get_by_role("searchbox")).to_be_visible()
    expect(notebook.run("%budget --live")).to_contain_text("Budget")
    notebook.lab.save()
    saved = nbformat.read(notebook.folder / "cells.ipynb", 4)
    del saved.cells[0]  # a changed notebook is not trusted
    nbformat.write(saved, notebook.folder / "untrusted.ipynb")

    stranger = Lab(browser, notebook.lab.url)
    stranger.open("untrusted.ipynb", kernel=False, workspace="stranger")
    expect(stranger.view(3)).to_contain_text("mock:m2")
    expect(stranger.view(2)).to_contain_text("The explorer has ended")
    expect(stranger.view(1)).to_contain_text("x" * 24_000 + " the end")
    expect(stranger.view(1)).not_to_contain_text("Shortened")
    assert_columns_are_apart_and_aligned(stranger.view(0))
    stranger.page.set_viewport_size({"width": 480, "height": 900})
    stranger.page.wait_for_function("document.querySelector('.rj-view').offsetWidth < 480")
    names = stranger.view(0).locator(".rj-name:visible")
    assert names.evaluate_all("names => Math.min(...names.map(name => name.offsetWidth))") > 150
    stranger.page.close()


@pytest.mark.parametrize("save", [True, False], ids=["saved", "unsaved"])
def test_after_a_reload_approve_comes_back_and_the_final_view_is_saved(notebook, save):
    explorer = notebook.run("await say('earlier')\n%trace --explore").last
    view = notebook.start_saved("await clerk(3)")
    expect(button(view, "Approve")).to_be_visible()
    if save:
        [output] = notebook.saved(2)
        assert "".join(output["data"]["text/plain"]).startswith("Ended: clerk")
    notebook.lab.reload()
    button(view, "Approve").click()
    expect(status(view)).to_contain_text("Done")
    expect(explorer.get_by_role("searchbox")).to_be_visible()
    [output] = notebook.saved(2)
    assert set(output["data"]) == {"text/html", "text/plain"}
    assert "".join(output["data"]["text/plain"]).startswith("Done: clerk")


def test_live_views_come_back_though_a_slow_page_gave_up_fetching_the_widgets(notebook):
    notebook.run(
        "comms = get_ipython().kernel.comm_manager\n"
        "comms.register_target('jupyter.widget.control', lambda *_: None)  # it gets no answer"
    )
    explorer = notebook.run("await say('earlier')\n%trace --explore").last
    budget = notebook.run("%budget --live")
    notebook.run("out = await rj.map_agent(say, ['a', 'b'])\n%trace out --explore")
    rows = notebook.cell.locator(".rj-rows")
    view = notebook.start_saved("try: await clerk(4)\nfinally: ipywidgets.register_comm_target()")
    expect(button(view, "Approve")).to_be_visible()
    notebook.lab.reload()
    explorer.get_by_role("searchbox").fill("nowhere")
    expect(explorer).to_contain_text("Nothing matches")
    rows.locator(".rj-entry").first.click()
    expect(button(rows, "Close")).to_be_visible()
    expect(budget).to_contain_text("clerk")
    button(view, "Approve").click()
    expect(view.locator(".rj-answer")).to_have_text("refunded 4")


def test_after_a_reload_a_cell_that_blocks_shows_its_view_and_then_its_error(notebook):
    view = notebook.start_saved("gated.run_sync('last', 'reloaded')\nbroken.run_sync('OS')")
    expect(status(view)).to_contain_text("Running")
    notebook.lab.reload()
    expect(status(view)).to_contain_text("Running")
    (notebook.folder / "reloaded").touch()
    expect(view).to_contain_text("OSError: out of paper", use_inner_text=True)


def test_a_job_that_ends_while_the_page_is_away_leaves_its_final_view(notebook):
    view = notebook.start_saved(
        "rows = pd.DataFrame({'text': ['a', 'last'], 'gate': 'away'})\n"
        "out = await rj.map_agent(gated, rows)"
    )
    expect(view).to_contain_text("1 of 2 rows")
    address = notebook.page.url
    notebook.page.goto("about:blank")
    (notebook.folder / "away").touch()
    notebook.page.goto(address)
    expect(status(view)).to_contain_text("Done")
    expect(view).to_contain_text("2 of 2 rows")


def test_after_a_restart_each_live_view_shows_its_last_state_as_ended(notebook):
    notebook.run("await say('earlier')")
    explorer, budget = notebook.run("%trace --explore"), notebook.run("%budget --live")
    job = notebook.start(
        "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)  # or it is stopped first\n"
        "rows = pd.DataFrame({'text': ['a', 'b', 'last'], 'gate': 'never'})\n"
        "await rj.map_agent(gated, rows)"
    )
    expect(job).to_contain_text("2 of 3 rows")
    expect(budget).to_contain_text("gated")
    notebook.page.wait_for_timeout(1_500)  # the page is sent the last state once a second
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(job.locator(".rj-top")).to_contain_text("Ended")
    expect(job.locator(".rj-job")).to_have_text("Rows 2 of 3 rows")
    expect(budget.locator(".rj-top")).to_contain_text("Ended")
    expect(budget).to_contain_text("gated")
    expect(explorer).to_contain_text("The explorer has ended")
    expect(notebook.page.locator(".rj-view button, .rj-view input")).to_have_count(0)
    assert "widget-view" not in json.dumps([notebook.saved(index) for index in (2, 3, 4)])
    notebook.lab.run_cell(0)
