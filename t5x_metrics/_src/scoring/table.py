"""The text metrics by name. Training, `eval`, `compare` and `report` all read this table."""

import difflib
from collections.abc import Callable, Iterable, Mapping

from t5x_metrics._src.scoring import (
    extraction,
    labels,
    likelihood,
    numbers,
    translation,
    verdicts,
    words,
)
from t5x_metrics._src.scoring.grouping import IN_TRAINING_COUNT
from t5x_metrics._src.scoring.stored import Stored
from t5x_metrics._src.scoring.text_metric import CUT, TextMetric

# A metric's name is also its tag.
TEXT_METRICS: dict[str, TextMetric] = {
    "accuracy": labels.ACCURACY,
    "accuracy_norm": likelihood.ACCURACY_NORM,
    "greedy_accuracy": likelihood.GREEDY_ACCURACY,
    "numeric_accuracy": numbers.NUMERIC_ACCURACY,
    "math_accuracy": verdicts.MATH_ACCURACY,
    "majority_accuracy": verdicts.MAJORITY_ACCURACY,
    "json_valid": extraction.JSON_VALID,
    "f1": labels.MACRO_F1,
    "matthews": labels.MATTHEWS,
    "pearson": numbers.PEARSON,
    "spearman": numbers.SPEARMAN,
    "squad_em": words.EXACT_MATCH,
    "squad_f1": words.F1,
    "bleu": translation.BLEU,
    "chrf": translation.CHRF,
    "rouge1": words.ROUGE_1,
    "rouge2": words.ROUGE_2,
    "rougeL": words.ROUGE_L,
    "rougeLsum": words.ROUGE_LSUM,
    "wer": words.WER,
    "cer": words.CER,
    "log_likelihood": likelihood.LOG_LIKELIHOOD,
    "perplexity": likelihood.PERPLEXITY,
    "example_perplexity": likelihood.EXAMPLE_PERPLEXITY,
    "bits_per_byte": likelihood.BITS_PER_BYTE,
}
# Those that are named with an argument, as in `f1/yes` and `bleu/zh`.
_WITH_ARGUMENT: dict[str, Callable[[str], TextMetric | None]] = {
    "f1": labels.f1_of,
    "bleu": translation.bleu_with,
}
_GROUPS = {"squad": ["squad_em", "squad_f1"], "rouge": ["rouge1", "rouge2", "rougeL"]}


def find(name: str, declared: Mapping[str, Stored] | None = None) -> TextMetric | None:
    """`declared` are a task's own metrics, which may have any name."""
    if declared and name in declared:
        return declared[name].metric(name)
    family, slash, argument = name.partition("/")
    has_argument = slash and family in _WITH_ARGUMENT
    metric = _WITH_ARGUMENT[family](argument) if has_argument else TEXT_METRICS.get(name)
    return metric.over_samples() if metric else verdicts.pass_metric(name)


def direction(name: str, declared: Mapping[str, Stored] | None = None) -> str | None:
    """Whether "higher" or "lower" is better, if that is known."""
    if declared and name in declared:
        return declared[name].better
    metric = find(name)
    return None if metric is None else "higher" if metric.higher_is_better else "lower"


def select(names: Iterable[object]) -> dict[str, TextMetric]:
    """Checks the names, and spells out those that stand for several."""
    selected = {}
    for name in names:
        if not isinstance(name, str):
            raise _unknown(name)
        for member in _GROUPS.get(name, [name]):
            metric = find(member)
            if metric is None:
                raise _unknown(name)
            selected[member] = metric
    return selected


def is_invalid_count(tag: str) -> bool:
    kinds = [extraction.NO_MATCH, CUT, *(metric.invalid for metric in TEXT_METRICS.values())]
    return tag == IN_TRAINING_COUNT or any(kind and kind.tag == tag for kind in kinds)


def _unknown(name: object) -> ValueError:
    if str(name).startswith("bleu/"):
        choices = ", ".join(translation.tokenizers())
        return ValueError(f"METRICS names {name!r}. sacreBLEU's tokenisers are: {choices}.")
    known = [*TEXT_METRICS, "pass@K", "f1/LABEL", "bleu/TOKENISER", *_GROUPS]
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return ValueError(f"METRICS names {name!r}. The metrics are: {', '.join(known)}.{hint}")
