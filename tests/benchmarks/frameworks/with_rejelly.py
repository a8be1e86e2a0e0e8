"""Streaming to a consumer, with validation, tracing and list prices: all as users get it."""

import rejelly_nb as rj
from rejelly_nb import models
from tests.benchmarks.frameworks.work import KEY, MODEL, MOST_TURNS, QUESTION, SYSTEM, arguments


class InProcess:
    id = provider = "in-process"

    def __init__(self, work):
        self.tools, self.text = work.tools, work.text
        self.calculate_cost = models.Price(input=0.25, output=2).cost

    async def stream(self, messages, options):
        if (step := len(messages) // 2 - 1) < self.tools:
            yield models.ToolCallChunk(0, f"call_{step}", "add", arguments(step))
        else:
            yield models.Text(self.text)
        yield models.Usage(40, 10)


def build(work, url, schema):
    hosted = {"provider": "openai", "api": "chat", "base_url": url, "api_key": KEY}
    model = models.OpenAIModel(MODEL, **hosted) if work.over_http else InProcess(work)

    @rj.create_agent(model=model, max_turn_steps=MOST_TURNS)
    async def agent(seen):
        async def follow(events):
            async for event in events:
                if event.type == ("structured_data" if schema else "text"):
                    seen.append(event)

        if work.over_http:
            rj.on_stream(follow)
        rj.equip_system(SYSTEM)
        rj.equip_instruction(QUESTION)
        for function in work.functions:
            rj.equip_tool(function)
        return await rj.prompt_agent(schema)

    async def run():
        answer = await agent(seen := [])
        assert seen or not work.over_http
        return answer

    return run
