"""How often `agree=0.95` falls short, over 400 seeded trials. See docs/savings.md.

python -m tests.benchmarks.promise          # the trials
python -m tests.benchmarks.promise timing   # the CPU time of the student, by the number of rows
"""

import sys
from itertools import product
from threading import Event
from time import process_time

import numpy as np

from rejelly_nb.student.features import Features
from tests.support.simulation import KINDS, Data, make_data, run_trial

AGREE = 0.95
SIZES = [300] * 10 + [1_000] * 15 + [3_000] * 20 + [10_000] * 5


def count_shortfalls():
    print(
        "| Data | Trials | Fell short | Lowest agreement | Median paid at 1,000 rows | At 10,000 |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    short = 0
    for number, kind in enumerate(KINDS):
        seeded = enumerate(SIZES, number * len(SIZES))
        trials = [run_trial(make_data(kind, rows, seed), seed, AGREE) for seed, rows in seeded]
        paid, agreement, _ = np.array(trials).T
        short += (misses := int((agreement < AGREE).sum()))
        medians = [f"{np.median(paid[np.equal(SIZES, rows)]):.0%}" for rows in (1_000, 10_000)]
        figures = [kind, len(trials), misses, f"{agreement.min():.1%}", *medians]
        print("|", " | ".join(map(str, figures)), "|", flush=True)
    print(f"\n{short} of {len(KINDS) * len(SIZES)} fell short.")
    return short <= 0.05 * len(KINDS) * len(SIZES)


def time_the_student():
    """With vectors as wide as the real ones, texts of a dozen words, and 100 labels or one each."""
    print("| Rows | Data | CPU | Paid | Rounds |\n|--:|---|--:|--:|--:|")
    spreads = {"Learnable": 2.6, "Nothing to learn": 1_000}
    for rows, name in [(20_000, "All differ"), *product((20_000, 200_000), spreads)]:
        random = np.random.default_rng(0)
        labels = random.integers(100, size=rows)
        vectors = random.standard_normal((100, 384), np.float32)[labels]
        vectors += spreads.get(name, 1) * random.standard_normal(vectors.shape, np.float32)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        if name == "All differ":
            labels = np.arange(rows)
        texts = [" ".join(map("w{}".format, row)) for row in random.zipf(1.3, (rows, 12))]
        began = process_time()
        trial = run_trial(Data(Features(texts, vectors, Event()), np.arange(rows), labels), 0)
        figures = f"{process_time() - began:.0f} s | {trial.paid:.0%} | {trial.rounds}"
        print(f"| {rows:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    if "timing" in sys.argv:
        time_the_student()
    elif not count_shortfalls():
        sys.exit("The promise was broken.")
