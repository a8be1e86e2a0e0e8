"""On the SDK's aiohttp transport, its fastest. It streams JSON as text, with no partial objects."""

import openai
from agno.agent import Agent
from agno.models.base import Model
from agno.models.openai import OpenAIChat
from agno.models.response import ModelResponse

from tests.benchmarks.frameworks.work import KEY, MODEL, QUESTION, SYSTEM, arguments


def in_process(work):
    text = work.text

    async def ainvoke(self, messages, **_):
        if (step := len(messages) // 2 - 1) == work.tools:
            return ModelResponse(role="assistant", content=text)
        function = {"name": "add", "arguments": arguments(step)}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        return ModelResponse(role="assistant", tool_calls=[call])

    methods = dict.fromkeys(Model.__abstractmethods__) | {"ainvoke": ainvoke}
    return type("InProcess", (Model,), methods)(id="in-process")


def build(work, url, schema):
    client = openai.AsyncOpenAI(
        base_url=url, api_key=KEY, http_client=openai.DefaultAioHttpClient()
    )
    model = OpenAIChat(id=MODEL, async_client=client) if work.over_http else in_process(work)
    options = {"output_schema": schema, "parse_response": False} if schema else {}
    agent = Agent(
        model=model, instructions=SYSTEM, tools=work.functions, telemetry=False, **options
    )

    async def run():
        if not work.over_http:
            return (await agent.arun(QUESTION)).content
        events = agent.arun(QUESTION, stream=True)
        return "".join([e.content or "" async for e in events if e.event == "RunContent"])

    return run
