import asyncio

import ipywidgets
import pytest

from rejelly_nb import create_agent, equip_instruction, last_run, prompt_agent, run_with
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel
from rejelly_nb.widgets import BudgetWidget, TraceWidget


@create_agent(model=MockModel(lambda call: call.input[::-1], usage=Usage(7, 3), price=Price(1, 1)))
async def mirror(text):
    equip_instruction(text)
    return await prompt_agent(int if text == "broken" else str)


@create_agent
async def many(count):
    texts = [*(f"item-{n}" for n in range(count)), "broken"]
    await asyncio.gather(*map(mirror, texts), return_exceptions=True)


async def shows(widget, text):
    async with asyncio.timeout(30):
        while text not in widget.html:
            await asyncio.sleep(0.02)


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    ipywidgets.Widget.close_all()


async def test_widgets_compose_and_take_another_run():
    await mirror("first")
    box = ipywidgets.HBox([TraceWidget(last_run()), BudgetWidget(last_run())])
    await many(2)
    trace, budget = box.children
    assert "tsrif" in trace.html and "many" not in budget.html
    trace.run = budget.run = last_run()
    assert "tsrif" not in trace.html and "many" in budget.html


async def test_search_reaches_what_a_bounded_view_leaves_out():
    await many(800)
    explorer = TraceWidget(last_run())
    assert "item-654" not in explorer.html
    explorer.query = "ITEM-654"
    assert "item-654" in explorer.html and "item-1&" not in explorer.html
    explorer.query = "nowhere"
    assert "Nothing matches" in explorer.html


async def test_the_failures_filter_hides_what_went_well():
    await many(3)
    explorer = TraceWidget(last_run(), failures_only=True)
    assert "AttemptsExhaustedError" in explorer.html and "item-1" not in explorer.html


async def test_widgets_follow_a_run_that_is_going_on():
    async with run_with() as run:
        trace, budget, kernel = TraceWidget(run), BudgetWidget(run), BudgetWidget()
        await mirror.fork(id="latecomer")("stressed")
        await shows(trace, "desserts")
        await shows(budget, "$0.00001")
        await shows(kernel, "Budget")
        assert "Running" in trace.html
    await shows(trace, "Done")
