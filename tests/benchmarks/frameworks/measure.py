"""One framework, in a process of its own: prints CPU seconds for each workload, as JSON."""

import asyncio
import json
import os
import sys
from dataclasses import replace
from importlib import import_module
from time import perf_counter, process_time

from tests.benchmarks.frameworks.work import WORKLOADS, Work

SECONDS = 1.0
PACKAGE = "tests.benchmarks.frameworks"


def loopback_only(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"A benchmark may not reach {host!r}")


def checked(framework, work, port):
    schema = import_module(f"{PACKAGE}.schema").Listing if work.items else None
    run = import_module(f"{PACKAGE}.with_{framework}").build(work, work.url(port), schema)

    async def once():
        answer = await run()
        work.check(schema.model_validate_json(answer) if schema and type(answer) is str else answer)

    return run and once


async def cpu_per_run(framework, work, port):
    if not (once := checked(framework, work, port)):
        return None
    small = replace(work, words=20, items=min(work.items, 2), pace_ms=0, wait_ms=0)
    await checked(framework, small, port)()  # what loads on first use is not timed
    if work.at_once == 1 and not work.pace_ms and work.items < 1000:
        await once()
    rounds, cpu, began = 0, process_time(), perf_counter()
    while not rounds or perf_counter() - began < SECONDS:
        await (
            once() if work.at_once == 1 else asyncio.gather(*(once() for _ in range(work.at_once)))
        )
        rounds += 1
    return (process_time() - cpu) / rounds


async def main(framework, port, *names):
    began = process_time()
    once = checked(framework, Work(), port)
    figures = {"define": process_time() - began}
    await once()
    figures["first"] = process_time() - began
    for name in names:
        figures[name] = await cpu_per_run(framework, WORKLOADS[name], port)
    print(json.dumps(figures), flush=True)
    os._exit(0)  # some peers can't close their clients


if __name__ == "__main__":
    sys.addaudithook(loopback_only)
    asyncio.run(main(*sys.argv[1:]))
