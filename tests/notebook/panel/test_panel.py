import json

import pytest

from rejelly_nb.notebook.panel.feed import COMM_ID
from tests.support.kernel import start_kernel

AGENTS = """\
@rj.create_agent
async def say(text, api_key=None):
    if text == "bad":
        raise ValueError("no good")
    rj.equip_instruction(text)
    return await rj.prompt_agent(str)

@rj.create_agent
async def wait():
    await asyncio.sleep(100)
"""


def updates(result):
    contents = [m["content"] for m in result.messages if m["msg_type"] == "comm_msg"]
    return [content["data"]["panel"] for content in contents if content["comm_id"] == COMM_ID]


def panel(kernel, condition):
    """The first state, since the latest cell began, that meets the condition."""

    def found(result):
        return next((state for state in updates(result) if state and condition(state)), None)

    return found(kernel.wait_for(found, 20))


def counts(**expected):
    return lambda state: state["counts"] == {"running": 0} | expected


def send(kernel, **data):
    message = kernel.client.session.msg("comm_msg", {"comm_id": COMM_ID, "data": data})
    kernel.client.shell_channel.send(message)


def test_the_state_has_the_spend_the_cap_the_costs_and_the_runs(tmp_path):
    model = "MockModel('hi', usage=Usage(100_000, 10_000), price=Price(1, 10))"
    imports = "import asyncio, rejelly_nb as rj\nfrom rejelly_nb.models import Price, Usage"
    with start_kernel(tmp_path) as kernel:
        kernel.run(f"%load_ext rejelly_nb\n{imports}\nfrom rejelly_nb.testing import MockModel")
        kernel.run(f"{AGENTS}\nm = {model}\n%model m\n%budget 5")
        kernel.attempt("await say('one')\nawait say('bad')")
        state = panel(kernel, counts(ok=1, error=1))
    cap = {"limit": "$5.00", "percent": 4.0}
    assert state["spend"] == {"cost": "$0.20", "tokens": "110,000", "notes": [], "cap": cap}
    line = {"depth": 0, "tokens": "110,000", "cost": "$0.20", "share": 1}
    assert (state["agents"], state["sources"]) == (
        [line | {"name": "say"}],
        [line | {"name": "mock"}],
    )
    assert [(run["status"], run["detail"], run["cost"], run["cell"]) for run in state["runs"]] == [
        ("error", "ValueError: no good", "", 3),
        ("ok", 'text="one", api_key=null', "$0.20", 3),
    ]


def test_an_unknown_cost_is_not_shown_as_zero(kernel):
    kernel.run(f"{AGENTS}\nm = MockModel('hi', price=None)\n%model m\nawait say('one')")
    state = panel(kernel, counts(ok=1))
    assert state["runs"][0]["cost"] == "unknown"
    assert "1 call with no known price" in state["spend"]["notes"]


def test_secrets_and_control_characters_do_not_reach_the_page(kernel):
    kernel.run('%equip_scope password="hunter2-hunter2" note="is hunter2-hunter2\\u202e"')
    kernel.run(f"{AGENTS}\nawait say('\\x1b[2J', api_key='sk-0123456789')")
    state = panel(kernel, counts(ok=1))
    assert state["scope"] == [["password", '"••••••"'], ["note", '"is ••••••\ufffd"']]
    assert state["runs"][0]["detail"] == 'text="\ufffd[2J", api_key="••••••"'


def test_many_runs_are_counted_in_full_and_do_not_push_a_failure_off_the_list(kernel):
    kernel.attempt(f"{AGENTS}\nawait say('bad')")
    kernel.run("for n in range(300):\n    await say(str(n))")
    state = panel(kernel, counts(ok=300, error=1))
    assert [run["status"] for run in state["runs"]] == ["ok"] * 50 + ["error"]
    assert state["runs"][0]["detail"].startswith('text="299"')
    assert len(json.dumps(state)) < 20_000


def test_runs_inside_a_run_are_not_listed(kernel):
    inner = "async with rj.run_with():\n        await say('one')"
    kernel.run(f"{AGENTS}\nasync with rj.run_with(trace={{'name': 'outer'}}):\n    {inner}")
    assert [run["name"] for run in panel(kernel, counts(ok=1))["runs"]] == ["outer"]


def test_a_job_is_one_run_that_says_how_far_it_got(kernel):
    kernel.run(f"{AGENTS}\nawait rj.map_agent(say, ['a', 'bad', 'c'], reuse=False)")
    [job] = panel(kernel, counts(ok=1))["runs"]
    assert (job["detail"], job["cost"]) == ("3 of 3 rows, 1 failed", "$0.0004")


@pytest.mark.parametrize(
    ("rows", "error"),
    [("['bad', 'bad']", "ValueError: no good"), ("['', '']", "JobInputError: ")],
)
def test_a_job_whose_rows_all_failed_has_failed(kernel, rows, error):
    kernel.run(f"{AGENTS}\nout = await rj.map_agent(say, {rows}, reuse=False)")
    [job] = panel(kernel, counts(error=1))["runs"]
    assert job["detail"].startswith(error)
    assert kernel.eval("rj.last_run().status") == "'error'"


def test_long_arguments_are_sent_once_in_portions_and_again_to_a_new_page(kernel):
    def texts(result):
        """A run that is seen before its agent starts first has a text with no arguments."""
        sent = [text for state in updates(result) for text in state["texts"].values()]
        return [text for text in sent if "xxx" in text]

    kernel.run(f"{AGENTS}\nfor n in range(8):\n    await say('x' * 40_000 + f'end{{n}}.')")
    for _ in range(2):
        result = kernel.wait_for(lambda result: len(set(texts(result))) == 8, 20)
        assert len(texts(result)) == 8
        assert all(f"end{n}." in "".join(texts(result)) for n in range(8))
        assert max(len(json.dumps(state)) for state in updates(result)) < 260_000
        kernel.result.messages.clear()
        send(kernel, action="refresh")


def test_a_job_that_its_cap_stopped_says_why(kernel):
    kernel.run(f"{AGENTS}\nawait rj.map_agent(say, list('abcde'), reuse=False, budget=0.0005)")
    [job] = panel(kernel, counts(over_budget=1))["runs"]
    assert "The cap of $0.0005 on this job is reached" in job["detail"]


def test_the_state_is_repeated_while_a_cell_blocks_and_an_idle_kernel_is_silent(any_kernel):
    any_kernel.start("time.sleep(100)")
    any_kernel.wait_for(lambda result: len(updates(result)) >= 3, 20)
    any_kernel.interrupt()
    any_kernel.finish()
    any_kernel.run("pass")
    threads = "{t.name for t in __import__('threading').enumerate()}"

    def has_stopped_drawing(_):
        any_kernel.client.execute("", silent=True, user_expressions={"threads": threads})
        reply = any_kernel.client.get_shell_msg(timeout=20)["content"]
        return "rejelly-view" not in reply["user_expressions"]["threads"]["data"]["text/plain"]

    any_kernel.wait_for(has_stopped_drawing, 20)


def test_a_new_page_finds_the_comm_and_asks_for_the_state(any_kernel):
    any_kernel.run(f"{AGENTS}\nawait say('one')", attended=False)
    reply = any_kernel.client.comm_info(COMM_ID, reply=True, timeout=20)
    assert list(reply["content"]["comms"]) == [COMM_ID]
    any_kernel.result.messages.clear()
    send(any_kernel, action="refresh")
    assert panel(any_kernel, counts(ok=1))


def test_a_message_stops_a_run_in_the_background(any_kernel):
    any_kernel.run(f"{AGENTS}\ntask = asyncio.create_task(wait())")
    [run] = panel(any_kernel, counts(running=1))["runs"]
    for junk in ({}, {"action": "stop"}, {"action": "stop", "run": "x", "cell": []}):
        send(any_kernel, **junk)
    send(any_kernel, action="stop", run=run["id"], cell=run["cell"])
    assert panel(any_kernel, counts(cancelled=1))
    assert not any_kernel.result.stderr


def test_a_loop_in_the_background_is_listed_and_stopped_between_its_runs(any_kernel):
    loop = "async def loop():\n    await say('one')\n    await asyncio.sleep(100)"
    any_kernel.run(f"{AGENTS}\n{loop}\ntask = asyncio.create_task(loop())")
    state = panel(any_kernel, lambda state: state["pauses"] and state["counts"].get("ok"))
    [run], [pause] = state["runs"], state["pauses"]
    assert pause["cell"] == run["cell"]
    any_kernel.result.messages.clear()
    send(any_kernel, action="stop", run=run["id"], cell=run["cell"])
    assert panel(any_kernel, lambda state: not state["pauses"])
    assert any_kernel.eval("task.cancelled()") == "True"


def test_a_message_stops_an_awaiting_cell(kernel):
    if kernel.eval("__import__('ipykernel').version_info >= (7, 4)") == "False":
        pytest.skip("this ipykernel takes no messages while a cell runs")
    kernel.start(f"{AGENTS}\nawait wait()")
    [run] = panel(kernel, counts(running=1))["runs"]
    send(kernel, action="stop", run=run["id"], cell=run["cell"])
    assert not kernel.finish(20).ok
    assert panel(kernel, counts(cancelled=1))


def test_the_list_outlasts_a_reload_and_unloading_empties_the_panel(kernel):
    kernel.run(f"{AGENTS}\ntask = asyncio.create_task(wait())\nawait asyncio.sleep(0.01)")
    assert updates(kernel.run("%unload_ext rejelly_nb"))[-1] is None
    kernel.run("task.cancel()\nawait asyncio.wait([task])\n%load_ext rejelly_nb")
    assert panel(kernel, counts(cancelled=1))


def test_with_nobody_there_nothing_is_sent(tmp_path):
    with start_kernel(tmp_path) as kernel:
        result = kernel.run("%load_ext rejelly_nb\nimport time; time.sleep(0.5)", attended=False)
    assert not [message for message in result.messages if message["msg_type"].startswith("comm")]


def test_a_run_of_embed_says_how_many_texts_it_has(kernel):
    kernel.run("await rj.embed(['a', 'b'], echo, reuse=False)")
    assert panel(kernel, lambda state: [r for r in state["runs"] if r["detail"] == "2 texts"])


def test_the_costs_of_a_table_are_padded_to_align_on_the_point(kernel):
    kernel.run(
        f"{AGENTS}\nfor name, tokens in ('large', 2_000_000), ('small', 1_250):\n"
        "    m = MockModel('hi', id=name, usage=Usage(tokens, 0), price=Price(1, 1))\n"
        "    await say.fork(model=m)('one')"
    )
    state = panel(kernel, lambda state: not state["counts"]["running"] and state["sources"][1:])
    costs = {line["name"]: line["cost"] for line in state["sources"]}
    assert (costs["mock:large"], costs["mock:small"]) == (
        "$2.00" + "\N{FIGURE SPACE}" * 3,
        "$0.00125",
    )
