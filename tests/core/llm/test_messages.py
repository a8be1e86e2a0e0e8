"""What is noted of one turn's messages serves the next, and never changes a result."""

from PIL import Image

from rejelly_nb import augment_model, create_agent, equip_instruction, equip_tool, prompt_agent
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.models.remote.prefixes import prefixes_of
from rejelly_nb.policy import create_agent_policy, execute_turn
from rejelly_nb.testing import MockModel, calls_tool
from tests.support.caching import long_text


async def read(page: int):
    return Image.new("RGB", (900, 900)) if page == 3 else f'"Naïve" page {page}.\n' * 50


@create_agent
async def study(policy=prompt_agent):
    equip_tool(read)
    equip_instruction(long_text(1_000))
    return await policy()


def measures(messages, options):
    sizes = [prompt_tokens(messages, options, worst) for worst in (False, True)]
    return sizes, list(prefixes_of(options.tools, b"", messages, 1_000).items())


def measuring(turns):
    """A model that fails unless its messages measure the same as a fresh list of them."""

    def reply(call):
        assert measures(call.messages, call.options) == measures(list(call.messages), call.options)
        page = len(call.messages) // 2
        return calls_tool("read", page=page) if page < turns else "Done."

    return MockModel(reply)


async def test_each_turn_of_a_loop_is_measured_as_if_it_were_the_first():
    assert await study.fork(model=measuring(8))() == "Done."


async def test_two_branches_of_a_history_are_measured_apart():
    @create_agent_policy
    async def branch(runtime):
        await execute_turn(runtime)
        for question in ("Why? " * 500, "How?"):
            turn = await execute_turn(runtime.extend(question))
        return turn.text

    assert await study.fork(model=measuring(0))(branch) == "Done."


async def test_messages_that_middleware_edits_in_place_are_measured_again():
    async def lengthen(ctx, next):
        measures(ctx.messages, ctx.options)
        ctx.messages[0]["content"] += long_text(1_000)
        async for event in next():
            yield event

    assert await study.fork(model=augment_model(measuring(6), [lengthen]))() == "Done."


async def test_middleware_that_never_reads_the_messages_costs_no_copy_of_them():
    async def relay(ctx, next):
        async for event in next():
            yield event

    await study.fork(model=augment_model(model := measuring(1), [relay]))()
    assert model.calls[0].messages[0] is model.calls[1].messages[0]
