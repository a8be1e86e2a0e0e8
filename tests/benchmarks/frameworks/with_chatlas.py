"""It has no in-process model, and streams JSON as text."""

import chatlas

from tests.benchmarks.frameworks.work import KEY, MODEL, QUESTION, SYSTEM


def build(work, url, schema):
    if not work.over_http:
        return None
    shared = chatlas.ChatOpenAICompletions(model=MODEL, base_url=url, api_key=KEY)
    for function in work.functions:
        shared.register_tool(function)
    provider, tools = shared.provider, shared.get_tools()

    async def run():
        conversation = chatlas.Chat(provider, system_prompt=SYSTEM)  # it keeps its history
        conversation.set_tools(tools)
        pieces = await conversation.stream_async(QUESTION, data_model=schema)
        return "".join([piece async for piece in pieces])

    return run
