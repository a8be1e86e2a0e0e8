import asyncio
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from rejelly_nb import (
    augment_tool,
    call_tool,
    cancel_run,
    create_agent,
    equip_tool,
    is_cancelled,
    last_run,
    map_agent,
    prompt_chat,
)
from rejelly_nb.errors import CallTimeoutError
from rejelly_nb.middleware import timeout
from rejelly_nb.testing import MockModel, calls_tool


class Work:
    def __init__(self):
        self.began, self.stopped = threading.Event(), threading.Event()

    def __call__(self):
        assert not is_cancelled()
        self.began.set()
        for _ in range(2000):
            if is_cancelled():
                self.stopped.set()
                return
            time.sleep(0.005)


@pytest.mark.parametrize("how", ["run", "task", "job"])
async def test_a_sync_tool_sees_that_it_was_cancelled(how):
    work = Work()

    @create_agent
    async def agent(row):
        await call_tool(work)

    task = asyncio.ensure_future(map_agent(agent, [1]) if how == "job" else agent(1))
    assert await asyncio.to_thread(work.began.wait, 10)
    (task if how == "task" else last_run()).cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(work.stopped.wait, 10)


async def test_a_timeout_cancels_the_tool_and_not_its_agent():
    work = Work()

    @create_agent
    async def agent():
        with pytest.raises(CallTimeoutError):
            await call_tool(augment_tool(work, [timeout(0.3)]))
        return is_cancelled()

    assert await agent() is False
    assert await asyncio.to_thread(work.stopped.wait, 10)
    assert not is_cancelled()


SCRIPT = """
import time
from rejelly_nb import create_agent, is_cancelled

@create_agent
async def busy():
    print("began", flush=True)
    for _ in range(2000):
        if is_cancelled():
            return print("saw it", flush=True)
        time.sleep(0.005)

busy.run_sync()
"""


def test_an_agent_that_blocks_sees_a_scripts_interrupt():
    code = f"import signal; signal.signal(2, signal.default_int_handler)\n{SCRIPT}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        assert process.stdout.readline() == "began\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "saw it\n"


async def test_a_sync_tool_can_cancel_its_run():
    def give_up():
        cancel_run()

    model = MockModel("Never asked.").sequence(calls_tool("give_up"))

    @create_agent(model=model)
    async def agent():
        equip_tool(give_up)
        await prompt_chat("Go.")

    with pytest.raises(asyncio.CancelledError):
        await asyncio.ensure_future(agent())
    assert (last_run().status, len(model.calls)) == ("cancelled", 1)


async def test_a_row_that_cancels_its_run_ends_alone():
    @create_agent
    async def agent(number):
        return cancel_run() if number == 1 else number

    out = await map_agent(agent, [0, 1, 2], concurrency=1)
    assert out.run_status.tolist() == ["ok", "cancelled", "ok"]
