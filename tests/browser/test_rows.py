"""`%trace out --explore`, on a job and on a comparison."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.lab import write_notebook

SETUP = """\
%load_ext rejelly_nb
import pandas as pd
import rejelly_nb as rj
from rejelly_nb.models import Price
from rejelly_nb.testing import MockModel

@rj.create_agent
async def route(text: str) -> str:
    rj.equip_instruction(text)
    return await rj.prompt_agent()

def model(wrong):
    def reply(call):
        number = int(call.input.split()[1])
        if number == 9:
            raise ValueError("<b>no</b> luck")
        return "shipping" if number in wrong else "billing"
    return MockModel(reply, price=Price(1, 1))

texts = [f"note {n} " + "and so on " * (20 if n == 300 else 1) + f"end-{n}." for n in range(620)]
data = pd.DataFrame({"text": texts, "label": "billing"}, [f"T{n}" for n in range(620)])
out = await rj.map_agent(route, data, model=model({5}))
out.to_parquet("out.parquet")
models = {"old": model({1, 2}), "new": model({2, 3})}
result = await rj.compare(route, data.head(20), models=models, score="label")
result
"""


@pytest.fixture(scope="module")
def lab(empty_lab, folder):
    write_notebook(folder / "rows.ipynb", SETUP, "")
    empty_lab.open_another("rows.ipynb")
    empty_lab.run_cell(0)
    size = empty_lab.page.viewport_size
    empty_lab.page.set_viewport_size(size | {"width": 1400})
    yield empty_lab
    empty_lab.page.set_viewport_size(size)


def explore(lab, code):
    lab.page.evaluate(
        "code => jupyterapp.shell.currentWidget.model.sharedModel.cells[1].setSource(code)", code
    )
    lab.run_cell(1)
    table = lab.cell(1).locator(".rj-rows")
    expect(table.get_by_role("searchbox")).to_be_visible()
    return table


def column(table, name):
    return table.locator(f".rj-entry .rj-in-{name}")


def test_a_jobs_rows_are_paged_sorted_searched_and_filtered(lab):
    table = explore(lab, "%trace out --explore")
    expect(table.get_by_role("status")).to_have_text("1 to 50 of 620 rows")
    column(table, "row").last.scroll_into_view_if_needed()
    table.get_by_role("button", name="Next").click()
    expect(column(table, "row").first).to_have_text("T50")
    assert table.locator(".rj-entries").evaluate("list => list.scrollTop") == 0
    table.get_by_label("Sort by Cost").click()
    expect(column(table, "row").first).to_have_text("T300")
    table.get_by_role("searchbox").press_sequentially("END-610.")
    expect(column(table, "input")).to_have_text(["note 610 and so on end-610."])
    table.get_by_role("searchbox").fill("")
    table.get_by_role("button", name="Failures 1").click()
    expect(column(table, "answer")).to_have_text(["ValueError: <b>no</b> luck"])


def test_a_rows_trace_opens_beside_it_and_the_arrow_keys_go_on(lab):
    table = explore(lab, "%trace out --explore")
    column(table, "row").nth(4).click()
    trace = table.locator(".rj-beside")
    trace.locator("summary", has_text="turn 1").click()
    expect(trace.locator(".rj-blocks").last).to_contain_text("note 4 and so on")
    rows = table.locator(".rj-list").bounding_box()
    assert trace.bounding_box()["x"] >= rows["x"] + rows["width"] - 1
    column(table, "row").nth(4).click()
    lab.page.keyboard.press("ArrowDown")
    expect(trace).to_contain_text("shipping")
    trace.get_by_role("button", name="Close").click()
    expect(trace).to_have_count(0)
    column(table, "row").nth(45).click()
    expect(trace).to_contain_text("note 45")
    expect(column(table, "row").nth(45)).to_be_in_viewport()


def check_comparison(table):
    table.get_by_role("button", name="Disagreements").click()
    expect(column(table, "row")).to_have_text(["T1", "T1", "T3", "T3"])
    expect(column(table, "answer")).to_have_text(["shipping", "billing", "billing", "shipping"])
    table.get_by_role("button", name="Mistakes 6").click()
    table.get_by_role("button", name="new", exact=True).click()
    expect(column(table, "row")).to_have_text(["T2", "T3", "T9"])
    expect(column(table, "input").first).to_have_text("note 2 and so on end-2.")


def test_a_comparison_filters_to_disagreements_and_to_one_arms_mistakes(lab):
    check_comparison(explore(lab, "%trace result --explore"))


def test_both_work_after_a_restart(lab):
    [advice] = re.findall(r"%trace \w+ --explore", lab.view(0).last.inner_text())
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.wait_until_idle()
    check_comparison(explore(lab, f"%load_ext rejelly_nb\n{advice}"))
    table = explore(
        lab, "import pandas\nout = pandas.read_parquet('out.parquet')\n%trace out --explore"
    )
    column(table, "input").filter(has_text="end-5.").click()
    expect(table.locator(".rj-beside")).to_contain_text("shipping")


def test_a_comparisons_table_stays_wide_once_a_widget_has_brought_its_styles(lab):
    explore(lab, "%trace out --explore")
    table, view = (lab.cell(0).locator(css).last for css in ("table.rj-table", ".rj-view"))
    assert table.bounding_box()["width"] > 0.9 * view.bounding_box()["width"]
