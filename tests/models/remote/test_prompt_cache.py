"""What is cached, by the bill of a provider that follows the published rules."""

import asyncio
import pickle
import re

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from rejelly_nb import (
    augment_model,
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    estimate,
    expect_validator,
    last_run,
    map_agent,
    prompt_agent,
    prompt_chat,
    reborn,
    run_with,
)
from rejelly_nb.models import OpenAIModel, with_limit
from rejelly_nb.models.remote import prompt_cache
from rejelly_nb.policy import create_agent_policy, execute_turn
from tests.models.helpers import answer, rows, until
from tests.support.anthropic_server import as_checked, check_body, message
from tests.support.caching import APIS, CachingProvider, blocks_of, caching_model, long_text
from tests.support.openai_server import Fail, Raw, Say

RULES = long_text(3_000)
TICKETS = [f"Ticket {number}: I was charged twice." for number in range(500)]


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
def provider(server):
    server.default = CachingProvider()
    return server.default


@pytest.fixture
def model(server, provider, api):
    return caching_model(server, api)


@create_agent
async def triage(text, system=RULES, tools=()):
    equip_system(system)
    equip_instruction(text)
    for tool in tools:
        equip_tool(tool)
    return await prompt_agent()


def rows_of(systems, texts=TICKETS):
    return [{"text": text, "system": system} for system, text in zip(systems, texts, strict=False)]


def calling_until(results):
    def reply(request):
        made = str(request.body).count("'RESULT")
        return Say(calls=[("look_up", {})]) if made < results else Say("OK")

    return CachingProvider(reply)


def look_up():
    return "RESULT " + long_text(500)


async def test_500_rows_with_one_system_prompt_cost_under_a_fifth(model, provider):
    await map_agent(triage, TICKETS, model=model, concurrency=50)
    assert provider.writes == [3_000] and provider.reads == [3_000] * 499
    assert last_run().usage.cost_usd == pytest.approx(provider.usd)
    assert provider.usd < provider.usd_with_no_cache / 8


async def test_the_rows_leave_together_once_the_first_reply_has_begun(server, model):
    server.default = CachingProvider(seconds_to_begin=0.2)  # long enough to overlap when busy
    await map_agent(triage, TICKETS[:9], model=model, concurrency=9)
    assert server.most_active > 4


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"budget": 0.05}])
async def test_rows_that_go_one_by_one_or_under_a_cap_write_once(model, provider, options):
    await map_agent(triage, TICKETS[:12], model=model, **options)
    assert provider.writes == [3_000] and len(provider.reads) >= 10


async def test_a_lone_call_writes_nothing_however_often_it_is_run(model, provider):
    for _ in range(5):
        await triage.fork(model=model)("Hello")
    await map_agent(triage, ["A job of one row"], model=model)
    assert provider.calls[0][0] > 3_000 and not provider.writes


async def test_rows_that_share_nothing_write_nothing_and_wait_for_nobody(server, model):
    server.default = provider = CachingProvider(seconds_to_begin=0.1)
    data = rows_of([f"{number} {RULES}" for number in range(8)])
    for _ in range(3):
        await map_agent(triage, data, model=model, reuse=False)
    assert not provider.writes and server.most_active > 4


async def test_a_short_prompt_is_sent_as_it_is(server, model):
    await map_agent(triage, rows_of(["Be kind."] * 3), model=model)
    assert not any("cache" in str(request.body) for request in server.requests)


async def test_the_fixed_lines_of_a_template_are_cached_and_no_text_changes(
    server, model, provider
):
    texts = [f"{RULES}\nTicket: {ticket}" for ticket in TICKETS[:10]]
    await map_agent(triage, rows_of(["Be kind."] * 10, texts), model=model)
    assert len(provider.writes) == 1 and len(provider.reads) == 9
    assert min(provider.reads) > 2_850
    sent = [[text for _, text, _ in blocks_of(request.body)] for request in server.requests]
    assert {"".join(blocks) for blocks in sent} == {f"Be kind.{text}" for text in texts}


async def test_each_document_that_several_rows_ask_about_is_written_once(model, provider):
    texts = [[long_text(2_000, topic), f"Question {n}"] for topic in "abc" for n in range(4)]

    @create_agent
    async def ask(number: int):
        return await triage(texts[number])

    await map_agent(ask, range(12), model=model)
    assert sorted(provider.writes) == [2_000, 2_000, 5_000]


async def test_pairs_of_rows_stop_writing_what_no_third_row_reads(model, provider):
    data = rows_of([f"{number // 2} {RULES}" for number in range(40)])
    await map_agent(triage, data, model=model, concurrency=1)
    assert len(provider.writes) < 8


@pytest.mark.parametrize(("drafts", "writes", "reads"), [(1, 0, 0), (3, 1, 1)])
async def test_a_reborn_agent_writes_what_its_generations_share(
    model, provider, drafts, writes, reads
):
    @create_agent(model=model)
    async def revise(draft=1):
        equip_system(RULES)
        equip_instruction(f"Write draft {draft}.")
        text = await prompt_agent()
        return text if draft == drafts else reborn(draft=draft + 1)

    await revise()
    assert (len(provider.writes), len(provider.reads)) == (writes, reads)


async def test_calls_that_are_gathered_or_made_in_a_loop_share_their_prefix(model, provider):
    agent = triage.fork(model=model)
    await asyncio.gather(*map(agent, TICKETS[:4]))
    assert (len(provider.writes), len(provider.reads)) == (1, 3)
    for ticket in TICKETS[:6]:
        await agent(ticket, long_text(3_000, "refunds"))
    assert (len(provider.writes), len(provider.reads)) == (2, 6)


async def test_a_lone_call_that_uses_none_of_its_tools_writes_nothing(model, provider):
    for _ in range(3):
        await triage.fork(model=model)("Hello", tools=[look_up])
    assert provider.calls[0][0] > 3_000 and not provider.writes


async def test_a_lone_call_with_examples_writes_nothing(model, provider):
    call = {"id": "call_1", "name": "look_up", "arguments": {}}
    examples = [
        "An example",
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Its result"},
        {"role": "assistant", "content": "Its answer"},
    ]
    await answer(model, [*examples, RULES], tools=[look_up])
    assert provider.calls[0][0] > 3_000 and not provider.writes


async def test_500_rows_that_use_none_of_their_tools_write_only_what_they_share(model, provider):
    @create_agent
    async def ask(text):
        return await triage(text, tools=[look_up])

    await map_agent(ask, TICKETS, model=model, concurrency=50)
    assert len(provider.writes) == 1 and provider.usd < provider.usd_with_no_cache / 8


@pytest.mark.parametrize("system", [RULES, "Be kind."], ids=["long start", "short start"])
async def test_a_tool_loop_is_cached_from_its_first_result(server, model, system):
    def look_up():
        return "RESULT " + long_text(1_500)

    server.default = provider = calling_until(4)
    await triage.fork(model=model)("Hello", system, tools=[look_up])
    sizes = [sum(counts) for counts in provider.calls]
    assert provider.reads == sizes[1:-1] and len(sizes) == 5 and not provider.calls[0][2]


async def test_an_agent_that_has_called_its_tools_is_cached_from_its_first_turn(server, model):
    server.default = provider = calling_until(2)
    for topic in ("billing", "refunds"):
        provider.calls.clear()
        await triage.fork(model=model)("Hello", long_text(3_000, topic), tools=[look_up])
    assert provider.reads == [sum(counts) for counts in provider.calls[:-1]]


async def test_a_job_learns_that_its_last_turn_is_never_continued(server, model):
    server.default = provider = calling_until(1)

    @create_agent
    async def research(text):
        return await triage(text, tools=[look_up])

    await map_agent(research, TICKETS[:20], model=model, concurrency=1)
    (_, first_read, first_written), (_, second_read, second_written) = provider.calls[-2:]
    assert first_read >= 3_000 and second_read == first_read + first_written
    assert first_written and not second_written


@create_agent
async def talk(history, system=RULES):
    equip_system(system)
    return await prompt_chat(history)


@pytest.mark.parametrize("earlier", [[], ["Hi", {"role": "assistant", "content": "Hello"}]])
async def test_a_conversation_is_cached_from_its_second_turn_here(model, provider, earlier):
    history = [*earlier]
    for number in range(5):
        history += [f"Question {number}"]
        history += (await talk.fork(model=model)(history)).delta
    assert provider.reads == [sum(counts) for counts in provider.calls[1:-1]]


async def test_finished_conversations_that_are_judged_in_bulk_are_not_written(model, provider):
    history = ["Hi", {"role": "assistant", "content": "Hello"}, "Was that polite?"]
    data = [{"history": history, "system": f"{number} {RULES}"} for number in range(8)]
    await map_agent(talk, data[:4], model=model, concurrency=1)
    await asyncio.gather(*(talk.fork(model=model)(**row) for row in data[4:]))
    assert len(provider.calls) == 8 and not provider.writes


async def test_a_rejected_answer_starts_no_conversation(model, provider):
    @create_agent(model=model)
    async def classify():
        equip_instruction(RULES)
        expect_validator(lambda _: len(provider.calls) > 1)
        return await prompt_agent()

    await classify()
    assert len(provider.calls) == 2 and not provider.writes


async def test_a_policy_can_say_that_it_will_send_its_messages_again(model, provider):
    @create_agent_policy
    async def reconsider(runtime):
        draft = await execute_turn(runtime, will_resend=True)
        return await execute_turn(runtime.extend([draft.message, "Are you sure?"]))

    @create_agent(model=model)
    async def careful():
        equip_instruction(RULES)
        await reconsider()

    await careful()
    assert provider.reads == [3_000]


async def test_tools_are_cached_alone_if_each_row_has_its_own_system_prompt(server, provider):
    def search(): ...

    search.__doc__ = RULES

    @create_agent(model=caching_model(server, "messages"))
    async def ask(text):
        return await triage("Hello", text, [search])

    await map_agent(ask, TICKETS[:5])
    assert len(provider.reads) == 4 and min(provider.reads) > 2_000


async def test_if_the_first_request_fails_another_writes_in_its_place(server, model, provider):
    server.script(Fail(500))
    frame = await map_agent(triage, TICKETS[:6], model=model)
    assert set(frame["run_status"]) == {"ok"} and provider.writes == [3_000]


async def test_stalled_requests_hold_the_others_only_so_long(server, model, monkeypatch):
    monkeypatch.setattr(prompt_cache, "_LONGEST_WAIT_SECONDS", 0.25)
    server.default = Raw(then="hang")
    job = asyncio.create_task(map_agent(triage, TICKETS[:60], model=model, concurrency=60))
    await until(lambda: len(server.requests) == 60)
    job.cancel()
    await asyncio.wait([job])


async def test_hidden_thinking_shows_that_a_reply_has_begun(claude):
    begun = message({"type": "redacted_thinking", "data": "sealed"}).blocks[:2]
    claude.script(Raw(begun, then="hang"))
    job = asyncio.create_task(map_agent(triage, TICKETS[:3], model=claude.model()))
    await until(lambda: len(claude.requests) == 3)
    job.cancel()
    await asyncio.wait([job])


async def test_calls_that_are_cancelled_while_they_wait_cost_nothing(server, model, provider):
    server.script(Raw(then="hang"))
    async with run_with(model=model) as run:
        calls = asyncio.gather(*map(triage, TICKETS[:4]), return_exceptions=True)
        await until(lambda: server.requests)
        calls.cancel()
        await asyncio.wait([calls])
        assert calls.exception()
    assert sorted(bool(row["prompt_tokens"]) for row in rows(run)) == [False] * 3 + [True]
    await map_agent(triage, TICKETS[:4], model=model)
    assert len(provider.reads) == 3


async def test_a_prefix_that_has_expired_is_not_marked_for_a_lone_call(model, monkeypatch):
    await map_agent(triage, TICKETS[:3], model=model)
    now = prompt_cache.monotonic
    monkeypatch.setattr(prompt_cache, "monotonic", lambda: now() + 2_000)
    await triage.fork(model=model)("A lone call, much later")
    assert not last_run().usage.tokens.cache_read_tokens


async def test_the_prompt_that_middleware_makes_is_what_is_cached(model, provider):
    async def add_rules(ctx, next):
        ctx.messages = [{"role": "system", "content": RULES}, ctx.messages[-1]]
        async for event in next():
            yield event

    wrapped = augment_model(model, [with_limit(concurrency=3), add_rules])
    await map_agent(triage, rows_of(["Short."] * 8), model=wrapped)
    assert provider.writes == [3_000] and len(provider.reads) >= 6


async def test_marks_are_no_part_of_a_stored_replys_key(server, api, provider):
    await map_agent(triage, TICKETS[:4], model=caching_model(server, api, prompt_cache=False))
    assert not provider.reads and "cache" not in str(server.requests[0].body)
    await map_agent(triage, TICKETS[:6], model=caching_model(server, api))
    assert len(provider.calls) == 6


async def test_a_server_that_refuses_marks_gets_none(server, model, provider):
    refusal = Fail(400, "Unknown parameter: cache_control or prompt_cache_options.")
    server.default = lambda request: refusal if "cache" in str(request.body) else provider(request)
    frame = await map_agent(triage, TICKETS[:4], model=model)
    assert set(frame["run_status"]) == {"ok"} and len(server.requests) < 9


async def test_a_users_own_setting_replaces_our_marks(server, provider):
    hour = {"type": "ephemeral", "ttl": "1h"}
    await map_agent(
        triage, TICKETS[:3], model=caching_model(server, "messages", cache_control=hour)
    )
    assert [str(request.body).count("cache_control") for request in server.requests] == [1] * 3


@pytest.mark.parametrize(
    ("name", "is_marked"),
    [("gpt-5.6-sol", True), ("gpt-6.2-astra", True), ("gpt-5.5", False), ("gpt-35-turbo", False)],
)
async def test_only_openais_newer_models_take_marks(server, name, is_marked):
    await answer(OpenAIModel(name, base_url=server.url), RULES)
    assert ("prompt_cache_options" in server.requests[0].body) == is_marked


async def test_calls_that_start_a_pass_of_the_loop_apart_share_one_write(
    model, provider, monkeypatch
):
    yields = iter([False, True])
    monkeypatch.setattr("rejelly_nb.core.agents.invocation.is_time_to_yield", lambda: next(yields))
    await asyncio.gather(*map(triage.fork(model=model), "ab"))
    assert len(provider.writes) == 1


async def test_marked_bodies_fit_each_sdks_types(server, model, api):
    server.default = calling_until(2)
    agent = triage.fork(model=pickle.loads(pickle.dumps(model)))
    await asyncio.gather(*(agent(RULES + text, tools=[look_up]) for text in "ab"))
    types = {"chat": CompletionCreateParamsStreaming, "responses": ResponseCreateParamsStreaming}
    checker = api in types and TypeAdapter(types[api])
    for request in server.requests:
        assert any(is_marked for _, _, is_marked in blocks_of(request.body))
        if checker:
            assert as_checked(checker, request.body) == request.body
        else:
            check_body(request.body)


async def test_views_say_what_share_of_the_prompts_was_cached(model):
    frame = await map_agent(triage, TICKETS[:10], model=model)
    assert "89% of prompt tokens were cached" in frame.attrs["summary"]
    await triage.fork(model=model)("Hello")
    assert "99% of prompt tokens were cached" in last_run()._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_an_estimate_counts_the_first_write_once(server, provider, concurrency):
    model = caching_model(server, "messages")
    for _ in range(2):  # the second time, the pilot's replies are reused
        guess = await estimate(triage, TICKETS[:200], 10, model=model, concurrency=concurrency)
        assert guess.cached_share == pytest.approx(0.99, abs=0.01)
        assert re.search("Cached  9[89]% of prompt tokens", repr(guess))
    await map_agent(triage, TICKETS[:200], model=model, concurrency=50)
    assert guess.cost_usd == pytest.approx(provider.usd, rel=0.02)
