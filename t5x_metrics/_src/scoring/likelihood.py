"""Metrics of the score: the log-likelihood that the model gives to an example's target."""

from t5x_metrics._src.scoring.text_metric import TextMetric, mean

LOG_LIKELIHOOD = TextMetric(
    needs="score",
    row_statistics=lambda target, score: [float(score)],
    reducer=mean,
    higher_is_better=True,
)
