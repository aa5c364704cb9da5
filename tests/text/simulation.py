"""Made-up outputs, and how often intervals on samples of them hold the whole population's value.

`python -m tests.text.simulation` prints the coverage figures of docs/results.md.
"""

import functools

import numpy as np

from t5x_metrics._src.scoring import bootstrap, table

WORDS = [a + b + c for a in "bdkmst" for b in "aeiou" for c in ["n", "rt", "ll", "s,", "x."]]


def labels(rng, size, right=0.8, classes=5):
    """Returns targets and two systems' outputs, as the others do. The second system is better."""
    shares = 1 / np.arange(2, classes + 2)
    targets, guesses = rng.choice(classes, (2, size), p=shares / shares.sum())
    guesses = np.where(guesses == targets, (guesses + 1) % classes, guesses)
    hardness = rng.random(size)
    own = [np.where(rng.random(size) < 0.5, hardness, rng.random(size)) for _ in range(2)]
    outputs = [np.where(own[i] < right + 0.03 * i, targets, guesses) for i in range(2)]
    return [[f"label {x}" for x in column] for column in (targets, *outputs)]


def numbers(rng, size):
    targets = rng.uniform(0, 5, size)
    outputs = [targets + rng.normal(0, noise, size) for noise in (1.0, 0.9)]
    return [[f"{x:.1f}" for x in column] for column in (targets, *outputs)]


def sentences(rng, size):
    def garble(words, rate):
        luck = rng.random(len(words))
        changed = np.where(luck < rate, rng.choice(WORDS, len(words)), words)
        return " ".join(changed[luck > rate / 4])

    targets = [rng.choice(WORDS, rng.integers(3, 20)) for _ in range(size)]
    rates = rng.uniform(0, 0.7, size)
    outputs = [list(map(garble, targets, rates * scale)) for scale in (1.0, 0.95)]
    return [[" ".join(words) for words in targets], *outputs]


def scores(rng, size):
    return [[""] * size, *(-rng.exponential(scale, size) for scale in (10, 9))]


def samples(population, size, trials):
    rng = np.random.default_rng(1)
    for _ in range(trials):
        drawn = rng.integers(len(population[0]), size=size)
        yield [[column[i] for i in drawn] for column in population]


def coverage(name, make, size, trials, paired=False):
    """Returns the share of the intervals that hold the truth, and the share of samples with one."""
    metric, population = table.find(name).measure, make(np.random.default_rng(0), 10_000)
    a, b = (metric(population[0], outputs)(np.ones(10_000)) for outputs in population[1:])
    found = [
        bootstrap.paired_interval(metric(targets * 2, first + second), size)
        if paired
        else bootstrap.interval(metric(targets, first), size)
        for targets, first, second in samples(population, size, trials)
    ]
    truth = b - a if paired else a
    holds = [low <= truth <= high for low, high in found if not np.isnan(low)]
    return np.mean(holds), len(holds) / trials


if __name__ == "__main__":
    for title, name, make, size, paired in [
        ("80% right", "accuracy", labels, 200, False),
        ("80% right", "accuracy", labels, 20, False),
        ("98% right", "accuracy", functools.partial(labels, right=0.98), 100, False),
        ("5 labels", "f1", labels, 200, False),
        ("77 labels", "f1", functools.partial(labels, classes=77), 200, False),
        ("5 labels", "matthews", labels, 200, False),
        ("", "pearson", numbers, 200, False),
        ("", "spearman", numbers, 200, False),
        ("", "bleu", sentences, 200, False),
        ("", "wer", sentences, 200, False),
        ("", "log_likelihood", scores, 200, False),
        ("", "log_likelihood", scores, 10, False),
        ("B - A", "accuracy", labels, 200, True),
        ("B - A", "bleu", sentences, 200, True),
    ]:
        held, given = coverage(name, make, size, 500, paired)
        print(
            f"{name:15}{title:10}{size:5} examples  holds {held:.1%}  given {given:.1%}", flush=True
        )
