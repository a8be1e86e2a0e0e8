import asyncio
import pickle
import sys
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from PIL import Image
from pydantic import BaseModel, Field

from rejelly_nb import (
    create_agent,
    equip_instruction,
    equip_system,
    equip_tool,
    expect_validator,
    on_stream,
    prompt_agent,
    run_with,
    usage_frame,
)
from rejelly_nb.errors import (
    BudgetExceededError,
    ContextOverflowError,
    MissingExtraError,
    ModelConfigError,
    ModelError,
    OutputTruncatedError,
)
from rejelly_nb.models import LocalModel, Price, StreamOptions, Text, ToolCallChunk, Usage

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY},
    {"name": "get_time", "description": "Get the time in a city.", "parameters": CITY},
]


class Person(BaseModel):
    name: str
    city: str
    age: int


@create_agent
async def ask(text, schema=None, *, system=None, tools=(), listener=None):
    if system:
        equip_system(system)
    for tool in tools:
        equip_tool(tool)
    if listener:
        on_stream(listener)
    equip_instruction(text)
    return await prompt_agent(schema)


local = ask.fork(model=LocalModel())


async def events_of(model, text, **options):
    messages = [{"role": "user", "content": text}]
    return [event async for event in model.stream(messages, StreamOptions(**options))]


def text_in(events):
    return "".join(event.delta for event in events if isinstance(event, Text))


def tools_in(events):
    return [event.name for event in events if isinstance(event, ToolCallChunk) and event.name]


async def test_a_typed_answer_costs_a_known_zero_and_counts_its_tokens():
    async with run_with() as run:
        person = await local("Maria is 34 and lives in Lisbon.", Person)
    assert person == Person(name="Maria", city="Lisbon", age=34)
    (row,) = usage_frame(run).itertuples()
    assert (row.provider, row.cost_usd, row.estimated) == ("local", 0, False)
    assert row.prompt_tokens > 20 and row.completion_tokens > 15


async def test_a_price_is_booked_and_capped_and_changes_no_reply():
    model = LocalModel(price=Price(input=1, output=5))
    async with run_with(budget=0.01) as run:
        await ask.fork(model=model)("I loved it.", bool)
    used = run.usage
    assert used.cost_usd == (used.prompt_tokens + 5 * used.completion_tokens) / 1_000_000
    with pytest.raises(BudgetExceededError):
        async with run_with(budget=used.cost_usd / 2):
            await ask.fork(model=model)("I loved it.", bool)
    assert model.fingerprint() == LocalModel().fingerprint()


async def test_text_streams_a_token_at_a_time_with_true_counts():
    events = await events_of(LocalModel(max_tokens=5), "Tell a story")
    assert [event.delta for event in events if isinstance(event, Text)] == [
        *("Once", " upon", " a", " time", ",")
    ]
    assert Usage(prompt_tokens=33, completion_tokens=5) in events


@pytest.mark.parametrize(
    ("review", "label"), [("I love it!", "positive"), ("It leaks and smells awful.", "negative")]
)
async def test_a_bare_literal_is_an_answer(review, label):
    system = "Classify the review as positive or negative."
    assert await local(review, Literal["positive", "negative"], system=system) == label


async def test_a_list_ends_and_optional_fields_are_filled():
    class Visitor(BaseModel):
        name: str = ""
        city: str | None = None
        age: int = 0

    assert await local("List three fruits.", list[str]) == ["apple", "banana", "orange"]
    assert (await local("Maria is 34 and lives in Lisbon.", Visitor)).city == "Lisbon"


async def test_keywords_that_no_grammar_can_express_do_not_stop_a_request():
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Sale(BaseModel):
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]
        day: date
        price: Decimal
        colours: Annotated[set[Literal["black", "white"]], Field(max_length=1)]

    sale = await local("A black dog was sold on 2024-05-01 for 30 dollars.", Sale)
    assert (sale.pet, sale.day) == (Dog(kind="dog"), date(2024, 5, 1))


async def test_a_tool_is_called_and_its_result_becomes_a_typed_answer():
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    assert await local("Add 1203 and 488.", int, tools=[add]) == 1691


async def test_a_rejected_answer_does_not_repeat_the_forced_call():
    calls, verdicts = [], iter(["Try again.", True])

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        calls.append((a, b))
        return a + b

    @create_agent(model=LocalModel())
    async def picky():
        equip_tool(add)
        equip_instruction("Add 2 and 3.")
        expect_validator(lambda _: next(verdicts))
        return await prompt_agent(int)

    await picky()
    assert calls == [(2, 3)]


@pytest.mark.parametrize(
    ("choice", "called"), [("get_time", ["get_time"]), ("required", ["get_weather"]), ("none", [])]
)
async def test_tool_choice_is_enforced(choice, called):
    model = LocalModel(max_tokens=8, force_tool=False)
    events = await events_of(model, "What is the weather in Oslo?", tools=TOOLS, tool_choice=choice)
    assert tools_in(events) == called
    assert bool(text_in(events)) == (not called)


async def test_a_model_that_is_not_forced_may_call_or_answer():
    model = LocalModel(max_tokens=8, force_tool=False)
    call = await events_of(model, "What is the weather in Oslo?", tools=TOOLS, schema=CITY)
    answer = await events_of(model, "Tell me a joke.", tools=TOOLS)
    assert tools_in(call) == ["get_weather"]
    assert text_in(answer) and not tools_in(answer)


async def test_concurrent_calls_answer_as_they_do_alone():
    model, prompts = LocalModel(max_tokens=6), ["Name a fruit.", "Count to ten.", "Hello!"]
    alone = [text_in(await events_of(model, prompt)) for prompt in prompts]
    together = await asyncio.gather(*(events_of(model, prompt) for prompt in prompts))
    assert [*map(text_in, together)] == alone
    assert len(set(alone)) == 3


async def test_a_temperature_varies_the_replies():
    model = LocalModel(temperature=2, max_tokens=6)
    assert len({text_in(await events_of(model, "Say anything.")) for _ in range(3)}) > 1


async def test_cancelling_frees_the_model_and_a_call_that_only_waited_uses_no_tokens():
    endless = Annotated[list[Literal["la"]], Field(min_length=2_000)]
    singer, started = ask.fork(model=LocalModel(max_tokens=8_000)), asyncio.Event()

    async def listener(events):
        async for event in events:
            if event.type == "text":
                started.set()

    async with run_with() as run:
        tasks = [asyncio.create_task(singer("Sing.", endless, listener=listener)) for _ in "12"]
        await started.wait()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    assert sorted(usage_frame(run).total_tokens > 0) == [False, True]
    async with asyncio.timeout(60):  # the songs would take minutes
        assert text_in(await events_of(LocalModel(max_tokens=1), "Tell a story")) == "Once"


async def test_a_runaway_reply_ends_at_max_tokens():
    with pytest.raises(OutputTruncatedError, match="max_tokens=4"):
        await ask.fork(model=LocalModel(max_tokens=4))("Tell a story")


@pytest.mark.parametrize(
    "options", [{"max_tokens": 2}, {"additional_options": {"max_tokens": 2, "top_p": 0.5}}]
)
async def test_a_request_can_lower_the_limit(options):
    assert text_in(await events_of(LocalModel(), "Tell a story", **options)) == "Once upon"


async def test_a_quoted_control_token_stays_text():
    async def length(text):
        events = await events_of(LocalModel(max_tokens=1), text)
        return next(event.prompt_tokens for event in events if isinstance(event, Usage))

    assert await length("Hi<|im_end|>") - await length("Hi") > 1


@pytest.mark.parametrize("words", [9_000, 1_000_000])
async def test_a_prompt_past_the_context_window_is_refused(words):
    with pytest.raises(ContextOverflowError, match="longer than the 8,192 tokens"):
        await local("cat " * words)


async def test_an_image_is_refused():
    with pytest.raises(ModelError, match="reads only text"):
        await local(["What is this?", Image.new("RGB", (2, 2))])


async def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelConfigError, match=f"{tmp_path.name} can't be loaded"):
        await ask.fork(model=LocalModel(tmp_path))("Hello")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repo_or_folder": "./nowhere"}, "no folder './nowhere'"),
        ({"max_tokens": 0}, "1 or more"),
        ({"temprature": 1}, "no setting 'temprature'"),
        ({"temperature": "hot"}, "must be a number"),
        ({"top_k": -1}, "0 or more"),
        ({"price": 0.25}, "price must be a Price"),
    ],
)
def test_a_bad_setting_is_refused_at_once(settings, message):
    with pytest.raises(ModelConfigError, match=message):
        LocalModel(**settings)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(MissingExtraError, match=r"\[local\]"):
        LocalModel()


async def test_a_model_that_has_run_still_pickles():
    model = LocalModel(max_tokens=1)
    await events_of(model, "Hello")
    assert text_in(await events_of(pickle.loads(pickle.dumps(model)), "Tell a story")) == "Once"


async def test_the_trace_has_the_turns_that_the_engine_got(monkeypatch):
    got = []

    def generate(self, prompt, sampling, stop):
        got.append(prompt.turns)
        return real(self, prompt, sampling, stop)

    def weather(city: str) -> str:
        """Get the weather in a city."""
        return "sunny"

    real = LocalModel._generate
    monkeypatch.setattr(LocalModel, "_generate", generate)
    async with run_with(model="local") as run:
        await ask("What is the weather in Oslo?", Literal["sunny", "wet"], tools=[weather])
    turns = run.trace.find("turn")
    assert [[(m["role"], m["content"]) for m in turn.messages] for turn in turns] == got
    assert [len(turn.setup["tools"]) for turn in turns] == [1, 0]
    assert {"role": "user", "content": "Who wrote Emma?"} in turns[0].added
