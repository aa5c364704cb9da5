"""Whether a metric is better high or low, as far as its name tells."""

import logging
import re

from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.estimates import without_slice

_logger = logging.getLogger(__name__)
_WORDS = {
    "min": "loss perplexity ppl nll error mse mae rmse wer cer brier ece bits bpb",
    "max": "accuracy acc auc auroc aucroc aucpr precision recall f1 r2 iou dice em bleu chrf rouge "
    "rouge1 rouge2 rougel rougelsum pearson spearman matthews likelihood reward mrr ndcg",
}
_MODE_OF_WORD = {word: mode for mode, words in _WORDS.items() for word in words.split()}
# These make another quantity of a metric, as in `negative_log_likelihood` or `accuracy_gap`.
_CHANGES_MEANING = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "not"),
    *("gap", "drop", "diff", "delta", "gain", "reduction", "std", "stderr", "var", "variance"),
    "bound",
}


def known_mode(metric: str) -> str | None:
    """Returns "min" or "max", or `None` where the name says neither or both.

    >>> [known_mode(tag) for tag in ("wer", "per_task/accuracy/de", "neg_loss", "score")]
    ['min', 'max', None, None]
    """
    metric = without_slice(metric)  # Its value may be any word.
    if text_metric := table.find(metric):
        return "max" if text_metric.higher_is_better else "min"
    words = set(re.findall(r"[a-z0-9]+", metric.lower()))
    modes = {_MODE_OF_WORD[word] for word in words if word in _MODE_OF_WORD}
    return modes.pop() if len(modes) == 1 and not words & _CHANGES_MEANING else None


def choose_mode(argument: str, mode: str | None, metric: str) -> str:
    """Returns `mode`, or by default the metric's own. `argument` names it in messages."""
    if mode is not None:
        warn_if_reversed(argument, mode, metric)
        return mode
    if known := known_mode(metric):
        return known
    _logger.warning(
        "The lowest %r counts as the best, since its name does not tell. "
        "Set `%s` to 'min' or 'max'.",
        metric,
        argument,
    )
    return "min"


def warn_if_reversed(argument: str, mode: str, metric: str) -> None:
    known = known_mode(metric)
    if (mode, known) in (("min", "max"), ("max", "min")):
        _logger.warning(
            "`%s` is %r, but a %s %r is better, so the worst counts as the best. Did you mean %r?",
            argument,
            mode,
            "higher" if known == "max" else "lower",
            metric,
            known,
        )
