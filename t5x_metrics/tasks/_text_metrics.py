"""seqio metric functions by name. Shares are in percent, as T5's are."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sacrebleu

MetricFn = Callable[..., dict[str, Any]]


def accuracy(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Exact match, but for runs of white space, which tokenisers do not keep."""
    hits = [t.split() == p.split() for t, p in zip(targets, predictions, strict=True)]
    return {"accuracy": 100 * sum(hits) / len(hits)}


def bleu(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    scorer = sacrebleu.BLEU(tokenize="intl", force=True)
    return {"bleu": scorer.corpus_score(list(predictions), [list(targets)]).score}


def log_likelihood(targets: Sequence[str], scores: Sequence[float]) -> dict[str, float]:
    """The mean over examples, in nats."""
    return {"log_likelihood": float(np.mean(scores, dtype=np.float64))}


# seqio predicts or scores only for a metric that asks; these two get both into every row.
def _ask_for_predictions(targets: Any, predictions: Any) -> dict[str, float]:
    return {}


def _ask_for_scores(targets: Any, scores: Any) -> dict[str, float]:
    return {}


_BY_NAME: dict[str, MetricFn] = {f.__name__: f for f in (accuracy, bleu, log_likelihood)}


def metric_fns(metrics: Sequence[str | MetricFn] | str) -> list[MetricFn]:
    chosen = [metrics] if isinstance(metrics, str) else list(dict.fromkeys(metrics))
    for metric in chosen:
        if not callable(metric) and metric not in _BY_NAME:
            raise ValueError(f"METRICS names {metric!r}. The metrics are: {', '.join(_BY_NAME)}.")
    functions = [metric if callable(metric) else _BY_NAME[metric] for metric in chosen]
    return [*functions, _ask_for_predictions, _ask_for_scores]
