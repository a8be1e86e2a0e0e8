"""Where a workload's CPU goes, by module, under cProfile: `python -m … .shares inprocess`."""

import asyncio
import cProfile
import pstats
import subprocess
import sys
from collections import Counter
from pathlib import Path
from time import process_time

from tests.benchmarks.frameworks.measure import PACKAGE, checked
from tests.benchmarks.frameworks.work import WORKLOADS


def home_of(filename):
    parts = Path(filename).with_suffix("").parts
    if "rejelly_nb" in parts:
        return ".".join(parts[len(parts) - parts[::-1].index("rejelly_nb") - 1 :])
    return next((name for name in ("aiohttp", "asyncio") if name in parts), "")


async def main(name, port):
    once, profile = checked("rejelly", WORKLOADS[name], port), cProfile.Profile(process_time)
    await once()
    began = process_time()
    with profile:
        while process_time() - began < 3:
            await once()
    seconds = Counter()
    for (filename, _, _), (_, _, own, _, callers) in pstats.Stats(profile).stats.items():
        if filename != "~":
            seconds[home_of(filename)] += own
            continue
        for (caller, _, _), (_, _, share, _) in callers.items():  # a built-in counts for its caller
            seconds[home_of(caller)] += share
    for home, spent in seconds.most_common(12):
        print(f"{spent / seconds.total():4.0%} {home or 'other'}")


if __name__ == "__main__":
    serve = [sys.executable, "-m", f"{PACKAGE}.server"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            asyncio.run(main(sys.argv[1], server.stdout.readline().strip()))
        finally:
            server.terminate()
