import asyncio
import re

import PIL.Image
import pytest
from bs4 import BeautifulSoup

from rejelly_nb import (
    create_agent,
    custom_span,
    equip_instruction,
    equip_memory,
    equip_scope,
    equip_system,
    equip_tool,
    equip_trace_attr,
    last_run,
    prompt_agent,
    reborn,
    record_tool_usage,
    run_with,
)
from rejelly_nb.errors import AttemptsExhaustedError, ModelError
from rejelly_nb.models import Price, Reasoning, Usage
from rejelly_nb.testing import MockModel, calls_tool, streams
from rejelly_nb.tracing import diff_runs, load_run

HOSTILE = (
    "</div></pre><script>alert(1)</script><img src=//x.test/a onerror=alert(1)>\x1b[2J{{ 7*7 }}"
)
PRICED = {"usage": Usage(100, 10), "price": Price(1, 10)}


def shown(value=None):
    bundle = (value or last_run())._repr_mimebundle_()
    return BeautifulSoup(bundle["text/html"], "html.parser"), bundle["text/plain"]


def unfolded_text(soup):
    """What can be read without a click."""
    for fold in soup.select("details:not([open])"):
        if fold.parent:
            fold.replace_with(fold.summary)
    return soup.get_text(" ")


def with_tool(tool, *replies, **options):
    @create_agent(model=MockModel(**options).sequence(*replies))
    async def helper(text="Go."):
        equip_tool(tool)
        equip_instruction(text)
        return await prompt_agent()

    return helper


async def test_the_trace_goes_agent_generation_turn_tool_call_sub_agent():
    @create_agent(model=MockModel("found", **PRICED))
    async def search(query: str):
        equip_instruction(query)
        return await prompt_agent()

    await with_tool(search, calls_tool("search", query="q"), "done", **PRICED)()
    outline = [re.match(r" *\w+( \d)?", line)[0] for line in shown()[1].splitlines()[2:10]]
    assert outline == [
        "helper",
        "  generation 1",
        "    turn 1",
        "      search",
        "        search",
        "          generation 1",
        "            turn 1",
        "    turn 2",
    ]
    table = [list(row.stripped_strings) for row in shown()[0].select("[role=row]")]
    assert ["helper", "3", "220", "$0.0004", "330", "$0.0006"] in table
    assert ["mock", "3", "330", "$0.0006"] in table


async def test_a_generation_shows_what_was_equipped_how_memory_changed_and_why_it_ended():
    @create_agent(model=MockModel("ok"))
    async def loop(hint="first"):
        count, set_count = equip_memory("count", 0)
        set_count(count + 1)
        equip_scope(team="blue")
        equip_system("Be brief.")
        equip_instruction(hint)
        await prompt_agent()
        return "finished" if count else reborn(hint="second")

    await loop()
    blocks = [tuple(block.stripped_strings) for block in shown()[0].select(".rj-block")]
    assert {
        ("system", "Be brief."),
        ("instruction", "second"),
        ("scope", '{"team": "blue"}'),
        ("memory", "count: 1 → 2"),
        ("ended", 'reborn(hint="second")'),
        ("returned", "finished"),
    } <= set(blocks)


async def test_a_turn_shows_reasoning_failed_attempts_and_why_an_answer_was_rejected():
    busy = ModelError("Too busy", retries=1, retry_after=0)
    model = MockModel(streams(Reasoning("Hmm."), "many")).sequence(busy)

    @create_agent(model=model, max_retries=0)
    async def count():
        equip_instruction("How many?")
        return await prompt_agent(int)

    with pytest.raises(AttemptsExhaustedError):
        await count()
    soup, text = shown()
    assert "turn 1 [rejected] [2 attempts]: The reply holds no complete" in text
    assert "Hmm." in soup.text and "ModelError: Too busy" in soup.text


async def test_a_failed_tool_call_among_thousands_of_spans_is_visible_without_unfolding():
    def lookup(n: int):
        return 1 / (n - 400)

    @create_agent
    async def parent():
        for n in range(500):
            await with_tool(lookup, calls_tool("lookup", n=n), "ok")()

    await parent()
    soup, text = shown()
    assert len(list(last_run().trace.walk())) > 4_500
    assert len(str(soup).encode()) + len(text.encode()) < 200_000
    assert f"%trace {last_run().id} --explore" in soup.text
    assert "ZeroDivisionError" in unfolded_text(soup)


async def test_long_texts_are_clipped_and_the_view_says_so():
    def dump():
        return "é" * 200_000

    await with_tool(dump, calls_tool("dump"), "word " * 100_000)("x" * 1_000_000)
    soup, text = shown()
    assert len(str(soup).encode()) + len(text.encode()) < 200_000
    assert "characters left out" in soup.text


async def test_hostile_text_stays_text_everywhere(tmp_path):
    def fail(text: str):
        raise ValueError(text)

    @create_agent(
        id=HOSTILE,
        model=MockModel(HOSTILE, id=HOSTILE).sequence(
            [calls_tool("fail", text=HOSTILE), calls_tool(HOSTILE)]
        ),
    )
    async def victim(text):
        equip_scope({HOSTILE: HOSTILE})
        equip_memory(HOSTILE, HOSTILE)
        equip_trace_attr({HOSTILE: HOSTILE})
        record_tool_usage(HOSTILE, costs={HOSTILE: 1}, unit=HOSTILE)
        equip_tool(fail)
        equip_instruction([text, {"type": "image", "image": {"url": "https://x.test/a.png"}}])
        with custom_span(HOSTILE):
            return {HOSTILE: await prompt_agent()}

    await victim("plain")
    before = last_run()
    await victim(HOSTILE)
    last_run().save(tmp_path / "run.html")
    page = BeautifulSoup((tmp_path / "run.html").read_text(), "html.parser")
    for soup, text in (shown(before), shown(), shown(diff_runs(before, last_run())), (page, "")):
        assert not soup.select("script, img, a, [onerror], iframe")
        assert "<script>alert(1)</script>" in soup.text
        assert "\x1b" not in str(soup) + text


async def test_images_are_shown_small_and_unreadable_ones_are_named():
    def photo():
        return PIL.Image.effect_noise((1500, 1000), 40)

    broken = {"type": "image", "image": {"url": 'data:image/svg+xml,<svg onload="x">'}}
    await with_tool(photo, calls_tool("photo"), "seen")([broken])
    soup, _ = shown()
    assert {image["src"][:22] for image in soup.select("img")} == {"data:image/webp;base64"}
    assert "[image]" in soup.text and len(str(soup)) < 200_000


async def test_unknown_and_estimated_costs_are_marked():
    async def ask():
        equip_instruction("x")
        return await prompt_agent()

    await create_agent(ask, model=MockModel("a", price=None))()
    assert "unknown" in shown()[1] and "$0" not in shown()[1]
    async with run_with():
        await create_agent(ask, model=MockModel("a", price=None, id="other"))()
        await create_agent(ask, model=MockModel("a", **PRICED))()
    assert "≥ $0.0002" in shown()[1] and "1 call with no known price" in shown()[1]
    with pytest.raises(TimeoutError):
        slow = create_agent(ask, model=MockModel("a", delay=60, price=Price(1, 1)))
        await asyncio.wait_for(slow(), 0.1)
    assert "~$" in shown()[1] and "1 call estimated" in shown()[1]


async def test_plain_text_aligns_large_counts_and_costs_on_the_point():
    @create_agent
    async def greet():
        equip_instruction("Hi")
        return await prompt_agent()

    with run_with() as run:
        for name, tokens in ("large", 123_456_789), ("small", 12):
            model = MockModel("Hi", id=name, usage=Usage(tokens, 0), price=Price(1, 1))
            await greet.fork(model=model)()
    assert shown(run)[1].splitlines()[-2:] == [
        "mock:large       1 call 123,456,789 tokens $123.46",
        "mock:small       1 call          12 tokens   $0.000012",
    ]


async def test_a_large_quantity_and_a_round_share_are_given_exactly():
    @create_agent(model=MockModel("Hi", usage=Usage(100, 1, cache_read_tokens=29)))
    async def read():
        record_tool_usage("ocr", costs={"credits": 1}, quantity=1_234_567, unit="character")
        equip_instruction("Hi")
        return await prompt_agent()

    await read()
    assert "1,234,567 × character" in shown()[1]
    assert "29% of prompt tokens were cached" in shown()[1]


async def test_a_cap_is_a_gauge_also_in_a_run_that_was_loaded(tmp_path):
    async with run_with(budget=0.0008) as run:
        await with_tool(len_of, "done", **PRICED)()
    run.save(tmp_path / "run.jsonl")
    for each in (run, load_run(tmp_path / "run.jsonl")):
        assert shown(each)[0].select_one("[role=meter]")["aria-valuenow"] == "25.0"


def len_of(text: str):
    return len(text)


async def test_a_run_is_saved_only_as_a_known_kind_of_file(tmp_path):
    await with_tool(len_of, "done")()
    with pytest.raises(ValueError, match=r"\.jsonl"):
        last_run().save(tmp_path / "run.pdf")
    assert not list(tmp_path.glob("run*"))
