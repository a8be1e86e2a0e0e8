"""What a cap does to a job's time and bill, on a provider that keeps its own bill.

    python -m tests.benchmarks.caps [local] [dask] [peers]

`peers` needs the packages in frameworks/peers.txt. Run it on an idle machine.
"""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout, suppress
from typing import Literal
from urllib.request import urlopen

import numpy as np
from aiohttp import web
from pydantic import BaseModel

from rejelly_nb import create_agent, equip_instruction, map_agent, prompt_agent
from rejelly_nb.models import OpenAIModel
from tests.support.billing import ANSWER, PRICE, Provider, order
from tests.support.openai_server import event
from tests.support.programs import free_port

ROWS, AT_ONCE, LATENCY, ROUNDS = 2_000, 200, 0.2, 3
TICKET = "I was charged twice for my order, please look into it. " * 7
_LENGTHS = np.random.default_rng(0).lognormal(np.log(300), 1, ROWS).astype(int) + 1
JOBS = {
    "labels": [order(n, text=TICKET) for n in range(ROWS)],
    "log-normal": [order(n, int(k), hidden=True, text=TICKET) for n, k in enumerate(_LENGTHS)],
    "20,000 tokens": [order(n, 20_000, hidden=True, text=TICKET) for n in range(ROWS)],
}
QUIET = {"TQDM_DISABLE": "1", "DO_NOT_TRACK": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


class Triage(BaseModel):
    team: Literal["billing", "shipping"]


@create_agent
async def triage(ticket: str) -> Triage:
    equip_instruction(ticket)
    return await prompt_agent(Triage)


def serve(port):
    provider = Provider()

    async def reply(request):
        body = await request.json()
        if not body.get("stream"):  # as the peers ask, who have no cap to test
            await asyncio.sleep(LATENCY)
            message = {"role": "assistant", "content": ANSWER}
            choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
            usage = {"prompt_tokens": 120, "completion_tokens": 8, "total_tokens": 128}
            head = {"id": "x", "created": 1, "model": "m", "object": "chat.completion"}
            return web.json_response(head | {"choices": choices, "usage": usage})
        chunks, _ = provider.write(body["messages"][-1]["content"], body.get("max_tokens"))
        await asyncio.sleep(LATENCY)
        return web.Response(body=b"".join(map(event, chunks)), content_type="text/event-stream")

    async def bill(request):
        return web.json_response({"usd": provider.usd, "calls": provider.asked.total()})

    app = web.Application()
    app.add_routes([web.post("/chat/completions", reply), web.get("/bill", bill)])
    web.run_app(app, host="127.0.0.1", port=int(port), print=None, backlog=2048)


def ours(url, budget, client=None):
    model = OpenAIModel("m", base_url=url, price=PRICE)

    def run(rows):
        options = {"concurrency": AT_ONCE, "budget": budget, "client": client}
        out = asyncio.run(map_agent(triage, rows, model=model, **options))
        return int(out.team.eq("billing").sum())

    return run


def chatlas(url):
    import chatlas

    def run(rows):
        chat = chatlas.ChatOpenAICompletions(model="m", base_url=url, api_key="k")
        asked = chatlas.parallel_chat_structured(chat, rows, Triage, max_active=AT_ONCE, rpm=10**7)
        return sum(result.data.team == "billing" for result in asyncio.run(asked))

    return run


def dspy(url):
    import dspy

    model = dspy.LM("openai/m", model_type="chat", api_base=url, api_key="k")
    dspy.configure(lm=model, adapter=dspy.JSONAdapter())
    predict = dspy.Predict("ticket -> team")

    def run(rows):
        examples = [dspy.Example(ticket=row).with_inputs("ticket") for row in rows]
        found = predict.batch(examples, num_threads=AT_ONCE, disable_progress_bar=True)
        return sum(each.team == "billing" for each in found)

    return run


def run_here(who, url, job, budget, scheduler, is_cold):
    """One job in this process, after one row that loads what the library needs.

    If it `is_cold`, that row goes to another model, so that the cap knows nothing of the replies.
    """
    with ExitStack() as stack:
        client, report = None, sys.stdout
        stack.enter_context(redirect_stdout(io.StringIO()))  # the peers draw progress there
        if scheduler:
            from distributed import Client

            client = stack.enter_context(Client(scheduler))
        run = ours(url, budget, client) if who == "ours" else globals()[who](url)
        if is_cold:
            free = OpenAIModel("warm", base_url=url, price=PRICE)
            asyncio.run(map_agent(triage, [order(-1, 1)], model=free, client=client, reuse=False))
        else:
            run([order(-1, text=TICKET)])
        print(file=report, flush=True)
        wall, cpu = time.perf_counter(), time.process_time()
        with suppress(KeyboardInterrupt):
            answered = run(JOBS[job])
            taken = time.perf_counter() - wall, time.process_time() - cpu
            print(json.dumps([answered, *taken]), file=report)


class Bench:
    """Each job runs in a new process, with an empty store unless it is given one."""

    def __init__(self, url, scheduler=None):
        self.url, self.scheduler = url, scheduler

    def bill(self):
        with urlopen(f"{self.url}/bill") as response:
            return json.load(response)

    def run(self, job, budget=None, who="ours", home=None, stop=None, is_cold=True):
        """The rows that were answered, the seconds, the seconds of CPU and the dollars billed."""
        arguments = json.dumps([who, self.url, job, budget, self.scheduler, is_cold])
        command = [sys.executable, "-m", __spec__.name, "--run", arguments]
        with tempfile.TemporaryDirectory() as empty:
            homes = dict.fromkeys(["REJELLY_HOME", "DSPY_CACHEDIR"], home or empty)
            options = {"env": os.environ | QUIET | homes, "stdout": subprocess.PIPE, "text": True}
            with subprocess.Popen(command, **options) as process:
                process.stdout.readline()
                before = self.bill()
                while stop and self.bill()["calls"] < before["calls"] + ROWS // 4:
                    time.sleep(0.01)
                if stop:
                    process.send_signal(stop)
                result = json.loads(process.stdout.read() or "[0, 0, 0]")
        return *result, self.bill()["usd"] - before["usd"]

    def median(self, *arguments, **options):
        return np.median([self.run(*arguments, **options) for _ in range(ROUNDS)], axis=0)


def measure_caps(bench):
    for job in JOBS:
        _, free_seconds, _, cost = bench.median(job)
        answered, seconds, cpu, billed = bench.median(job, 3 * cost)
        assert answered == ROWS
        print(
            f"{job}, capped at 3 times its ${cost:.2f}: {seconds:.2f} s against {free_seconds:.2f} "
            f"s ({seconds / free_seconds:.2f}x), {cpu / ROWS * 1e6:.0f} µs of CPU a row, "
            f"bill {billed / cost - 1:+.2%}"
        )
        answered, _, _, billed = bench.run(job, cost / 3)
        print(f"  capped at a third: {billed / cost * 3:.1%} of it used, {answered} answers")
        for stop in signal.SIGINT, signal.SIGKILL:
            with tempfile.TemporaryDirectory() as home:
                *_, first = bench.run(job, 3 * cost, home=home, stop=stop)
                answered, _, _, second = bench.run(job, 3 * cost, home=home)
            print(f"  after {stop.name}: {answered} answers, bill {(first + second) / cost:.2f}x")


def measure_peers(bench):
    _, seconds, _, _ = bench.median("labels", 3 * bench.run("labels")[-1], is_cold=False)
    for who in "chatlas", "dspy":
        answered, theirs, cpu, _ = bench.median("labels", who=who, is_cold=False)
        assert answered == ROWS
        print(
            f"{who}, with no cap: {theirs:.1f} s, {theirs / seconds:.1f}x our capped {seconds:.1f} "
            f"s, {cpu / ROWS * 1e6:.0f} µs of CPU a row"
        )


def measure_on_dask(url):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        measure_caps(Bench(url, cluster.scheduler_address))


def main(cases):
    port = str(free_port())
    with subprocess.Popen([sys.executable, "-m", __spec__.name, "--serve", port]) as server:
        try:
            bench = Bench(f"http://127.0.0.1:{port}")
            while server.poll() is None:
                with suppress(OSError):
                    bench.bill()
                    break
                time.sleep(0.1)
            for case in cases or ("local", "dask", "peers"):
                print(f"# {case}")
                if case == "dask":
                    measure_on_dask(bench.url)
                else:
                    {"local": measure_caps, "peers": measure_peers}[case](bench)
        finally:
            server.terminate()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", port]:
            serve(port)
        case ["--run", arguments]:
            run_here(*json.loads(arguments))
        case cases:
            main(cases)
