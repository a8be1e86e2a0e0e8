"""Servers in processes of their own, over stdio and loopback HTTP: how they start and end."""

import asyncio
import json
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from rejelly_nb import create_agent, last_run, prompt_chat, reborn
from rejelly_nb.errors import McpServerError
from rejelly_nb.integrations.mcp import equip_mcp
from rejelly_nb.testing import MockModel, calls_tool
from tests.integrations import shop_server
from tests.support.kernel import start_kernel

# It never answers, and it ignores the end of its stdin.
MUTE = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(120)"
SCRIPT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
from rejelly_nb import create_agent
from rejelly_nb.integrations.mcp import equip_mcp

@create_agent
async def wait():
    await (await equip_mcp(sys.argv[1:])).call_tool("hang")

wait.run_sync()
"""


def ends(pid):
    """Whether the process is dead within moments. An orphan may never be reaped in a container."""
    with suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


@pytest.fixture
def command(tmp_path):
    return [sys.executable, shop_server.__file__, str(tmp_path)]


@pytest.fixture
def url(command):
    with subprocess.Popen([*command, "http"], stdout=subprocess.PIPE, text=True) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        process.kill()


@pytest.fixture(params=["command", "url"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def alive(tmp_path):
    return lambda: psutil.pid_exists(int((tmp_path / "pid").read_text()))


@create_agent
async def clerk(server, results, generations=1, **options):
    await equip_mcp(server, **options)
    results.append((await prompt_chat("Help.")).delta[1]["content"])
    return reborn(generations=generations - 1) if generations > 1 else None


def calling(name, **arguments):
    def reply(call):
        return "Done" if call.messages[-1]["role"] == "tool" else calls_tool(name, **arguments)

    return clerk.fork(model=MockModel(reply))


async def test_one_process_serves_every_generation_and_ends_with_the_agent(command, alive):
    await calling("pid")(shlex.join(command), pids := [], generations=3)
    assert len(pids) == 3 and len(set(pids)) == 1
    assert not alive()


async def test_a_url_is_reached_over_http_and_its_query_stays_out_of_the_trace(url):
    await calling("find_order", order_id="A17")(f"{url}?k=hush", results := [])
    assert results == ["shipped"]
    assert "hush" not in repr([span.data for span in last_run().trace.find("resource:op")])


async def test_a_server_that_dies_is_a_tool_error_and_stops_the_next_generation(server):
    with pytest.raises(McpServerError, match="did not list its tools: the connection was lost"):
        await calling("die")(server, results := [], generations=2)
    (report,) = map(json.loads, results)
    assert "did not run die: the connection was lost" in report["message"]
    assert last_run().usage.call_count == 2


async def test_a_server_that_hangs_times_out(server, alive):
    @create_agent
    async def impatient():
        connection = await equip_mcp(server, tools=[])
        await calling("hang")(connection, results := [], timeout=0.2)
        return results[0]

    assert "did not run hang within 0.2 s" in await impatient()
    assert alive() == isinstance(server, str)  # a server that we didn't start is not ours to stop


async def test_a_server_that_fails_to_start_is_quoted():
    with pytest.raises(McpServerError, match=r"(?s)Could not connect.*No module named 'shop'"):
        await calling("pid")([sys.executable, "-c", "import shop"], [])


async def test_a_url_where_nothing_listens_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(McpServerError, match=f"Could not connect to the MCP server {place}"):
            await calling("pid")(f"http://{place}/mcp", [])


async def test_a_mute_server_is_stopped_even_if_interrupts_follow_its_timeout(tmp_path, alive):
    mute = [sys.executable, "-c", MUTE, tmp_path / "pid"]
    task = asyncio.create_task(calling("pid")(mute, [], timeout=0.2))
    await asyncio.sleep(0.5)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.1)
    with suppress(asyncio.CancelledError):
        await task
    assert not alive()


async def test_a_servers_own_children_end_with_it(command):
    await calling("spawn")(command, pids := [])
    assert ends(int(pids[0]))


def test_a_hung_server_does_not_outlive_a_script_under_repeated_ctrl_c(tmp_path, command):
    with subprocess.Popen([sys.executable, "-c", SCRIPT, *command]) as script:
        while not (tmp_path / "hanging").exists():
            assert script.poll() is None
            time.sleep(0.05)
        for _ in range(3):
            script.send_signal(signal.SIGINT)
            time.sleep(0.4)
    assert ends(int((tmp_path / "pid").read_text()))


def test_in_a_notebook_a_server_answers_and_does_not_outlive_an_interrupt(tmp_path, command, alive):
    cell = (
        f"%%agent --model model\nawait equip_mcp({command!r})\n(await prompt_chat('Help.')).delta"
    )
    with start_kernel(tmp_path) as kernel:
        kernel.run(
            "%load_ext rejelly_nb\n"
            "from rejelly_nb.integrations.mcp import equip_mcp\n"
            "from rejelly_nb.testing import MockModel, calls_tool\n"
            "model = MockModel().sequence("
            "calls_tool('find_order', order_id='A17'), 'Done', calls_tool('hang'))"
        )
        result = kernel.run(cell)
        assert "shipped" in result.value and not result.stderr and not alive()

        kernel.start(cell)
        kernel.wait_for(lambda _: (tmp_path / "hanging").exists())
        assert alive()
        kernel.interrupt()
        assert not kernel.finish().ok
        assert not alive()
        assert kernel.eval("1 + 1") == "2"
