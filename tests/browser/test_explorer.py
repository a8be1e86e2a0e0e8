"""`%trace --explore`, on one run of 400 calls."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import write_notebook

SETUP = '''\
%load_ext rejelly_nb
import rejelly_nb as rj
from rejelly_nb.testing import MockModel
from rejelly_nb.widgets import TraceWidget

def look_up(order: str):
    """Consult the almanac."""

@rj.create_agent(model=MockModel("Yes."))
async def ask(number, note):
    if number == 77:
        rj.equip_tool(look_up)
    rj.equip_instruction(f"item-{number}?")
    return await rj.prompt_agent()

@rj.create_agent
async def batch(count):
    for number in range(count):
        await ask(number, f"unsent-{number}.")

await batch(400)
'''
EXPLORE = "explorer = TraceWidget(rj.last_run())\nexplorer"


@pytest.fixture(scope="module")
def lab(empty_lab, folder):
    write_notebook(folder / "explore.ipynb", f"{SETUP}None", EXPLORE, "")
    empty_lab.open_another("explore.ipynb")
    empty_lab.run_cell(0)
    return empty_lab


@pytest.fixture
def view(lab):
    lab.run_cell(1)
    expect(lab.view(1).get_by_role("searchbox")).to_be_visible()
    return lab.view(1)


def run(lab, code):
    lab.page.evaluate(
        "code => jupyterapp.shell.currentWidget.model.sharedModel.cells[2].setSource(code)", code
    )
    lab.run_cell(2)


def call(view, number):
    """The fold of one call of the agent."""
    return view.locator("summary", has_text=f"ask(number={number},").locator("..")


@pytest.mark.parametrize("number", [150, 398], ids=["far down", "below a gap"])
def test_a_row_stays_under_the_pointer_as_it_unfolds(view, number):
    fold = call(view, number)
    for label, shows in [("ask", "turn 1"), ("turn 1", "sent user")]:
        row = fold.locator("summary", has_text=label)
        row.evaluate("row => row.scrollIntoView({block: 'center'})")
        place = row.bounding_box()
        row.click()
        expect(fold).to_contain_text(shows)
        assert row.bounding_box()["y"] == pytest.approx(place["y"], abs=1)


def test_every_unfolded_row_keeps_its_contents(view):
    calls = view.locator("summary", has_text="ask(")
    calls.evaluate_all("rows => rows.slice(0, 50).forEach(row => row.click())")
    expect(call(view, 49)).to_contain_text("turn 1")
    expect(view.locator("summary", has_text="turn 1")).to_have_count(50)


def test_a_match_shows_under_a_row_that_was_folded_by_hand(view):
    view.locator("summary", has_text="batch(").click()
    expect(call(view, 0)).to_be_hidden()
    view.get_by_role("searchbox").fill("item-250?")
    expect(call(view, 250).locator("summary", has_text="turn 1")).to_be_visible()


def test_a_row_that_matches_by_itself_unfolds_to_all_that_it_holds(view):
    view.get_by_role("searchbox").fill("unsent-250.")
    expect(view.locator("summary", has_text="ask(")).to_have_count(1)
    call(view, 250).locator("summary").click()
    expect(call(view, 250).locator("summary", has_text="turn 1")).to_be_visible()


def test_a_tools_description_is_found(view):
    view.get_by_role("searchbox").fill("almanac")
    expect(view.locator("summary", has_text="ask(")).to_have_count(1)
    expect(call(view, 77)).to_be_visible()


def test_the_filters_follow_the_widgets_traits(lab, view):
    view.get_by_role("searchbox").fill("item-1?")
    view.get_by_label("Failures only").check()
    expect(view).to_contain_text("Nothing matches")
    run(lab, "explorer.query, explorer.failures_only = 'item-2?', False")
    expect(view.get_by_role("searchbox")).to_have_value("item-2?")
    expect(view.get_by_label("Failures only")).not_to_be_checked()
    expect(call(view, 2)).to_be_visible()


def test_shortcuts_work_after_a_click_and_typing_runs_none(lab, view):
    is_dirty = "jupyterapp.shell.currentWidget.model.dirty"
    view.get_by_role("searchbox").press_sequentially("add a box")
    expect(view.get_by_role("searchbox")).to_have_value("add a box")
    expect(lab.page.locator(".jp-Cell")).to_have_count(3)
    view.get_by_role("searchbox").fill("")
    call(view, 3).locator("summary").click()
    assert lab.page.evaluate(is_dirty)
    lab.page.keyboard.press("ControlOrMeta+s")
    lab.page.wait_for_function(f"!{is_dirty}", timeout=15_000)
