"""Reduces a stream of example rows to the values that an evaluation logs."""

import functools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.scoring import bootstrap, table
from t5x_metrics._src.scoring.estimates import EXAMPLES, Coverage, Estimate, to_tags
from t5x_metrics._src.scoring.grouping import Grouping, Groups, Subset
from t5x_metrics._src.scoring.own_functions import Columns, MetricFn, OwnMetric
from t5x_metrics._src.scoring.tally import Tally
from t5x_metrics._src.scoring.text_metric import Misfits, Target, references
from t5x_metrics._src.scoring.values import to_summary

_logger = logging.getLogger(__name__)
_MISFITS_TO_SHOW = 8
Metrics = str | Sequence[str | MetricFn]


class Scorer:
    """A task's metrics. Those with a name keep only numbers of each row; a function gets the texts.

    Args:
      metrics: names from `table.py`, or functions with one of seqio's three signatures.
      labels: predictions that are none of these, nor any target, are counted as `invalid_labels`.
        That alone does not make the scorer need predictions.
      slice_by, cluster_by, id_column: see `Grouping`.

    Attributes:
      grouping: those three. Each row must have `grouping.columns` under its `columns`.
      needs: of "prediction", "aux", "score", "is_greedy" and "choice_scores", those that the
        metrics read.
      named: the metrics that were given by name.
      functions: the others.

    >>> scorer = Scorer("accuracy")
    >>> scorer.needs
    frozenset({'prediction'})
    >>> rows = ({"target": "yes", "prediction": answer} for answer in ["yes", "no"] * 20)
    >>> {tag: round(scalar.value) for tag, scalar in scorer.score(rows).items()}
    {'accuracy': 50, 'accuracy/ci95_low': 35, 'accuracy/ci95_high': 65}
    """

    def __init__(
        self,
        metrics: Metrics,
        labels: Collection[str] = (),
        *,
        slice_by: Sequence[str] = (),
        cluster_by: str | None = None,
        id_column: str | None = None,
    ) -> None:
        self.grouping = Grouping(slice_by, cluster_by, id_column)
        chosen = [metrics] if isinstance(metrics, str) else metrics
        self.named = table.select(metric for metric in chosen if not callable(metric))
        own = dict.fromkeys(metric for metric in chosen if callable(metric))
        self.functions = [OwnMetric(function) for function in own]
        self._function_needs = frozenset[str]().union(*(each.needs for each in self.functions))
        self.needs = self._function_needs.union(metric.needs for metric in self.named.values())
        self._labels = labels
        self._warn_once = functools.cache(_logger.warning)

    def check_targets(self, targets: Iterable[Target]) -> None:
        """Says before training what would else show only at the first evaluation."""
        checks = [check for metric in self.named.values() for check in metric.target_checks]
        single = [name for name, metric in self.named.items() if not metric.takes_references]
        if not checks and not single:
            return
        total = 0
        refused = [0] * len(checks)
        examples: list[list[str]] = [[] for _ in checks]
        for target in _each_reference(targets, single):
            total += 1
            for index, check in enumerate(checks):
                if check.accepts(target):
                    continue
                refused[index] += 1
                if len(examples[index]) < _MISFITS_TO_SHOW and target not in examples[index]:
                    examples[index].append(target)
        for index, check in enumerate(checks):
            check.verdict(Misfits(refused[index], total, examples[index]))

    def score(self, rows: Iterable[Mapping[str, Any]], available: int | None = None) -> Summary:
        """Takes rows as they are read from an evaluation's file, in one pass.

        With `available`, the task's examples before any cap, the values include their `Coverage`.
        """
        tally = Tally(self.named, self._labels)
        columns = Columns(self._function_needs)
        groups = Groups(self.grouping)
        read = self.needs.union(*(metric.also_reads for metric in self.named.values()))
        fields = ["target", *sorted(read - {"aux"})]
        for number, row in enumerate(rows, 1):
            for field in fields:
                if field not in row:
                    raise ValueError(f"The metrics need `{field}`, and example {number} has none.")
            tally.add(row)
            columns.add(row)
            groups.add(row)
        if not tally.size:
            raise ValueError("There are no examples to score.")
        everything, *slices = groups.subsets()
        if everything.is_plain:
            self.warn_if_few(tally.size)

        values: dict[str, Any] = to_tags(tally.estimates(everything))
        by_slice = [tally.estimates(subset) for subset in slices]
        for function in self.functions:
            results, own = function.measure(
                columns.arguments(function.needs), [everything, *slices]
            )
            _add(values, results)
            for estimates, more in zip(by_slice, own, strict=True):
                estimates.update(more)
        for subset, estimates in zip(slices, by_slice, strict=True):
            _add(values, _of_slice(subset, estimates))
            _add(values, _of_slice(subset, {EXAMPLES: Estimate(len(subset.rows))}))
        if available is not None:
            _add(values, Coverage(tally.size, available).to_tags())
        return to_summary(values)

    def warn_if_few(self, size: int) -> None:
        """A proportion's interval holds on any number of examples."""
        are_proportions = all(metric.is_proportion for metric in self.named.values())
        if size < bootstrap.FEW_EXAMPLES and (self.functions or not are_proportions):
            self._warn_once(
                "With only %d evaluation example(s), intervals may be too narrow, except those of "
                "accuracies.",
                size,
            )


def _of_slice(subset: Subset, estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return to_tags({subset.tag(name): estimate for name, estimate in estimates.items()})


def _add(values: dict[str, Any], more: Mapping[str, Any]) -> None:
    for tag, value in more.items():
        if tag in values:
            raise ValueError(f"Two metrics would be logged as {tag!r}. Rename one of them.")
        values[tag] = value


def _each_reference(targets: Iterable[Target], single: Sequence[str]) -> Iterator[str]:
    """Refuses several references if there are metrics, named in `single`, that take one."""
    for target in targets:
        texts = references({"target": target})
        if single and len(texts) > 1:
            raise ValueError(
                f"`{single[0]}` takes one reference, and a target is {list(texts)}. Add [0] to the "
                "list in TARGET_TEMPLATE, or choose other METRICS."
            )
        yield from texts
