import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    last_run,
    prompt_agent,
    prompt_chat,
    reborn,
    run_with,
)
from rejelly_nb.errors import BudgetExceededError, ChatError, ContextOverflowError
from rejelly_nb.models import Price, Usage
from rejelly_nb.policy import (
    create_agent_policy,
    execute_tools,
    execute_turn,
    execute_validated_turn,
)
from rejelly_nb.testing import MockModel, calls_tool
from rejelly_nb.tracing import diff_runs, load_run, restore_snapshot


def find_order(order_id: str) -> str:
    return "lost"


@create_agent
async def support(message: str, tone: str = "kind") -> str:
    equip_system(f"Be {tone}.")
    equip_tool(find_order)
    equip_instruction(message)
    return await prompt_agent()


def echo(**options):
    return MockModel(lambda call: f"re {call.input}", **options)


def priced():
    return echo(usage=Usage(1000, 0), price=Price(1000, 0))  # a dollar a call


def texts(messages):
    return [message["content"] for message in messages]


async def talk(agent, model, *messages):
    chat = agent.fork(model=model).chat()
    for message in messages:
        await chat(message)
    return chat


async def test_earlier_messages_and_their_tool_calls_come_between_system_and_instruction():
    model = echo().sequence(calls_tool("find_order", order_id="A-17"), "It is lost.")
    chat = await talk(support, model, "Where is A-17?")
    assert await chat("Refund it.", tone="brief") == "re Refund it."
    sent = model.calls[-1].messages
    assert texts(sent) == ["Be brief.", "Where is A-17?", "", "lost", "It is lost.", "Refund it."]
    assert sent[2]["tool_calls"][0]["name"] == "find_order"
    assert chat.messages[:-1] == list(sent[1:])
    assert chat.turns[1].run.trace.find("turn")[0].messages == list(sent)
    chat.messages[0]["content"] = "changed"
    assert chat.messages[0]["content"] == "Where is A-17?"


async def test_sub_agents_see_nothing_of_it_and_a_router_keeps_the_answer_that_it_gave():
    @create_agent
    async def router(message, again=False):
        if message == "direct":
            return await support(message)
        equip_instruction(f"Which team? {message}")
        await prompt_agent()
        return await support(message)

    chat = await talk(router, model := echo().when("Which").then("billing"), "direct", "sort")
    assert texts(model.calls[-1].messages) == ["Be kind.", "sort"]
    assert texts(chat.messages) == ["direct", "re direct", "Which team? sort", "re sort"]


class Answer(BaseModel):
    text: str


async def test_a_typed_answer_is_kept_as_the_model_wrote_it_without_rejected_attempts():
    @create_agent
    async def typed(message, whole=True):
        equip_instruction(f"Question: {message}")
        answer = await prompt_agent(Answer)
        return answer if whole else answer.text

    chat = await talk(typed, MockModel({"text": 'a "b"'}).sequence("no JSON"), "one")
    assert await chat("two", whole=False) == 'a "b"'
    said = '{"text":"a \\"b\\""}'
    assert texts(chat.messages) == ["Question: one", said, "Question: two", said]
    assert (chat.turns[0].message, chat.turns[0].answer) == ("one", Answer(text='a "b"'))


@pytest.mark.parametrize(
    ("second", "kept"),
    [
        ("Is it good?", ["Hi", "draft"]),
        ("Shorter.", ["Hi\n\nShorter.", "short"]),
        ("Hi. Shorter.", ["Hi. Shorter.", "short"]),
    ],
)
async def test_of_several_generations_the_one_that_gave_the_answer_is_kept(second, kept):
    @create_agent
    async def writer(message, draft=None):
        equip_instruction(second if draft else message)
        reply = await prompt_agent()
        return (draft if reply == "yes" else reply) if draft else reborn(draft=reply)

    model = MockModel("draft").when("good").then("yes").when("Shorter").then("short")
    chat = await talk(writer, model, "Hi", "Hi")
    assert texts(chat.messages) == kept * 2
    assert [texts(call.messages) for call in model.calls[2:]] == [[*kept, "Hi"], [*kept, second]]


async def test_what_an_agent_withholds_from_the_model_is_not_sent_later():
    @create_agent
    async def careful(message):
        equip_instruction(message.replace("4111", "[card]"))
        return await prompt_agent()

    await talk(careful, model := echo(), "My card is 4111.", "Thanks.")
    assert "4111" not in str(model.calls[-1].messages)


async def test_prompt_chat_keeps_its_own_system_message_first():
    @create_agent
    async def by_hand(message):
        return await prompt_chat([{"role": "system", "content": "Rules."}, message])

    await talk(by_hand, model := echo(), "one", "two")
    assert texts(model.calls[-1].messages) == ["Rules.", "one", "re one", "two"]


async def test_a_policy_sees_one_message_and_the_reply_that_it_chose_is_kept():
    @create_agent_policy
    async def best_of_three(runtime):
        assert len(runtime.messages) == 1
        turns = [await execute_validated_turn(runtime, schema=Answer) for _ in range(3)]
        return max((turn.data for turn in turns), key=lambda answer: answer.text)

    @create_agent
    async def picky(message):
        equip_instruction(message)
        return await best_of_three()

    model = MockModel().sequence(*({"text": text} for text in "acbzyx"))
    chat = await talk(picky, model, "one", "two")
    assert texts(chat.messages) == ["one", '{"text":"c"}', "two", '{"text":"z"}']
    assert len(model.calls[-1].messages) == 3


@pytest.mark.parametrize(("runs_tools", "kept"), [(True, ["", "lost"]), (False, [])])
async def test_a_policy_that_ends_on_a_tool_call_leaves_a_history_that_can_be_sent(
    runs_tools, kept
):
    @create_agent_policy
    async def act(runtime):
        turn = await execute_turn(runtime)
        if runs_tools:
            await execute_tools(runtime, turn.tool_calls)
        return "Done."

    @create_agent
    async def actor(message):
        equip_tool(find_order)
        equip_instruction(message)
        return await act()

    chat = await talk(actor, MockModel(calls_tool("find_order", order_id="1")), "go")
    assert texts(chat.messages) == ["go", *kept, "Done."]


async def test_a_failed_or_stopped_turn_leaves_the_history_but_counts_as_spent():
    model = priced().when("fail").then(calls_tool("find_order", order_id="1"), ValueError("down"))
    chat = await talk(support, model.when("wait").then(lambda _: asyncio.Event().wait()), "one")
    with pytest.raises(ValueError, match="down"):
        await chat("fail")
    assert chat.usage.items[0].nano_usd == 2 * 10**9
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(chat("wait"), 0.01)
    await chat("two")
    assert texts(chat.messages) == ["one", "re one", "two", "re two"]


async def test_undo_forget_and_fork_change_only_their_own_chat():
    chat = await talk(support, priced(), "a", "b", "c")
    other = chat.fork(model=(second := priced()))
    chat.undo(2)
    other.forget(other.turns[1])
    await other("d")
    assert texts(chat.messages) == ["a", "re a"]
    assert texts(second.calls[0].messages) == ["Be kind.", "a", "re a", "c", "re c", "d"]
    assert (chat.usage.cost_usd, other.usage.cost_usd) == (3, 1)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda chat: chat.undo(), "Can't undo 1 turn, as the chat has 0 turns"),
        (lambda chat: chat.undo(-1), "0 or more, not -1"),
        (lambda chat: chat.forget(0), "items of chat.turns, not 0"),
        (lambda chat: chat.save("chat.jsonl"), "no turns to save"),
        (lambda chat: support.chat(mood="sad"), "unexpected keyword argument 'mood'"),
        (lambda chat: support.chat(message="hi"), "first parameter takes the message"),
    ],
)
def test_misuse_is_explained(misuse, words):
    with pytest.raises(ChatError, match=words):
        misuse(support.chat())


async def test_messages_sent_at_once_take_turns_and_one_may_give_up_waiting():
    chat = await talk(support, model := echo(delay=0.01))
    sends = [asyncio.create_task(chat(text)) for text in "abc"]
    await asyncio.sleep(0)
    sends[1].cancel()
    with pytest.raises(ChatError, match="still answering"):
        chat.keep_last(0)
    await asyncio.wait(sends)
    assert texts(model.calls[-1].messages) == ["Be kind.", "a", "re a", "c"]


def test_threads_take_turns_too():
    chat = support.fork(model=(model := echo(delay=0.005))).chat()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(chat.run_sync, "abcdefgh"))
    assert [len(call.messages) for call in model.calls] == list(range(2, 18, 2))


async def test_an_agent_that_sends_to_its_own_chat_is_told_so():
    @create_agent
    async def loop(message):
        return await chat(message)

    chat = loop.chat()
    with pytest.raises(ChatError, match="wait for ever"):
        await chat("hi")


async def test_a_cap_around_a_conversation_holds():
    chat = await talk(support, priced())
    with pytest.raises(BudgetExceededError):
        async with run_with(budget=2.5):
            for text in "abc":
                await chat(text)
    assert (len(chat.turns), chat.usage.cost_usd) == (2, 2)


async def test_the_advice_after_an_overflow_works():
    model = echo().when(lambda call: len(call.messages) > 8).then(ContextOverflowError("Too long."))
    chat = await talk(support, model, *"abcd")
    with pytest.raises(ContextOverflowError, match=r"4 earlier turns.* chat\.keep_last\(2\)"):
        await chat("e")
    chat.keep_last(2)
    await chat("e")
    assert texts(chat.messages)[::2] == ["c", "d", "e"]


async def test_a_reply_is_reused_only_after_the_same_history():
    async with run_with() as recorded:
        await talk(support, echo(), "a", "b")
    for first, calls in ("a", 0), ("z", 2):
        async with run_with(snapshot=restore_snapshot(recorded)):
            chat = await talk(support, echo(), first, "b")
        assert chat.usage.call_count == calls
    changes = diff_runs(last_run(), recorded).changes
    assert "earlier messages" in [change.field for change in changes]


async def test_a_saved_turn_has_the_whole_request_with_secrets_masked(tmp_path, monkeypatch):
    async def signed(ctx, next):
        ctx.messages[0]["content"] += " Sign."
        async for event in next():
            yield event

    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-proj-" + "a1B2" * 12)
    chat = await talk(support, augment_model(model := echo(), [signed]), key, "b", "c")
    assert key in str(model.calls[-1].messages)
    last_run().save(tmp_path / "turn.jsonl")
    chat.save(tmp_path / "chat.jsonl")
    for path in tmp_path.glob("*.jsonl"):
        [turn] = load_run(path).trace.find("turn")
        assert texts(turn.messages)[3:] == ["b", "re b", "c"]
        assert texts(turn.added) == ["Sign."] and key not in path.read_text()
