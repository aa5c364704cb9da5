import optax

import t5x_metrics as tm
from t5x import losses


class DecoderOnlyModel:
    """A subclass gives `_compute_logits`."""

    def __init__(self, module, vocabulary, optimizer_def, *, loss_normalizing_factor=None):
        self._loss_normalizing_factor = loss_normalizing_factor

    def loss_fn(self, params, batch, dropout_rng):
        setting = self._loss_normalizing_factor
        factor, weights = losses.get_loss_normalizing_factor_and_weights(setting, batch)
        by_token = optax.softmax_cross_entropy_with_integer_labels(
            self._compute_logits(params, batch, dropout_rng), batch["decoder_target_tokens"]
        )
        loss = (by_token * weights).sum() / (1 if factor is None else factor)
        return loss, dict.fromkeys(["loss", "cross_ent_loss"], tm.AveragePerStep(total=loss))

    def eval_fn(self, params, batch):
        return self.loss_fn(params, batch, None)
