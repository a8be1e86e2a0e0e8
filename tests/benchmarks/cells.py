"""Each magic, widget and frame as a cell of a real kernel, with the live view and the store on.

A case is a size, the cells that prepare it, and last the cell to time. They read the size as `n`.
The servers are in this process, so that only the kernel's CPU counts. See docs/performance.md.
"""

import sys
import tempfile
from pathlib import Path

from tests.support.anthropic_server import AnthropicServer
from tests.support.kernel import start_kernel
from tests.support.openai_server import OpenAIServer, Say

FIRST_CELLS = [
    """%load_ext rejelly_nb
import asyncio, gc, os
from pathlib import Path
from time import process_time as now
from types import SimpleNamespace
from typing import Literal
import numpy as np, pandas as pd
from pydantic import BaseModel
import rejelly_nb as rj
from rejelly_nb.testing import MockModel, calls_tool, streams
from tests.support.caching import PRICE, caching_model
from tests.support.pdfs import save_pdf

class Ticket(BaseModel):
    team: Literal["billing", "other"]
    words: list[str]

def tickets(n):
    texts = [f"{('Refund', 'Où est')[i % 2]} order {os.urandom(6).hex()}." for i in range(n)]
    return pd.DataFrame({"text": texts, "label": ["billing", "other"] * (n // 2)})

def team_of(call):
    return "billing" if "Refund" in call.input else "other"

async def fetch(page: int):
    return f'Page {page} has a "naïve" line of text, and then another.\\n' * 200

done, router = MockModel("It is **done**.", price=PRICE), MockModel(team_of, price=PRICE)
%model done
%budget 1000000""",
    "%%prompt ask(text)\n{{ text }}",
    "%%prompt route(text) --model router\n{{ text }}",
    "%%agent fan(n)\nawait asyncio.gather(*(ask(f'Part {i}.') for i in range(n)))",
    """%%agent browse(n) --max-turn-steps 1001
equip_tool(fetch)
equip_instruction(str(n))
await prompt_agent()""",
]
JOB = "out = await rj.map_agent(route, tickets(n))"
COMPARE = "arms = await rj.compare(route, tickets(n), models=[router, done], score='label')"
WIDE = "parts = await fan(n)"
CHAT = "talk = ask.chat()\nfor i in range(n):\n    await talk(f'Question {i}. ' * 50)"
LOOP = "%agent browse.fork(model=caching_model({}))(n)"

CASES = {
    "Results of 11 kB, Messages": (20, "turns", LOOP.format("anthropic, 'messages'")),
    "Results of 11 kB, Responses": (20, "turns", LOOP.format("openai, 'responses'")),
    "Results of 11 kB, Chat Completions": (20, "turns", LOOP.format("openai, 'chat'")),
    "A streamed reply in Markdown": (
        2_000,
        "chunks",
        "writer = MockModel(streams(*['- a **word**', ' or two\\n'] * (n // 2)))",
        "%agent ask.fork(model=writer)('Write.')",
    ),
    "A typed answer": (
        2_000,
        "items",
        "lister = MockModel({'team': 'other', 'words': list(map(str, range(n)))})",
        "%%prompt -> Ticket --model lister\nList them.",
    ),
    "`%%prompt` with a table": (500, "rows", "table = tickets(n)", "%%prompt\nSum up {{ table }}"),
    "`%%prompt` with a loop": (
        500,
        "items",
        "texts = list(tickets(n).text)",
        "%%prompt\n{% for text in texts %}- {{ text | upper }}\n{% endfor %}",
    ),
    "`%%prompt` with a PDF": (
        50,
        "pages",
        "pdf = save_pdf(Path('a.pdf'), n)",
        "%%prompt\n{{ pdf }}",
    ),
    "`%%agent` with sub-agents": (100, "children", "%%agent\nawait fan(n)\nNone"),
    "A loop of runs in a cell": (100, "runs", "for i in range(n):\n    await ask(str(i))"),
    "A conversation": (30, "turns", CHAT),
    "`%%chat`": (30, "earlier turns", CHAT, "%%chat talk\nAnd then?"),
    "`%chat`": (30, "turns", CHAT, "%chat talk"),
    "`%trace`": (100, "children", WIDE, "%trace"),
    "`%trace --explore`": (100, "children", WIDE, "%trace --explore"),
    "`%trace --diff`": (100, "children", WIDE, WIDE, "%trace --diff"),
    "`%replay`": (100, "children", WIDE, "%replay"),
    "`%cache on`": (100, "children", "%cache on", WIDE, f"{WIDE}\n%cache off"),
    "`embed`": (2_000, "texts", "texts = tickets(n).text", "vectors = await rj.embed(texts, done)"),
    "`map_agent`": (200, "rows", JOB),
    "`map_agent` again": (
        200,
        "rows",
        "rows = tickets(n)\nout = await rj.map_agent(route, rows)",
        "out = await rj.map_agent(route, rows)",
    ),
    "`estimate`": (2_000, "rows", "rows = tickets(n)", "await rj.estimate(route, rows)"),
    "`compare`": (100, "rows", f"{COMPARE}\narms"),
    "A comparison's table of rows": (100, "rows", COMPARE, "%trace arms --explore"),
    "A job's table of rows": (200, "rows", JOB, "%trace out --explore"),
    "`usage_frame` of a job": (200, "rows", JOB, "rj.usage_frame(out)"),
    "`span_frame` of a job": (200, "rows", JOB, "rj.span_frame(out)"),
    "`cost_summary` of a job": (200, "rows", JOB, "rj.cost_summary(out, by=['day', 'model'])"),
    "`%costs` of a job": (200, "rows", JOB, "%costs out"),
    "`plot_costs` of a job": (200, "rows", JOB, "rj.plot_costs(out)"),
}


def browsing(server):
    """The model fetches as many pages as its prompt says."""

    def reply(request):
        server.requests.clear()
        first = request.messages[0]["content"]
        wanted = int(first if isinstance(first, str) else first[0]["text"])
        page = len(request.messages) // 2
        return Say(calls=[("fetch", {"page": page})]) if page < wanted else "Done."

    return reply


def cpu_of(kernel, size, cells):
    for cell in (f"n = {size}", *cells[:-1]):
        kernel.start(cell)
        assert kernel.finish(600).ok, kernel.result.error
    began = float(kernel.eval("done.calls.clear(); router.calls.clear(); gc.collect(); now()"))
    kernel.start(cells[-1])
    assert kernel.finish(600).ok, kernel.result.error
    return (float(kernel.eval("now()")) - began) * 1000


def main(kernel, wanted):
    with AnthropicServer() as anthropic, OpenAIServer() as openai:
        for cell in FIRST_CELLS:
            kernel.run(cell)
        for name, server in {"anthropic": anthropic, "openai": openai}.items():
            server.default = browsing(server)
            kernel.run(f"{name} = SimpleNamespace(url={server.url!r})")
        print("| Cell | Size | CPU | At ten times | Growth |\n|---|---|--:|--:|--:|")
        for name, (size, unit, *cells) in CASES.items():
            if wanted in name:
                _, small, large = [cpu_of(kernel, n, cells) for n in (size, size, size * 10)]
                figures = f"{small:.0f} ms | {large:.0f} ms | {large / small:.1f}"
                print(f"| {name} | {size:,} {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    root = str(Path(__file__).parents[2])
    with (
        tempfile.TemporaryDirectory() as folder,
        start_kernel(Path(folder), PYTHONPATH=root) as started,
    ):
        main(started, " ".join(sys.argv[1:]))
