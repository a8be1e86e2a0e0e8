import os
import subprocess
import sys

import pytest

from tests.support.openai_server import server  # noqa: F401

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, signal, sys
from rejelly_nb import *
from rejelly_nb.models import OpenAIModel

signal.alarm(60)

def add(n: int):
    return n + 1

@create_agent
async def count(n):
    return await call_tool(add, n=n)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        print(work(), flush=True)
        os._exit(0) if IN_THREAD else sys.exit()
    assert os.waitpid(child, 0)[1] == 0

IN_THREAD = False
"""


def printed(script, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script]
    done = subprocess.run([*command, *arguments], text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_sync_tool_runs_in_a_forked_child_and_then_in_its_parent():
    script = """
count.run_sync(0)
in_child(lambda: count.run_sync(1))
print(count.run_sync(2))
"""
    assert printed(script) == ["2", "3"]


def test_a_child_that_is_forked_inside_a_tool_uses_a_loop_of_its_own():
    script = """
IN_THREAD = True

def spawn():
    in_child(lambda: count.run_sync(1))

@create_agent
async def outer():
    await call_tool(spawn)

outer.run_sync()
"""
    assert printed(script) == ["2"]


def test_a_child_has_connections_and_span_ids_of_its_own(server):  # noqa: F811
    script = """
@create_agent(model=OpenAIModel("scripted", base_url=sys.argv[1]))
async def ask():
    await prompt_chat("Hi.")
    return last_run().trace.id

ask.run_sync()
in_child(ask.run_sync)
print(ask.run_sync())
"""
    server.default = "ok"
    assert len(set(printed(script, server.url))) == 2
    before, child, after = (request.client_port for request in server.requests)
    assert child not in (before, after)


def test_a_child_runs_tools_though_another_thread_was_reading_a_tools_variables():
    script = """
import threading, time

reading = threading.Event()

class Slow(list):
    def __iter__(self):
        reading.set()
        time.sleep(0.2)
        return super().__iter__()

slow, step = Slow(), 1

@create_agent
async def use(fn):
    return await call_tool(tool(fn, name="read"))

(thread := threading.Thread(target=use.run_sync, args=[lambda: len(slow)])).start()
reading.wait()
in_child(lambda: use.run_sync(lambda: step))
thread.join()
"""
    assert printed(script) == ["1"]
