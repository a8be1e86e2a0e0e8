"""It gives partial objects, at its default pace of one every 100 ms."""

from pydantic_ai import Agent, NativeOutput, TextPart, ToolCallPart, UsageLimits
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.benchmarks.frameworks.work import KEY, MODEL, MOST_TURNS, QUESTION, SYSTEM, arguments


def build(work, url, schema):
    text, limits = work.text, UsageLimits(request_limit=MOST_TURNS)

    async def in_process(history, _):
        if (step := len(history) // 2) == work.tools:
            return ModelResponse([TextPart(text)])
        return ModelResponse([ToolCallPart("add", arguments(step), f"call_{step}")])

    hosted = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key=KEY))
    agent = Agent(
        hosted if work.over_http else FunctionModel(in_process),
        instructions=SYSTEM,
        tools=work.functions,
        output_type=NativeOutput(schema) if schema else str,
    )

    async def run():
        if not work.over_http:
            return (await agent.run(QUESTION, usage_limits=limits)).output
        async with agent.run_stream(QUESTION, usage_limits=limits) as stream:
            if schema:
                return [partial async for partial in stream.stream_output()][-1]
            pieces = stream.stream_text(delta=True, debounce_by=None)
            return "".join([piece async for piece in pieces])

    return run
