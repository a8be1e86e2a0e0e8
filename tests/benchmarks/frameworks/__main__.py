"""Client CPU of rejelly_nb beside other frameworks, in one run. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

from tests.benchmarks.frameworks import in_kernel
from tests.benchmarks.frameworks.work import WORKLOADS

PEERS = ["agno", "chatlas", "pydantic_ai", "openai_agents"]
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "NO_PROXY": "127.0.0.1",
}
# Our figure, the peers' figure to hold it against, a title, and how many times less is the target.
LINES = [
    ("turn", "turn", "One turn", 3),
    ("tools10", "tools10", "10-step tool loop", 3),
    ("tools50", "tools50", "50-step tool loop", 3),
    ("concurrent", "concurrent", "1,000 concurrent runs", 3),
    ("burst", "burst", "Per chunk, in a burst", 8),
    ("paced", "paced", "Per chunk, 1 ms apart", 2.5),
    ("inprocess", "inprocess", "10-step tool loop, in process", 2),
    ("json200", "json200", "200 JSON items", 2),
    ("json2000", "json2000", "2,000 JSON items", 2),
    ("define", "define", "Import and define an agent", 3),
    ("first", "first", "The same, and its first run", None),
    ("magic burst", "burst", "Per chunk through `%%agent`, in a burst", 1),
    ("magic paced", "paced", "Per chunk through `%%agent`, 1 ms apart", 1),
]


def module(name):
    return [sys.executable, "-m", f"tests.benchmarks.frameworks.{name}"]


def measure(framework, port, names):
    command = [*module("measure"), framework, port, *names]
    figures = json.loads(subprocess.check_output(command, env=os.environ | NO_TELEMETRY))
    for name in {"burst", "paced"} & set(names):
        figures[name] /= WORKLOADS[name].words
    return figures | (in_kernel.measure(port) if framework == "rejelly" else {})


def medians(rounds):
    return {name: median(r[name] for r in rounds) for name, got in rounds[0].items() if got}


def shown(seconds):
    if seconds is None:
        return "–"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def report(ours, bare, peers):
    names = [name.replace("_", "-") for name in peers]
    print(
        "| Workload | Bare | rejelly_nb |",
        *(f"{name} |" for name in names),
        "Times less | Target |",
    )
    print("|---" + "|--:" * (len(peers) + 4) + "|")
    for own, theirs, title, target in LINES:
        figures = [peer.get(theirs) for peer in peers.values()]
        if own in ours:
            ratio = min(filter(None, figures), default=0) / ours[own]
            verdict = f"{target}{', missed' * (ratio < target)}" if target else "–"
            cells = [
                title,
                *map(shown, [bare.get(own), ours[own], *figures]),
                f"{ratio:.1f}",
                verdict,
            ]
            print(f"| {' | '.join(cells)} |")
    if {"json200", "json2000"} <= set(ours):
        growth = ours["json2000"] / ours["json200"]
        print(f"\nTen times the JSON items costs {growth:.1f} times as much.")
    load, sdk = ours["load_ext"], ours["import openai"]
    print(f"`%load_ext rejelly_nb` takes {shown(load)}: {load / sdk:.2f} of `import openai`.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS)
    options = parser.parse_args()
    rounds = {framework: [] for framework in ["rejelly", "bare", *options.peers]}
    with subprocess.Popen(module("server"), stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            for _ in range(options.rounds):
                for framework, figures in rounds.items():
                    figures.append(measure(framework, port, options.workloads))
        finally:
            server.terminate()
    figures = {framework: medians(each) for framework, each in rounds.items()}
    report(figures.pop("rejelly"), figures.pop("bare"), figures)


main()
