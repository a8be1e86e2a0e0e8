import json
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, write_notebook

HOSTILE = (
    "$5 to $9 \\(x\\) <img src=http://127.0.0.1:9/a onerror='document.title=`owned`'>"
    "<script>document.title='owned'</script>"
)
SETUP = f"""\
%load_ext rejelly_nb
import asyncio
import rejelly_nb as rj
from rejelly_nb.middleware import require_approval
from rejelly_nb.testing import MockModel, calls_tool, streams
hostile = {HOSTILE!r}
def relay(call):
    last = call.messages[-1]
    return last["content"] if last["role"] == "tool" else calls_tool("act", text=call.input)
m = MockModel(relay)
%model m

@rj.create_agent
async def using(act, text="go", middleware=()):
    rj.equip_tool(rj.tool(act, name="act"), middleware=middleware)
    rj.equip_instruction(text)
    return await rj.prompt_agent()

@rj.create_agent
async def say(text):
    rj.equip_instruction(text)
    return await rj.prompt_agent()

def repeat(text: str):
    return text

def fail(text: str):
    raise ValueError(text)
"""
CELLS = {
    "setup": SETUP,
    "stream": '%agent say.fork(model=MockModel("word " * 20_000, chunk_delay=0.02))("Talk.")',
    "approve": "paid = %agent using(repeat, hostile, [require_approval()])",
    "hostile": "%%agent --out _\nawait using(fail, hostile)\nhostile",
    "long stream": 'talker = MockModel(streams(*["word " * 10] * 2_000), chunk_delay=0.001)\n'
    '_ = %agent say.fork(model=talker)("Go.")',
    "large result": 'def dump(text: str): return "x" * 5_000_000\n_ = %agent using(dump)',
    "many spans": "%%agent --out _\nfor n in range(500):\n    await asyncio.sleep(0.001)\n"
    "    await using(fail if n == 321 else repeat, f'item-{n}')",
    "explore": "%trace --explore",
    "many runs": "_ = await asyncio.gather(*(using(repeat, str(n)) for n in range(1000)))",
}
AT = {name: index for index, name in enumerate(CELLS)}


@pytest.fixture(scope="module")
def lab(empty_lab, folder):
    write_notebook(folder / "views.ipynb", *CELLS.values())
    empty_lab.open_another("views.ipynb")
    empty_lab.run_cell(AT["setup"])
    return empty_lab


def assert_hostile_text_is_text(page, view):
    expect(view.locator(".rj-answer .rj-markdown")).to_have_text(HOSTILE.replace("`", ""))
    expect(view.get_by_text("ValueError: $5 to $9").first).to_be_visible()
    assert view.locator("img, script, mjx-container, .MathJax").count() == 0
    assert page.title() != "owned"


def test_a_reply_streams_folds_stay_as_they_were_left_and_stop_stops(lab):
    lab.run_cell(AT["stream"], wait=False)
    view = lab.view(AT["stream"])
    view.locator("summary", has_text="turn 1").press("Enter")
    reply = view.locator(".rj-block", has_text="reply")
    expect(reply).to_be_visible()
    expect(reply).not_to_have_text(reply.inner_text())
    expect(reply).to_be_visible()
    view.get_by_role("button", name="Stop").click()
    expect(lab.cell(AT["stream"])).to_contain_text("Stopped. The trace")
    expect(view.locator(".rj-top")).to_contain_text("Stopped")
    expect(view.get_by_role("button")).to_have_count(0)


def test_a_tool_runs_once_it_is_approved(lab):
    lab.run_cell(AT["approve"], wait=False)
    view = lab.view(AT["approve"])
    expect(view.get_by_role("alertdialog")).to_contain_text("<script>")
    view.get_by_role("button", name="Approve").click()
    expect(view.locator(".rj-answer .rj-markdown")).to_have_text(HOSTILE.replace("`", ""))


def test_a_saved_view_reads_trusted_untrusted_and_as_exported_html(lab, folder, browser):
    lab.run_cell(AT["hostile"])
    assert_hostile_text_is_text(lab.page, lab.view(AT["hostile"]))
    lab.save()
    saved = nbformat.read(folder / "views.ipynb", 4)
    saved.cells = [saved.cells[AT["hostile"]]]  # a changed notebook is not trusted
    nbformat.write(saved, folder / "untrusted.ipynb")

    stranger = Lab(browser, lab.url)
    stranger.open("untrusted.ipynb", kernel=False, workspace="stranger")
    assert_hostile_text_is_text(stranger.page, stranger.view(0))
    assert stranger.cell(0).locator("style").count() == 0
    bar = stranger.view(0).locator(".rj-bar").first.bounding_box()
    assert bar["width"] > 20 and bar["height"] < 10

    export = [sys.executable, "-m", "nbconvert", "--to", "html", "untrusted.ipynb"]
    subprocess.run(export, cwd=folder, check=True)
    stranger.page.route("http*://**", lambda route: route.abort())  # nbconvert's own scripts
    stranger.page.goto((folder / "untrusted.html").as_uri())
    assert_hostile_text_is_text(stranger.page, stranger.page.locator(".rj-view"))
    stranger.page.close()


@pytest.mark.parametrize("name", ["long stream", "large result", "many spans", "many runs"])
def test_large_work_stays_under_the_output_limits_and_saves_little(lab, folder, name):
    lab.run_cell(AT[name])
    expect(lab.view(AT[name]).locator(".rj-top")).to_contain_text("Done")
    assert lab.view(AT[name]).locator("*").count() < 5_000
    lab.save()
    [output] = json.loads((folder / "views.ipynb").read_text())["cells"][AT[name]]["outputs"]
    assert len(json.dumps(output, indent=1, ensure_ascii=False).encode()) < 200_000
    assert "rate exceeded" not in (folder / ".jupyter/server.log").read_text()


def test_the_explorer_searches_filters_and_loads_details_on_demand(lab):
    lab.run_cell(AT["many spans"])
    lab.run_cell(AT["explore"])
    view = lab.view(AT["explore"])
    view.get_by_role("searchbox").press_sequentially("item-250")
    expect(view.locator("summary", has_text="using")).to_have_count(1)
    expect(view.get_by_role("searchbox")).to_be_focused()
    expect(view.locator(".rj-block", has_text="sent user")).to_have_count(0)
    view.locator("summary", has_text="turn 1").click()
    expect(view.locator(".rj-block", has_text="sent user")).to_contain_text("item-250")
    view.get_by_role("searchbox").fill("")
    view.get_by_label("Failures only").check()
    expect(view.locator("summary", has_text="using").first).to_contain_text("item-321")
    expect(view.locator("summary", has_text="using")).to_have_count(1)
