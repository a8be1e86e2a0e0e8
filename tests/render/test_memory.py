import html

import pytest

from rejelly_nb import create_agent, equip_memory, last_run, reborn

GROWTH = {
    "list": lambda n: [f"note {i}" for i in range(n)],
    "newest first": lambda n: [f"note {i}" for i in reversed(range(n))],
    "text": lambda n: "".join(f"note {i}. " for i in range(n)),
    "dict": lambda n: {f"key {i}": f"note {i}" for i in range(n)},
    "nested": lambda n: {"notes": [f"note {i}" for i in range(n)], "count": n},
}


async def page_of(values, path):
    @create_agent
    async def remember(step=0):
        equip_memory("notes", values[0])[1](values[step])
        return reborn(step=step + 1) if step + 1 < len(values) else None

    await remember()
    last_run().save(path / "run.html")
    return html.unescape((path / "run.html").read_text())


@pytest.mark.parametrize("grow", GROWTH.values(), ids=GROWTH)
async def test_a_page_shows_what_memory_gained_and_not_all_of_it_each_time(grow, tmp_path):
    page = await page_of([grow(n) for n in range(40, 100)], tmp_path)
    assert "note 98" in page and page.count("note 20") == 1


async def test_growth_past_what_the_trace_keeps_is_counted(tmp_path):
    page = await page_of([GROWTH["list"](n) for n in (1_500, 1_502, 1_504)], tmp_path)
    assert "+ 2 more" in page and page.count("note 700") == 1
