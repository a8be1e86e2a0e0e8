"""The job that the product exists for: 2,000 tickets, from a first try to an exported module."""

import subprocess
import sys

from tests.support.kernel import kernel_environment, start_kernel
from tests.support.openai_server import OpenAIServer, Say

GIVEN = """\
from typing import Literal
import pandas as pd
from pydantic import BaseModel
teams = ["billing", "shipping", "technical"]
tickets = pd.DataFrame(
    {"ticket": f"Order A-{n}: a {teams[n % 3]} problem." + " Please help." * (n % 7),
     "label": teams[n % 3]}
    for n in range(2000)
)
orders = pd.DataFrame({"status": "late"}, index=[f"A-{n}" for n in range(2000)])
"""
AGENT = """\
%%agent triage(ticket: str) -> Triage
equip_system(f"You sort support tickets for {expect_scope()['company']}.")
equip_tool(find_order)
equip_instruction(ticket)
return await prompt_agent(Triage)
"""
START = """\
%load_ext rejelly_nb
%model openai:gpt-6-luna
%equip_scope company="Acme"
from rejelly_nb import compare, cost_summary, estimate, map_agent
"""
TYPES = '''\
class Triage(BaseModel):
    team: Literal["billing", "shipping", "technical"]
    urgent: bool
def find_order(order_id: str) -> dict:
    """Look an order up by its id."""
    return orders.loc[order_id].to_dict()
'''
COMPARE = """\
await compare(triage, tickets.head(50), models=["openai:gpt-6-luna", "ollama:qwen3"],
              score=lambda row, answer: answer.team == row.label)
"""


def reply(request):
    _, order, _, team, *_ = str(request.prompt).split()
    if not request.tool_results:
        return Say(calls=[("find_order", {"order_id": order.rstrip(":")})])
    return Say({"team": "billing" if request.body["model"] == "qwen3" else team, "urgent": False})


def test_two_thousand_tickets_go_from_a_first_try_to_an_exported_module(tmp_path):
    with OpenAIServer() as server:
        server.default = reply
        loopback = {"OPENAI_BASE_URL": server.url, "OLLAMA_HOST": server.url.removesuffix("/v1")}
        loopback["OPENAI_API_KEY"] = "sk-loopback-0123456789"
        with start_kernel(tmp_path, **loopback) as kernel:
            for cell in (GIVEN, START, TYPES, AGENT):
                kernel.run(cell)
            first = kernel.run("first = %agent triage(tickets.ticket[0])  # live trace")
            assert 'find_order(order_id="A-0")' in first.view["text/plain"]

            kernel.run(AGENT.replace("You sort", "You triage"))
            kernel.run("first = %agent triage(tickets.ticket[0])")
            assert (
                "+ You triage support"
                in kernel.run("%trace --diff  # what changed").view["text/plain"]
            )

            table = kernel.eval(COMPARE)
            assert "1.00 (" in table and "0.34 (" in table
            assert "2,000 rows" in kernel.eval(
                "forecast = await estimate(triage, tickets)\nforecast"
            )

            kernel.start("out = await map_agent(triage, tickets, budget=5)")
            assert "2,000 of 2,000 rows" in kernel.finish(170).view["text/plain"]
            assert kernel.eval("bool((out.team == tickets.label).all())") == "True"
            paid = [r for r in server.requests if r.body["model"] == "gpt-6-luna"]
            assert len(paid) == 2 * (2000 + 2)
            total = "cost_summary(by=['agent', 'model']).cost_usd['triage', 'gpt-6-luna']"
            assert kernel.eval(f"bool(abs({total} / forecast.cost_usd - 1) < 0.05)") == "True"

            assert "orders (DataFrame)" in kernel.run("%agent_export triage triage.py").stdout
        code = "from triage import triage; print(triage.run_sync('Order A-1: a shipping problem.'))"
        environment = kernel_environment(tmp_path) | loopback
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment
        )
        assert b"team='shipping'" in output
