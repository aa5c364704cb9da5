"""Word and character error rates: all edits over the length of all targets."""

import math

import numpy as np

from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.resampling import Measure, totals_of
from t5x_metrics._src.scoring.scripts import needs_spaces
from t5x_metrics._src.scoring.text_metric import Misfits, TargetCheck, TextMetric, of_one_reference


def _rate(edits: np.ndarray) -> Measure:
    totals = totals_of(edits)

    def measure(counts: np.ndarray) -> float:
        missed, inserted, hits = totals(counts)
        target_length = missed + hits
        return 100 * (missed + inserted) / target_length if target_length else math.nan

    return measure


def _error_rate(name: str, *, of_words: bool) -> TextMetric:
    def edits(target: str, prediction: str) -> list[float]:
        import jiwer

        align = jiwer.process_words if of_words else jiwer.process_characters
        aligned = align([squeeze(target)], [squeeze(prediction)])
        return [aligned.substitutions + aligned.deletions, aligned.insertions, aligned.hits]

    def require_some_text(misfits: Misfits) -> None:
        if misfits.number == misfits.total:
            raise ValueError(
                f"`{name}` is undefined, as every target is empty. Mend TARGET_TEMPLATE."
            )

    checks = [TargetCheck(lambda target: bool(target.strip()), require_some_text)]
    if of_words:
        checks += needs_spaces(name, instead="`cer`")
    return TextMetric(
        needs="prediction",
        row_statistics=of_one_reference(edits),
        reducer=_rate,
        higher_is_better=False,
        target_checks=checks,
        takes_references=False,
        bounds=(0, math.inf),
    )


WER = _error_rate("wer", of_words=True)
CER = _error_rate("cer", of_words=False)
