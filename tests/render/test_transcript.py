import pytest
from bs4 import BeautifulSoup

from rejelly_nb import create_agent, equip_instruction, prompt_agent
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel

model = MockModel("A **usual** answer. " * 25, usage=Usage(1000, 0), price=Price(10, 0))


@create_agent(model=model)
async def support(message):
    equip_instruction(message)
    return await prompt_agent()


async def talk(*messages):
    chat = support.chat()
    for message in messages:
        await chat(message)
    return chat


def page_of(chat):
    return BeautifulSoup(chat._repr_mimebundle_()["text/html"], "html.parser")


async def test_a_message_is_text_and_its_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-proj-" + "c3D4" * 12)
    chat = await talk("<b>**a**</b>", key)
    assert page_of(chat).select_one(".rj-message").text == "<b>**a**</b>"
    assert key not in str(chat._repr_mimebundle_())


async def test_a_total_that_is_not_the_sum_of_the_turns_says_why():
    chat = await talk("a", "b")
    chat.undo()
    assert "includes $0.01 for turns that failed or are gone" in page_of(chat).text
    assert "from before it was forked" in page_of(chat.fork()).text


async def test_a_turns_trace_counts_the_earlier_messages_and_does_not_repeat_them():
    last = page_of(await talk("zebra", "b")).select(".rj-exchange")[-1].text
    assert "The conversation's 2 earlier messages." in last and "zebra" not in last


@pytest.mark.parametrize(("turns", "least_traces"), [(8, 8), (50, 1)])
async def test_traces_are_left_out_before_turns(turns, least_traces):
    page = page_of(await talk(*map(str, range(turns))))
    assert len(page.select(".rj-message")) == turns and len(str(page)) < 200_000
    assert len(page.select(".rj-exchange > details")) >= least_traces
