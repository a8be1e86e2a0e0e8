"""`run_sync` inside a running loop. It patches asyncio for good, so it gets its own process."""

import subprocess
import sys

PROGRAM = """
import asyncio
from rejelly_nb import create_agent

@create_agent
async def double(number):
    return number * 2

async def quadruple(number):
    answer = double.run_sync(double.run_sync(number))
    await asyncio.sleep(0.01)
    return answer

async def main():
    print(await asyncio.gather(quadruple(1), *[asyncio.sleep(0.01, 0) for _ in range(2)]))

asyncio.run(main())
"""


def test_the_loop_survives_a_first_run_sync_while_other_tasks_are_ready():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout == "[4, 0, 0]\n", done.stderr
