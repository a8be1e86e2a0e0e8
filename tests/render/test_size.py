import asyncio

import nbformat
import PIL.Image
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_memory,
    equip_scope,
    last_run,
    prompt_agent,
    record_tool_usage,
)
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import diff_runs


def saved_bytes(value):
    output = nbformat.v4.new_output("display_data", value._repr_mimebundle_())
    cell = nbformat.v4.new_code_cell(outputs=[output])
    return len(nbformat.writes(nbformat.v4.new_notebook(cells=[cell])).encode())


def run_of(text, calls, images=()):
    @create_agent(id=text[:500], model=MockModel(text, id=text))
    async def child(n):
        equip_memory(text, text)
        record_tool_usage(f"{n}{text}", costs={f"{n}{text}": 1})
        equip_instruction([text, *images])
        return await prompt_agent()

    @create_agent
    async def parent():
        equip_scope({text: text})
        return {f"{n}{text}": await child(n) for n in range(calls)}

    asyncio.run(parent())
    return last_run()


@settings(max_examples=5)
@given(st.text("\"\\\n&'語😀a ", min_size=1, max_size=4), st.integers(1, 2_000), st.integers(1, 20))
@example("a\n", 2_000, 5)
@example("😀 \\", 1_000, 20)
def test_a_saved_view_or_diff_stays_small_whatever_the_text(unit, repeats, calls):
    before, after = (run_of(f"{mark}{unit}" * repeats, calls) for mark in "xy")
    assert saved_bytes(after) < 205_000
    assert saved_bytes(diff_runs(before, after)) < 205_000


def test_a_saved_view_of_many_images_stays_small():
    images = [PIL.Image.effect_noise((200, 200), 80) for _ in range(30)]
    assert saved_bytes(run_of("Look.", 2, images)) < 205_000
