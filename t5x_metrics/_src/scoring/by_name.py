"""The text metrics by name. A metric's name is also its tag."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from t5x_metrics._src.scoring import labels as label_metrics
from t5x_metrics._src.scoring import numbers, overlap
from t5x_metrics._src.scoring.bootstrap import Measure, mean_of

# Takes the targets, and the predictions or the scores.
TextMetric = Callable[[Sequence[str], Sequence[Any]], Measure]

_METRICS: dict[str, TextMetric] = {
    "accuracy": label_metrics.accuracy,
    "f1": label_metrics.macro_f1,
    "matthews": label_metrics.matthews,
    "pearson": numbers.pearson,
    "spearman": numbers.spearman,
    "squad_em": overlap.squad_em,
    "squad_f1": overlap.squad_f1,
    "bleu": overlap.bleu,
    "chrf": overlap.chrf,
    "rouge1": partial(overlap.rouge, "rouge1"),
    "rouge2": partial(overlap.rouge, "rouge2"),
    "rougeL": partial(overlap.rouge, "rougeL"),
    "wer": partial(overlap.error_rate, "words"),
    "cer": partial(overlap.error_rate, "characters"),
    "log_likelihood": lambda targets, scores: mean_of(scores),
}
_GROUPS = {"squad": ["squad_em", "squad_f1"], "rouge": ["rouge1", "rouge2", "rougeL"]}
_ONE_LABEL = "f1/"
INVALID_LABELS, INVALID_NUMBERS = "invalid_labels", "invalid_numbers"


def find(name: str) -> TextMetric | None:
    if name.startswith(_ONE_LABEL):
        return partial(label_metrics.label_f1, name.removeprefix(_ONE_LABEL))
    return _METRICS.get(name)


def output_of(name: str) -> str:
    """The field of an example's row that the metric reads."""
    return "score" if name == "log_likelihood" else "prediction"


def reads_labels(name: str) -> bool:
    return name in ("f1", "matthews") or name.startswith(_ONE_LABEL)


def reads_numbers(name: str) -> bool:
    return name in ("pearson", "spearman")


def expand(names: Iterable[Any]) -> list[str]:
    """Checks the names, and spells out those that stand for several."""
    expanded = []
    for name in names:
        if not isinstance(name, str) or not (name in _GROUPS or find(name)):
            known = [*_METRICS, f"{_ONE_LABEL}LABEL", *_GROUPS]
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise ValueError(f"METRICS names {name!r}. The metrics are: {', '.join(known)}.{hint}")
        expanded += _GROUPS.get(name, [name])
    return list(dict.fromkeys(expanded))


def require_fit(name: str, targets: Sequence[str]) -> None:
    """Raises if no predictions could give the metric a value on these targets."""
    if reads_numbers(name):
        numbers.require_numbers(targets)
    labels = sorted(set(map(label_metrics.squeeze, targets)))
    if name.startswith(_ONE_LABEL) and label_metrics.squeeze(name[len(_ONE_LABEL) :]) not in labels:
        raise ValueError(
            f"METRICS names {name!r}, and no evaluation target is that label. Name one as it "
            f"reads after LABELS, such as: {', '.join(repr(label[:40]) for label in labels[:8])}."
        )
    if name in ("wer", "cer") and not any(labels):
        raise ValueError(f"`{name}` is undefined, as every target is empty. Mend TARGET_TEMPLATE.")
