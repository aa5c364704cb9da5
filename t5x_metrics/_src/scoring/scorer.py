"""Reduces a stream of example rows to the values that an evaluation logs."""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.estimates import EXAMPLES, Coverage, Estimate, Slice, to_tags
from t5x_metrics._src.scoring.grouping import Grouping, Groups, Subset, as_text
from t5x_metrics._src.scoring.own_functions import Columns, MetricFn, OwnMetric
from t5x_metrics._src.scoring.tally import Tally
from t5x_metrics._src.scoring.text_metric import Misfits, Row, Target, references
from t5x_metrics._src.scoring.values import to_summary

_MISFITS_TO_SHOW = 8
_STRAYS = 4  # So many misfits may be all of a small slice by chance.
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
      directions: of those, whether "higher" or "lower" is better.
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
        self.directions = {
            name: "higher" if metric.higher_is_better else "lower"
            for name, metric in self.named.items()
        }
        own = dict.fromkeys(metric for metric in chosen if callable(metric))
        self.functions = [OwnMetric(function) for function in own]
        self._function_needs = frozenset[str]().union(*(each.needs for each in self.functions))
        self.needs = self._function_needs.union(metric.needs for metric in self.named.values())
        self._labels = labels

    def check_targets(self, targets: Iterable[Target]) -> None:
        """As `check_rows`, where there are no slices."""
        self.check_rows({"target": target} for target in targets)

    def check_rows(self, rows: Iterable[Row]) -> None:
        """Refuses, before any work, targets that a metric does not fit. Needs no predictions."""
        checks = [check for metric in self.named.values() for check in metric.target_checks]
        single = [name for name, metric in self.named.items() if not metric.takes_references]
        if not checks and not single:
            return
        totals: collections.Counter[Slice | None] = collections.Counter()
        refused: collections.Counter[tuple[Slice | None, int]] = collections.Counter()
        examples: dict[tuple[Slice | None, int], list[str]] = collections.defaultdict(list)
        for row in rows:
            columns = row.get("columns", {})
            slices = [Slice(name, as_text(columns.get(name))) for name in self.grouping.slice_by]
            for target in _references(row, single):
                totals.update([None, *slices])
                failed = [index for index, check in enumerate(checks) if not check.accepts(target)]
                for key in itertools.product([None, *slices], failed):
                    refused[key] += 1
                    if len(examples[key]) < _MISFITS_TO_SHOW and target not in examples[key]:
                        examples[key].append(target)
        for index, check in enumerate(checks):
            check.verdict(Misfits(refused[None, index], totals[None], examples[None, index]))
        for (part, index), number in refused.items():
            if part and checks[index].judges_slices and number > max(_STRAYS, totals[part] / 2):
                try:
                    checks[index].verdict(Misfits(number, totals[part], examples[part, index]))
                except ValueError as reason:
                    raise ValueError(f"In the slice {str(part)!r} of SLICE_BY, {reason}") from None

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


def _of_slice(subset: Subset, estimates: Mapping[str, Estimate]) -> dict[str, float]:
    return to_tags({subset.tag(name): estimate for name, estimate in estimates.items()})


def _add(values: dict[str, Any], more: Mapping[str, Any]) -> None:
    for tag, value in more.items():
        if tag in values:
            raise ValueError(f"Two metrics would be logged as {tag!r}. Rename one of them.")
        values[tag] = value


def _references(row: Row, single: Sequence[str]) -> Sequence[str]:
    """Refuses several if there are metrics, named in `single`, that take one."""
    texts = references(row)
    if single and len(texts) > 1:
        raise ValueError(
            f"`{single[0]}` takes one reference, and a target is {list(texts)}. Add [0] to the "
            "list in TARGET_TEMPLATE, or choose other METRICS."
        )
    return texts
