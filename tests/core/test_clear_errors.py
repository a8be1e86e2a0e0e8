import numpy as np
import pandas as pd
import pytest

from rejelly_nb import create_agent, errors, last_run, map_agent, run_with
from rejelly_nb.models import Text, Usage
from rejelly_nb.policy import (
    create_agent_policy,
    execute_tools,
    execute_turn,
    execute_validated_turn,
    execute_validation,
)
from tests.core.support import asker


@create_agent
async def size(text):
    return len(text)


@pytest.mark.parametrize(
    "apply",
    [
        lambda frame: frame.text.apply(size),
        lambda frame: frame.text.map(size),
        lambda frame: frame.apply(size, axis=1),
        lambda frame: frame.groupby("text").apply(size),
    ],
)
def test_applying_an_agent_to_a_frame_points_to_map_agent(apply):
    with pytest.raises(errors.MissingAwaitError, match=r"await map_agent\(size, data\)"):
        apply(pd.DataFrame({"text": ["a", "bc"]}))


async def test_the_ways_to_run_an_agent_on_a_frame_work():
    texts = pd.Series(["a", "bc"])
    assert list((await map_agent(size, texts)).iloc[:, 0]) == [1, 2]
    assert await texts.pipe(size) == 2


def test_run_sync_may_be_applied():
    assert list(pd.Series(["a", "bc"]).apply(size.run_sync)) == [1, 2]


@pytest.mark.parametrize(
    ("name", "advice"), [("fsat", "Did you mean 'fast'"), ("opnai:gpt", "'openai:gpt'")]
)
async def test_a_name_that_the_registry_lacks_lists_its_names(model, name, advice):
    with pytest.raises(errors.UnknownModelError, match=f"only 'fast', 'smart'.*{advice}"):
        async with run_with(name, {"fast": model, "smart": model}):
            await asker()


@pytest.mark.parametrize(
    "step",
    [
        execute_turn,
        execute_validated_turn,
        lambda messages: execute_tools(messages, []),
        lambda messages: execute_validation(messages, "text"),
    ],
)
async def test_messages_in_place_of_the_runtime_are_refused(agent, step):
    @create_agent_policy
    async def policy(runtime):
        messages = [{"role": "user", "content": "Hi."}]
        with pytest.raises(errors.InvalidPromptRuntimeError, match=r"runtime\.extend\(messages\)"):
            await step(messages)
        return (await execute_turn(runtime.extend(messages))).text

    @agent
    async def talk():
        return await policy()

    assert await talk() == "ok"


class Reporting:
    id = provider = "reporting"

    def __init__(self, **counts):
        self.counts = counts

    async def stream(self, messages, options):
        yield Text("ok")
        yield Usage(**self.counts)


@pytest.mark.parametrize("field", ["prompt_tokens", "reasoning_tokens", "cost_usd"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1, "7"])
async def test_usage_that_is_no_amount_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=f"{field}={value!r}"):
        await asker.fork(model=Reporting(**{field: value}))()
    assert 0 <= last_run().usage.total_tokens < 100


async def test_whole_counts_of_other_types_become_ints():
    await asker.fork(model=Reporting(prompt_tokens=np.int64(3), completion_tokens=2.0))()
    assert repr(last_run().usage.total_tokens) == "5"
