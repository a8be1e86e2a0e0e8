"""The share of rows that `agree=0.95` pays for, beside BARGAIN's. See docs/savings.md.

    uv run --with bargain python -m tests.benchmarks.savings FILE.csv ...

Each file has the columns `text` and `label`. Its labels stand in for an agent's answers.
"""

import asyncio
import sys
from pathlib import Path
from threading import Event
from time import process_time
from typing import Literal

import numpy as np
import pandas as pd
from BARGAIN import BARGAIN_A, Oracle, Proxy

from rejelly_nb import create_agent, embed, map_agent
from rejelly_nb.student.classifier import Choices, Classifier
from rejelly_nb.student.features import Features
from tests.support.simulation import Data, Trial, run_trial

AGREE, RISK = 0.95, 0.05
SEEDS = range(20)
SEEDS_OF_BARGAIN = range(8)
LESSONS_OF_BARGAIN = (500, 1_000, 2_000, 3_000)


class Student(Proxy):
    def __init__(self, guesses):
        super().__init__(verbose=False, max_workers=1)
        self.guesses = guesses

    def proxy_func(self, row):
        return self.guesses.answers[row], self.guesses.margins[row]


class Labeller(Oracle):
    def __init__(self, labels):
        super().__init__(verbose=False, max_workers=1)
        self.labels = labels

    def oracle_func(self, row, guess):
        return self.labels[row] == guess, self.labels[row]


def run_bargain(data, lessons, seed):
    """It gets our student, taught on random rows. Those count as paid for, and as agreeing."""
    labels = data.labels
    taught, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [lessons])
    choices = Choices([(str(label),) for label in range(labels.max() + 1)], labels[taught])
    guesses = Classifier(data.features, data.text_of).guess(taught, choices)
    target, agent = 1 - (1 - AGREE) * len(labels) / len(rest), Labeller(labels)
    bargain = BARGAIN_A(Student(guesses), agent, target, RISK, verbose=False, seed=seed)
    mistakes = np.count_nonzero(bargain.process(rest) != labels[rest])
    return Trial((lessons + agent.get_number_preds()) / len(labels), 1 - mistakes / len(labels), 0)


async def run_job(table):
    """The product itself, which has one seed."""
    label_of = dict(zip(table.text, table.label, strict=True))

    @create_agent
    async def look_up(text: str) -> Literal[tuple(table.label.unique())]:
        return label_of[text]

    out = await map_agent(look_up, table, agree=AGREE)
    rounds = len(out.attrs["agreement"]["rounds"])
    return Trial(out.run_source.eq("agent").mean(), out.value.eq(table.label).mean(), rounds)


def show(name, method, trials):
    paid, agreement, rounds = np.array(trials).T
    spread = f" ({paid.min():.1%} to {paid.max():.1%})" if len(trials) > 1 else ""
    short = f"{(agreement < AGREE).sum()} of {len(trials)}"
    figures = [f"{np.median(paid):.1%}{spread}", f"{np.median(agreement):.1%}", short]
    print("|", " | ".join([name, method, *figures, f"{np.median(rounds) or '–'}"]), "|", flush=True)


async def measure(path):
    table = pd.read_csv(path, dtype=str, keep_default_na=False, usecols=["text", "label"])
    table = table[table.text.str.strip().ne("")].sample(frac=1, random_state=0)
    table["label"] = table.groupby("text").label.transform("first")  # an agent sees only the text
    name, (text_of, texts) = path.name.partition(".")[0], pd.factorize(table.text)
    vectors, began = await embed(texts), process_time()
    data = Data(Features(list(texts), vectors, Event()), text_of, pd.factorize(table.label)[0])
    trials = [run_trial(data, SEEDS[0], AGREE)]
    print(f"The student took {process_time() - began:.0f} s of CPU.", file=sys.stderr)
    trials += [run_trial(data, seed, AGREE) for seed in SEEDS[1:]]
    show(name, f"`agree={AGREE}`, {len(SEEDS)} seeds", trials)
    show(name, "One run of `map_agent`", [await run_job(table)])
    sizes = [size for size in LESSONS_OF_BARGAIN if size < 0.9 * len(table)] or [len(table) // 2]
    tried = {size: [run_bargain(data, size, seed) for seed in SEEDS_OF_BARGAIN] for size in sizes}
    best = min(sizes, key=lambda size: np.median([trial.paid for trial in tried[size]]))
    show(name, f"BARGAIN, taught on {best:,}", tried[best])


async def main(paths):
    print("| Data | Method | Rows paid for | Agreement | Fell short | Rounds |")
    print("|---|---|--:|--:|--:|--:|")
    for path in paths:
        await measure(Path(path))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or sys.exit(__doc__)))
