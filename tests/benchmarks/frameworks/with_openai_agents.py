"""With its tracing off, as that uploads. It streams JSON as text."""

import agents
import openai
from agents.testing.model import assistant_message, function_call

from tests.benchmarks.frameworks.work import KEY, MODEL, MOST_TURNS, QUESTION, SYSTEM, arguments

agents.set_trace_processors([])
agents.set_tracing_disabled(True)


class InProcess(agents.Model):
    stream_response = None

    def __init__(self, work):
        self.tools, self.text = work.tools, work.text

    async def get_response(self, system_instructions, input, *_, **__):
        if (step := len(input) // 2) == self.tools:
            output = assistant_message(self.text)
        else:
            output = function_call("add", arguments(step), call_id=f"call_{step}")
        return agents.ModelResponse([output], agents.Usage(), None)


def build(work, url, schema):
    client = openai.AsyncOpenAI(
        base_url=url, api_key=KEY, http_client=openai.DefaultAioHttpClient()
    )
    model = agents.OpenAIChatCompletionsModel(MODEL, client) if work.over_http else InProcess(work)
    tools = [*map(agents.function_tool, work.functions)]
    agent = agents.Agent("agent", instructions=SYSTEM, model=model, tools=tools, output_type=schema)

    async def run():
        if not work.over_http:
            return (await agents.Runner.run(agent, QUESTION, max_turns=MOST_TURNS)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MOST_TURNS)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run
