"""The CPU of the Anthropic adapter beside the OpenAI one, and what caching saves a job.

See docs/performance.md. The server has a thread of its own, whose CPU is not counted.
"""

import asyncio
import gc
import os
import tempfile
from time import thread_time

import rejelly_nb as rj
from tests.support.anthropic_server import AnthropicServer
from tests.support.caching import APIS, CachingProvider, caching_model, long_text
from tests.support.openai_server import OpenAIServer, Say

ROUNDS = 7
# The tokens of the system prompt, the turns of tools, the words of the answer, and the calls timed.
CASES = {
    "A short call": (0, 0, 20, 100),
    "A reply of 5,000 tokens": (0, 0, 5_000, 5),
    "A system prompt of 3,000 tokens": (3_000, 0, 20, 100),
    "A system prompt of 300,000 tokens": (300_000, 0, 20, 5),
    "A loop of 10 tool calls": (3_000, 10, 20, 10),
    "A loop of 100 tool calls": (3_000, 100, 20, 1),
}


async def look_up(number: int):
    return f"Result {number}. " * 20


@rj.create_agent(max_turn_steps=101)
async def work(row, system, has_tools=False):
    if system:
        rj.equip_system(system)
    if has_tools:
        rj.equip_tool(look_up)
    rj.equip_instruction(f"Ticket {row}: I was charged twice.")
    return await rj.prompt_agent()


def answering(turns, words):
    def reply(request):
        made = str(request.messages).count("Result ") // 20 if turns else 0
        return Say(calls=[("look_up", {"number": made})]) if made < turns else Say("word " * words)

    return reply


async def cpu_of(server, api, tokens, turns, words, calls, **options):
    server.default, system = answering(turns, words), long_text(tokens)
    agent = work.fork(model=caching_model(server, api, **options))
    gc.collect()
    began = thread_time()
    for row in range(calls):
        await agent(row, system, turns > 0)
    server.requests.clear()
    return (thread_time() - began) / calls * 1000


async def compare_cpu(anthropic, openai):
    print("| CPU of | Messages | Responses | Chat Completions | Messages ÷ the lower |")
    print("|---|--:|--:|--:|--:|")
    servers = dict(zip(APIS, (anthropic, openai, openai), strict=True))
    for name, case in CASES.items():
        rounds = [[await cpu_of(servers[api], api, *case) for api in APIS] for _ in range(ROUNDS)]
        best = [min(times) for times in zip(*rounds, strict=True)]
        figures = " | ".join(f"{time:.2f} ms" for time in best)
        print(f"| {name} | {figures} | {best[0] / min(best[1:]):.2f} |", flush=True)


async def compare_bills(server):
    print("\n| 500 rows on | With no cache | With our marks | Share |\n|---|--:|--:|--:|")
    for api in APIS:
        server.default = provider = CachingProvider()
        rows = [{"row": row, "system": long_text(3_000)} for row in range(500)]
        await rj.map_agent(work, rows, model=caching_model(server, api), reuse=False)
        plain, paid = provider.usd_with_no_cache, provider.usd
        print(f"| {api.capitalize()} | ${plain:.3f} | ${paid:.3f} | {paid / plain:.1%} |")


async def main():
    with AnthropicServer() as anthropic, OpenAIServer() as openai:
        await compare_cpu(anthropic, openai)
        await compare_bills(openai)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REJELLY_HOME"] = folder
        asyncio.run(main())
