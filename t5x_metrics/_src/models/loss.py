"""Cross-entropy over tokens, and the metrics that T5X logs beside it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.metrics.classification import Accuracy
from t5x_metrics._src.metrics.groups import by_group
from t5x_metrics._src.metrics.losses import LossTerm
from t5x_metrics._src.metrics.statistics import Average
from t5x_metrics._src.metrics.sums import AveragePerStep
from t5x_metrics._src.models.segments import segment_ids, target_ids


def cross_entropy(
    logits: jax.Array, targets: jax.Array, label_smoothing: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's loss, and the log of its softmax's denominator.

    As in T5X, smoothing spreads its mass over the wrong tokens, and the smoothed targets'
    entropy is subtracted so that the best loss is 0. A target outside the vocabulary gives NaN.
    """
    log_z, expected = _log_z_and_target_logit(logits, targets)
    if not label_smoothing:
        return log_z - expected, log_z
    high, low = 1 - label_smoothing, label_smoothing / (logits.shape[-1] - 1)
    entropy = -(high * math.log(high) + label_smoothing * math.log(low))
    return log_z - (high - low) * expected - low * logits.sum(axis=-1) - entropy, log_z


@jax.custom_jvp
def _log_z_and_target_logit(logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, wrap_negative_indices=False)[
        ..., 0
    ]
    return jax.nn.logsumexp(logits, axis=-1), chosen


@_log_z_and_target_logit.defjvp
def _in_one_pass(primals: Any, tangents: Any) -> Any:
    """JAX's own rules would keep the exponentials, and scatter into a third array of that size."""
    (logits, targets), change = primals, tangents[0]
    log_z, chosen = _log_z_and_target_logit(logits, targets)
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)  # Fused, and never stored.
    by_log_z = (jnp.exp(logits - log_z[..., None]) * change).sum(axis=-1)
    return (log_z, chosen), (by_log_z, jnp.where(is_target, change, 0).sum(axis=-1))


def token_metrics(
    batch: Mapping[str, jax.Array],
    logits: jax.Array,
    weights: jax.Array,
    cross_entropies: jax.Array,
    z_losses: jax.Array,
    task_names: Sequence[str],
) -> dict[str, Any]:
    """Takes unweighted `[B, T]` losses. The trainer adds the rates and normalises loss terms."""
    losses, labels = cross_entropies + z_losses, target_ids(batch)
    metrics: dict[str, Any] = {
        "accuracy": Accuracy.from_model_output(logits=logits, labels=labels, mask=weights),
        "loss_per_nonpadding_target_token": Average.from_model_output(losses, weights=weights),
        "non_padding_fraction/loss_weights": Average.from_model_output(weights != 0),
    }
    for name, term in {
        "loss": losses,
        "z_loss": z_losses,
        "cross_ent_loss": cross_entropies,
    }.items():
        metrics[name] = LossTerm.from_model_output(term, weights=weights)
        metrics[f"{name}_per_all_target_tokens"] = Average.from_model_output(term * weights)

    real = []
    for side in ("encoder", "decoder"):
        segments = segment_ids(batch, side)
        real.append(Average.from_model_output(segments != 0))
        metrics[f"non_padding_fraction/{side}"] = real[-1]
        examples = AveragePerStep.from_model_output(segments.max(axis=1))
        metrics[f"effective_batch_size/{side}"] = examples
    metrics["non_padding_fraction/overall"] = real[0].merge(real[1])

    if task_names and "decoder_task_ids" in batch:
        tasks, per_task = batch["decoder_task_ids"], by_group(Average, task_names)
        counted = by_group(Accuracy, task_names).from_model_output(
            logits=logits, labels=labels, mask=weights, groups=tasks
        )
        tokens = counted.metrics.count
        metrics["per_task"] = {
            "loss": per_task.from_model_output(losses, weights=weights, groups=tasks),
            "accuracy": counted,
            "token_share": per_task(Average(tokens, jnp.full_like(tokens, tokens.sum()))),
        }
    return metrics
