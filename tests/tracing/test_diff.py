from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    expect_validator,
    last_run,
    prompt_agent,
    reborn,
)
from rejelly_nb.models import Price, Usage
from rejelly_nb.policy import create_agent_policy, execute_turn
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import diff_runs


def search(query: str):
    return query


async def run(system="Be brief.", tools=(), schema=int, reply="1", tokens=10, again=False):
    @create_agent(model=MockModel(reply, usage=Usage(tokens, 1), price=Price(1, 1)))
    async def ask(again):
        equip_system(system)
        equip_instruction("Count.")
        for tool in tools:
            equip_tool(tool)
        answer = await prompt_agent(schema)
        return reborn(again=False) if again else answer

    await ask(again)
    return last_run()


async def changed(**edits):
    return {
        c.field: (c.before, c.after) for c in diff_runs(await run(), await run(**edits)).changes
    }


async def test_the_same_work_has_no_changes():
    assert await changed() == {}


async def test_each_edit_shows_as_its_own_change():
    assert await changed(system="Be kind.") == {"system": ("Be brief.", "Be kind.")}
    assert list(await changed(tools=[search])) == ["tools"]
    assert list(await changed(schema=float)) == ["schema"]
    assert await changed(reply="2") == {"answer": (1, 2), "reply": ("1", "2")}
    assert await changed(tokens=20) == {"tokens": (11, 21), "cost": (0.000011, 0.000021)}
    assert (await changed(again=True))["generation"] == (None, "ran")


async def test_one_word_changed_deep_in_a_long_prompt_is_what_the_view_shows():
    lines = [f"Rule {n}: be brief." for n in range(50_000)]
    edited = [*lines[:40_000], "Rule 40000: be kind.", *lines[40_001:]]
    diff = diff_runs(await run("\n".join(lines)), await run("\n".join(edited)))
    bundle = diff._repr_mimebundle_()
    assert "- Rule 40000: be brief.\n+ Rule 40000: be kind." in bundle["text/plain"]
    assert ">kind</span>" in bundle["text/html"] and len(bundle["text/html"]) < 20_000


async def test_a_validators_new_message_and_a_rejected_reply_are_changes():
    async def corrected(message, first):
        @create_agent(model=MockModel("good", usage=Usage(1, 1)).sequence(first))
        async def ask():
            expect_validator(lambda text: text == "good" or message)
            equip_instruction("Go.")
            return await prompt_agent()

        await ask()
        return last_run()

    diff = diff_runs(await corrected("Too short.", "a"), await corrected("Too rude.", "b"))
    changes = {change.field: change.after for change in diff.changes}
    assert list(changes) == ["rejected", "later prompts", "earlier replies"]
    assert (changes["rejected"], changes["earlier replies"]) == ("Too rude.", "b")


async def test_the_model_of_a_later_turn_is_a_change():
    @create_agent_policy
    async def twice(runtime, name):
        await execute_turn(runtime)
        await execute_turn(runtime.fork(model=MockModel("ok", id=name)))

    @create_agent(model=MockModel("ok"))
    async def ask(name):
        equip_instruction("Go.")
        await twice(name)

    await ask("a")
    before = last_run()
    await ask("b")
    [change] = diff_runs(before, last_run()).changes
    assert (change.field, change.after) == ("later setup", [{"model": "mock:b"}])


async def test_a_change_in_an_earlier_turns_tool_call_is_shown():
    def look(query: str):
        return "nothing"

    @create_agent
    async def ask(message):
        equip_tool(look)
        equip_instruction(message)
        return await prompt_agent()

    async def second_turn(query):
        model = MockModel("OK")
        model.sequence(calls_tool("look", query=query))
        chat = ask.fork(model=model).chat()
        await chat("One.")
        await chat("Two.")
        return last_run()

    [change] = diff_runs(await second_turn("cats"), await second_turn("dogs")).changes
    assert change.field == "earlier messages"
    assert change.after == 'One.\n\nlook({"query":"dogs"})\n\nnothing\n\nOK'
