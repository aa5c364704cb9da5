"""Made-up targets, and the outputs of two systems on them."""

import numpy as np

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


def long_tailed_scores(rng, size):
    return [[""] * size, *(-rng.lognormal(middle, 1, size) for middle in (0, -0.1))]


def scores(rng, size):
    return [[""] * size, *(-rng.exponential(scale, size) for scale in (10, 9))]
