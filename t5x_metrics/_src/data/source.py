"""Tokenised examples, and the lengths that suit them."""

import collections
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from t5x_metrics._src.base.arguments import require_count

_logger = logging.getLogger(__name__)
FEATURES = ("inputs", "targets")
USUAL_WIDTH = 512  # What T5 was pretrained on. A row is wider only if an example needs that.
_WIDEST_PACKED = 128  # Beyond this, attention costs more than packing saves.
Lengths = Mapping[str, int]  # Tokens in a row, by feature.
LengthCounts = Mapping[str, collections.Counter[int]]  # By feature, the examples of each length.


class Example(NamedTuple):
    """Token ids. Any id may be a real token: there is no padding here."""

    inputs: np.ndarray
    targets: np.ndarray  # The last one ends the text, as EOS does.
    trained_inputs: np.ndarray = np.zeros(0, np.int32)  # Where a chat's earlier replies are.
    template_inputs: np.ndarray = np.zeros(0, np.int32)  # Where a template's own tokens are.
    question_starts: np.ndarray = np.zeros(0, np.int32)  # Of each shot or user's turn, in order.


class Source(Protocol):
    """Examples by number. Grain takes this as a data source too."""

    @property
    def digest(self) -> str:
        """Differs if any example does."""

    @property
    def uses_id_0(self) -> bool:
        """Whether any example has the id that fills a row's padding."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Example: ...

    def lengths(self) -> Iterator[np.ndarray]:
        """Yields `[examples, 2]`, each one's input and target lengths, a part at a time."""


def random_subset(size: int, most: int | None, seed: int | None) -> np.ndarray:
    """The numbers of `most` of `size` examples, in rising order. A larger subset holds a smaller.

    With no `seed`, they are the first.

    >>> random_subset(10, 3, seed=0), random_subset(3, None, seed=0)
    (array([4, 6, 9]), array([0, 1, 2]))
    """
    if seed is None or most is None:
        return np.arange(size)[:most]
    ranks = np.random.RandomState(seed % 2**32).random_sample(size)  # The same in every NumPy.
    return np.sort(np.argsort(ranks, kind="stable")[:most])


def lengths_of(examples: Source) -> np.ndarray:
    return np.concatenate(list(examples.lengths()))


def count_lengths(parts: Iterable[np.ndarray]) -> LengthCounts:
    counts = {feature: collections.Counter[int]() for feature in FEATURES}
    for part in parts:
        for feature, lengths in zip(FEATURES, part.T, strict=True):
            counts[feature].update(lengths.tolist())
    return counts


def training_lengths(counts: LengthCounts, limits: Lengths | None = None) -> dict[str, int]:
    """Lengths that fit the longest example, in the ratio at which packing fills both sides."""
    limits = limits or {}
    means, longest = {}, {}
    for feature, counter in counts.items():
        sizes = np.minimum(list(counter), limits.get(feature, max(counter)))
        means[feature] = np.average(sizes, weights=list(counter.values()))
        longest[feature] = limits.get(feature, max(counter))
    examples_per_row = max(longest[feature] / mean for feature, mean in means.items())
    lengths = {
        feature: math.ceil(
            max(min(examples_per_row * mean, USUAL_WIDTH), longest[feature]) / 8 - 1e-9
        )
        * 8
        for feature, mean in means.items()
    }
    lengths.update(limits)
    if lengths != limits:
        _logger.info("Training with TASK_FEATURE_LENGTHS = %s.", lengths)
    return lengths


def packed_lengths(sizes: Mapping[str, np.ndarray], limits: Lengths) -> dict[str, int]:
    """Lengths at which packing fills inputs and targets alike, given each example's."""
    means = {feature: max(1, lengths.mean()) for feature, lengths in sizes.items()}
    examples_per_row = max(limits[feature] / mean for feature, mean in means.items())
    return {
        feature: max(limits[feature], min(round(examples_per_row * mean), _WIDEST_PACKED))
        for feature, mean in means.items()
    }


def room_for(lengths: np.ndarray) -> np.ndarray:
    """What will probably do for predictions that are about as long as these texts."""
    return 2 * lengths + 8


def report_truncation(counts: LengthCounts, lengths: Lengths, split: str, task: str) -> None:
    """Says what the limits that the user has set cut."""
    # A task is named after what it is evaluated on, and a mixture evaluates several.
    data = "train data" if split == "train" else f"{split} data of {task!r}"
    for feature, counter in counts.items():
        limit = lengths.get(feature, math.inf)
        if cut := sum(examples for length, examples in counter.items() if length > limit):
            _logger.info(
                f"{cut} of {counter.total()} {feature} in the {data} are cut to {limit} tokens, by "
                f"TASK_FEATURE_LENGTHS; the longest has {max(counter)}."
            )
        elif feature in lengths:
            _logger.info("0 of %d %s in the %s are cut.", counter.total(), feature, data)


def check_lengths(lengths: object, features: Iterable[str], *, complete: bool) -> None:
    """Checks TASK_FEATURE_LENGTHS. Unless it must be `complete`, it may leave features out."""
    known = set(features)
    if (
        not isinstance(lengths, Mapping)
        or set(lengths) - known
        or (complete and known - set(lengths))
    ):
        example = dict.fromkeys(sorted(known), 128)
        raise ValueError(f"TASK_FEATURE_LENGTHS must be like {example}, not {lengths!r}.")
    for feature, length in lengths.items():
        require_count(f"TASK_FEATURE_LENGTHS[{feature!r}]", length)
